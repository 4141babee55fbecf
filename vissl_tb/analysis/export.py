"""Writes the surviving points under a folder out again: as a table for `export`, or as logs for `compact`."""

import math
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vissl_tb.analysis.curves import CurveReaders, Smoother, curves_of, group_curve, smoothed, tags_behind
from vissl_tb.analysis.experiments import Experiment, experiments_under
from vissl_tb.analysis.point_store import Batch, PointStore, point_store
from vissl_tb.analysis.runs import check_patterns, matches, warn_of_damage
from vissl_tb.analysis.segments import Segment, segments_of
from vissl_tb.analysis.sweep import Group, Query
from vissl_tb.common.file_names import (
    COPIED_EVENT_FILE,
    LAUNCHED_NAME,
    PROJECTOR_CONFIG_NAME,
    UNFINISHED_COPY_NAME,
)
from vissl_tb.common.reporting import InputError, import_extra, logger
from vissl_tb.common.text import csv_cell, natural_order, what_there_is
from vissl_tb.log.layout import find_logs, write_submission
from vissl_tb.log.read.current_events import CurrentEvents
from vissl_tb.log.write.appender import publish
from vissl_tb.log.write.projector import copy_embeddings, has_embeddings_in_a_checkpoint

_MOST_CELLS = 1 << 20  # in one block of a wide table


@dataclass(frozen=True)
class Selection:
    """Says which points under a folder to read, and whether an experiment's jobs make one run."""

    folder: Path
    attempt: int | None = None
    stitch: bool = False
    everything: bool = False  # also archives, asides, and what later jobs have redone
    query: Query = field(default_factory=Query)

    def __post_init__(self) -> None:
        if self.stitch and self.attempt is not None:
            raise InputError("--attempt and --stitch exclude each other")

    def experiments(self) -> list[Experiment]:
        asks_slurm = bool(self.query.where or self.query.is_grouped)
        return self.query.select(experiments_under(self.folder, asks_slurm=asks_slurm, stitch=self.stitch))

    def runs(self) -> dict[str, list[Segment]]:
        """Map each run's name to the segments that make it, in order."""
        experiments, found = self.experiments(), dict[str, list[Segment]]()
        roots = {it.jobs[0].main.log.parent for it in experiments if it.parent is None}
        for experiment in experiments:
            own = [run for job in experiment.all_jobs for run in job.runs]
            if self.stitch:
                root = experiment.jobs[0].main.log
                inner = root.name if experiment.parent else ""
                outer = "" if len(roots) <= 1 else os.path.relpath(root.parents[bool(inner)], self.folder)
                found |= {
                    os.path.normpath(Path(outer, inner, path)): segments_of(it)
                    for path, it in experiment.runs.items()
                }
            elif self.everything or self.attempt is not None:
                found |= {os.path.relpath(run.log, self.folder): [Segment(run)] for run in own}
            else:
                segments = {it.run: it for runs in experiment.runs.values() for it in segments_of(runs)}
                found |= {
                    os.path.relpath(run.log, self.folder): [segments[run]] for run in own if run in segments
                }
        return dict(sorted(found.items(), key=lambda item: natural_order(item[0])))

    def check_attempt(self, attempts: int) -> None:
        if self.attempt is not None and self.attempt > attempts:
            raise InputError(f"there is no attempt {self.attempt}; the last is {attempts}")


class Table(NamedTuple):
    """The names of the columns, and blocks of rows.

    A block has a list for each column. None is an empty cell.
    """

    names: list[str]
    blocks: Iterator[list[list[Any]]]


