"""Turns the scalars under a folder into the rows of a table, for `vissl-tb export`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from vissl_tb.analysis.folders import check_patterns, jobs_of, logs_under, matches
from vissl_tb.analysis.point_store import PointStore, point_store
from vissl_tb.common.extras import import_extra
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import csv_cell, nearest
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.resume import redone_by
from vissl_tb.log.read.rewind import Rewind

_PARQUET_CELLS = 1 << 20  # in one row group


@dataclass(frozen=True)
class Selection:
    """Says which runs under a folder to read: all points or one `attempt`'s, and jobs apart or stitched."""

    folder: Path
    attempt: int | None = None
    stitch: bool = False

    def __post_init__(self) -> None:
        if self.stitch and self.attempt is not None:
            raise InputError("--attempt and --stitch exclude each other")

    def runs(self) -> dict[Path, list[Path]]:
        """Map each run's name to the logs that make it, in order."""
        logs = logs_under(self.folder)
        if not self.stitch:
            return {log.relative_to(self.folder): [log] for log in logs}
        # Jobs are of one experiment if they are in one folder, as those of a checkpoint folder are.
        jobs, runs = jobs_of(logs), dict[Path, list[Path]]()
        is_one = len({job.parent for job in jobs.values()}) == 1
        for log in sorted(logs, key=_started):
            experiment = Path() if is_one else jobs[log].parent.relative_to(self.folder)
            runs.setdefault(experiment / log.relative_to(jobs[log]), []).append(log)
        return runs

    def check_attempt(self, attempts: int) -> None:
        if self.attempt is not None and self.attempt > attempts:
            raise InputError(f"there is no attempt {self.attempt}; the last is {attempts}")


class Table(NamedTuple):
    """The names of the columns, and the rows. None stands for an empty cell."""

    names: list[str]
    rows: Iterator[tuple[Any, ...]]


@contextmanager
def table_of(
    selection: Selection,
    patterns: Sequence[str],
    x_tag: str | None,
    on_bytes: Callable[[int], None],
    *,
    wide: bool,
) -> Iterator[Table]:
    """Read all logs, so that an error leaves no partial output, and give their table for the block.

    With `x_tag`, a last column `x` has that tag's value at each row's step.
    """
    runs = selection.runs()

    def is_chosen(tag: str) -> bool:
        return not patterns or matches(tag, patterns)

    with point_store(lambda tag: tag == x_tag or is_chosen(tag)) as store:
        attempts = 0
        for run, logs in enumerate(runs.values()):
            attempts = max(attempts, store.read(run, logs[0], selection.attempt, on_bytes))
            histories = [History.of(log, load_index(log).overview) for log in logs if len(logs) > 1]
            for place, later in list(enumerate(histories))[1:]:
                redone = reduce(Rewind.combined_with, (redone_by(later, it) for it in histories[:place]))
                store.append(run, logs[place], redone, on_bytes)
        selection.check_attempt(attempts)
        check_patterns(patterns, store.seen)
        if x_tag is not None and x_tag not in store.seen:
            raise InputError(f"no run has the tag {x_tag!r}; did you mean {nearest(x_tag, store.seen)!r}?")
        tags = [tag for tag in store.tags() if is_chosen(tag)]
        names = ["run", "step", *tags] if wide else ["run", "tag", "step", "wall_time", "value"]
        rows = _rows(store, list(map(str, runs)), tags, x_tag, wide=wide)
        yield Table(names if x_tag is None else [*names, "x"], rows)


def write_csv(table: Table, file: BinaryIO) -> None:
    text_cell = cache(csv_cell)
    for row in chain([tuple(table.names)], table.rows):
        cells = [text_cell(it) if type(it) is str else "" if it is None else repr(it) for it in row]
        file.write((",".join(cells) + "\n").encode(errors="surrogateescape"))


def write_parquet(table: Table, file: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "pandas", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    is_long = table.names[1] == "tag"
    kinds = [arrow.string(), *([arrow.string()] if is_long else []), arrow.int64()]
    kinds += [arrow.float64()] * (len(table.names) - len(kinds))
    schema = arrow.schema(list(zip(table.names, kinds, strict=True)))
    with parquet.ParquetWriter(file, schema) as writer:
        while rows := list(islice(table.rows, max(1, _PARQUET_CELLS // len(kinds)))):
            columns = [arrow.array(*pair) for pair in zip(zip(*rows, strict=True), kinds, strict=True)]
            writer.write_table(arrow.Table.from_arrays(columns, schema=schema))


def _started(log: Path) -> float:
    return min((attempt.started for attempt in load_index(log).overview.attempts), default=0.0)


def _rows(
    store: PointStore, runs: list[str], tags: list[str], x_tag: str | None, *, wide: bool
) -> Iterator[tuple[Any, ...]]:
    chosen = set(tags)
    for number, run in enumerate(runs):
        for step, found in groupby(store.rows(number), key=lambda row: row.step):
            points = list(found)
            values = {point.tag: point.value for point in points}
            x = () if x_tag is None else (values.get(x_tag),)
            if not wide:
                yield from (
                    (run, it.tag, step, it.wall_time, it.value, *x) for it in points if it.tag in chosen
                )
            elif not chosen.isdisjoint(values):
                yield (run, step, *map(values.get, tags), *x)
