"""Formats the scalars under a folder as CSV, for `vissl-tb export`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from vissl_tb.analysis.folders import jobs_of, logs_under, matches
from vissl_tb.analysis.point_store import PointStore, point_store
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import csv_cell, nearest
from vissl_tb.log.read.index import load_index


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


def csv_lines(
    selection: Selection, patterns: Sequence[str], on_bytes: Callable[[int], None], *, wide: bool
) -> Iterator[str]:
    """Yield the CSV's lines. All logs are read before the first, so an error leaves no partial output."""
    runs = selection.runs()
    with point_store(lambda tag: not patterns or matches(tag, patterns)) as store:
        numbered = [(run, log) for run, logs in enumerate(runs.values()) for log in logs]
        selection.check_attempt(
            max(store.read(run, log, selection.attempt, on_bytes) for run, log in numbered)
        )
        for pattern in patterns:
            if not any(matches(tag, [pattern]) for tag in store.seen):
                hint = f"; did you mean {nearest(pattern, store.seen)!r}?" if store.seen else ""
                raise InputError(f"no scalar tag matches {pattern!r}{hint}")
        yield from (_wide if wide else _long)(store, [csv_cell(str(name)) for name in runs])


def _started(log: Path) -> float:
    return min((attempt.started for attempt in load_index(log).overview.attempts), default=0.0)


def _long(store: PointStore, names: list[str]) -> Iterator[str]:
    cell = cache(csv_cell)
    yield "run,tag,step,wall_time,value\n"
    for run, name in enumerate(names):
        for step, tag, wall_time, value in store.rows(run):
            yield f"{name},{cell(tag)},{step},{wall_time!r},{value!r}\n"


def _wide(store: PointStore, names: list[str]) -> Iterator[str]:
    tags = store.tags()
    yield ",".join(["run", "step", *map(csv_cell, tags)]) + "\n"
    for run, name in enumerate(names):
        for step, rows in groupby(store.rows(run), key=lambda row: row.step):
            values = {row.tag: repr(row.value) for row in rows}
            yield ",".join([name, str(step), *(values.get(tag, "") for tag in tags)]) + "\n"