@contextmanager
def table_of(
    selection: Selection,
    patterns: Sequence[str],
    x_tag: str | None,
    on_bytes: Callable[[int], None],
    *,
    wide: bool,
    smoothing: float = 0.0,
) -> Iterator[Table]:
    """Read all logs, so that an error leaves no partial output, and give their table for the block.

    With `x_tag`, a last column `x` has that tag's value at each row's step.
    """
    if selection.query.is_grouped:
        if wide or x_tag or selection.attempt:
            raise InputError("--group-by and --across exclude --format wide, --x and --attempt")
        yield _table_of_groups(selection.query.groups(selection.experiments()), patterns, smoothing)
        return
    runs = selection.runs()

    def is_chosen(tag: str) -> bool:
        return not patterns or matches(tag, patterns)

    with point_store(lambda tag: tag == x_tag or is_chosen(tag)) as store:
        numbered = [(number, it) for number, segments in enumerate(runs.values()) for it in segments]
        counts = [
            store.read(number, it.run.log, it.redone, selection.attempt, on_bytes) for number, it in numbered
        ]
        selection.check_attempt(max(counts, default=0))
        check_patterns(patterns, store.seen)
        if x_tag is not None and x_tag not in store.seen:
            raise InputError(f"no run has the tag {x_tag!r}{what_there_is(x_tag, store.seen)}")
        chosen = list(filter(is_chosen, store.tags()))
        names = ["run", "step", *chosen] if wide else ["run", "tag", "step", "wall_time", "value"]
        blocks = _blocks(store, list(runs), chosen, x_tag, smoothing, wide=wide)
        yield Table(names if x_tag is None else [*names, "x"], blocks)


def write_csv(table: Table, file: BinaryIO) -> None:
    text_cell = cache(csv_cell)
    file.write((",".join(map(text_cell, table.names)) + "\n").encode(errors="surrogateescape"))
    for block in table.blocks:
        cells = [list(map(text_cell, it)) if isinstance(it[0], str) else _number_cells(it) for it in block]
        file.write(
            ("\n".join(map(",".join, zip(*cells, strict=True))) + "\n").encode(errors="surrogateescape")
        )


def write_parquet(table: Table, file: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "pandas", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    kinds = [arrow.string()] * (1 if table.names[1] == "step" else 2) + [arrow.int64()]
    kinds += [arrow.float64()] * (len(table.names) - len(kinds))
    kinds[-1] = arrow.int64() if table.names[0] == "group" else kinds[-1]
    schema = arrow.schema(list(zip(table.names, kinds, strict=True)))
    with parquet.ParquetWriter(file, schema) as writer:
        for block in table.blocks:
            columns = [arrow.array(*pair) for pair in zip(block, kinds, strict=True)]
            writer.write_table(arrow.Table.from_arrays(columns, schema=schema))


def _number_cells(numbers: list[Any]) -> list[str]:
    """Format a column. A step's tags share its step and time, which are then formatted once."""
    if len(set(numbers[:64])) * 4 < len(numbers[:64]) and 0 not in numbers:  # 0.0 equals -0.0
        return list(map(cache(lambda number: "" if number is None else repr(number)), numbers))
    cells = list(map(repr, numbers))
    return [cell if cell != "None" else "" for cell in cells] if None in numbers else cells


def _table_of_groups(groups: Sequence[Group], patterns: Sequence[str], smoothing: float) -> Table:
    known = {tag for group in groups for experiment in group.experiments for tag in experiment.tags}
    check_patterns(patterns, known)
    tags = sorted(tag for tag in known if not patterns or matches(tag, patterns))

    def blocks() -> Iterator[list[list[Any]]]:
        for group in groups:
            readers = CurveReaders(tags_behind(group.sound, tags).__contains__)
            members = [curves_of(experiment, tags, readers) for experiment in group.sound]
            for tag in (tag for tag in tags if any(tag in it for it in members)):
                steps, mean, std, n = group_curve(
                    [(it[tag].steps, smoothed(it[tag], smoothing)) for it in members if tag in it]
                )
                deviations = [None if math.isnan(it) else it for it in std.tolist()]
                if len(n):
                    yield [
                        [group.name] * len(n),
                        [tag] * len(n),
                        steps.tolist(),
                        mean.tolist(),
                        deviations,
                        n.tolist(),
                    ]

    return Table(["group", "tag", "step", "mean", "std", "n"], blocks())


def _blocks(
    store: PointStore, runs: list[str], chosen: list[str], x_tag: str | None, smoothing: float, *, wide: bool
) -> Iterator[list[list[Any]]]:
    tags = store.tags()
    names, columns = (
        np.array(tags, object),
        np.array([chosen.index(it) if it in chosen else -1 for it in tags]),
    )
    for number, run in enumerate(runs):
        smoothers: defaultdict[int, Smoother] = defaultdict(lambda: Smoother(smoothing))
        for batch in store.batches(number, tags):
            on_axis = batch[batch["tag"] == tags.index(x_tag)] if x_tag in tags else batch[:0]
            x_at = dict(zip(on_axis["step"].tolist(), on_axis["value"].tolist(), strict=True))
            points = batch[columns[batch["tag"]] >= 0]
            for tag in np.unique(points["tag"]).tolist() if smoothing else ():
                places = points["tag"] == tag
                points["value"][places] = smoothers[tag].smooth(points["value"][places].tolist())
            if wide:
                parts = _pivoted(points, columns, len(chosen))
            else:
                long = [names[points["tag"]], points["step"], points["wall_time"], points["value"]]
                parts = iter([[column.tolist() for column in long]] if len(points) else [])
            for part in parts:
                x = [] if x_tag is None else [list(map(x_at.get, part[0 if wide else 1]))]
                yield [[run] * len(part[0]), *part, *x]


def _pivoted(points: Batch, columns: Any, width: int) -> Iterator[list[list[Any]]]:
    """Yield blocks with the steps, and a column for each chosen tag."""
    steps, rows = np.unique(points["step"], return_inverse=True)
    height = max(1, _MOST_CELLS // max(1, width))
    for first in range(0, len(steps), height):
        inside = (rows >= first) & (rows < first + height)
        cells = np.full((width, len(steps[first : first + height])), None, object)
        cells[columns[points["tag"][inside]], rows[inside] - first] = points["value"][inside].astype(object)
        yield [steps[first : first + height].tolist(), *cells.tolist()]


@dataclass(frozen=True)
class Thinning:
    """Which points to leave out of the copy: tags that match `drop`, and all but one in `every` points."""

    drop: Sequence[str] = ()
    every: int = 1

    def filter(self) -> Callable[[str, int], bool] | None:
        """Return a function that says whether to keep a tag's next point, or None to keep all."""
        if not self.drop and self.every == 1:
            return None
        counts, is_dropped = Counter[str](), cache(lambda tag: matches(tag, self.drop))

        def wanted(tag: str, step: int) -> bool:
            counts[tag] += 1
            return (counts[tag] - 1) % self.every == 0 and not is_dropped(tag)

        return wanted


def compact(selection: Selection, target: Path, thinning: Thinning, on_bytes: Callable[[int], None]) -> int:
    """Copy the selected runs to `target`, and return how many were written."""
    if target.resolve().is_relative_to(selection.folder.resolve()):
        raise InputError(f"{target} is inside {selection.folder}, which is never changed")
    marker, command = target / UNFINISHED_COPY_NAME, _describe(selection, thinning)
    is_rerun = marker.is_file() and marker.read_bytes() == command
    if not is_rerun and (present := find_logs(target)):
        raise InputError(f"{present[0]} has event files already; choose a new folder")
    attempts = written = 0
    for name, segments in selection.runs().items():
        wanted = thinning.filter()
        parts = [
            CurrentEvents(
                [run.log],
                redone,
                selection.attempt,
                None,
                wanted,
                on_bytes,
                warn_of_damage,
                keeps_attempts=True,
            )
            for run, redone in segments
        ]
        attempts = max(attempts, parts[0].attempts)
        if (selection.attempt or 0) > parts[0].attempts:
            continue
        if not written:
            target.mkdir(parents=True, exist_ok=True)
            marker.write_bytes(command)
        try:
            publish(target / name / COPIED_EVENT_FILE, chain.from_iterable(parts))
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot sort in the temporary folder: {error}") from None
        copy_embeddings(segments[-1].run.log, target / name)
        if (launch := segments[-1].run.launch) is not None:
            write_submission(target / name, launch, LAUNCHED_NAME)
        written += 1
    marker.unlink(missing_ok=True)
    for config in selection.folder.rglob(PROJECTOR_CONFIG_NAME):
        if has_embeddings_in_a_checkpoint(config.parent):
            message = "vissl_tb: the embeddings of %s are in a TensorFlow checkpoint. Copy that by hand."
            logger.warning(message, config.parent)
    selection.check_attempt(attempts)
    return written


def _describe(selection: Selection, thinning: Thinning) -> bytes:
    """Return the text of the marker. Only the same command may finish the copy, or it would be a mixture."""
    source = (str(selection.folder.resolve()), selection.attempt, selection.stitch, thinning)
    return f"This copy is not whole. Run the same `vissl-tb compact` again.\n{source!a}\n".encode()
