"""Holds scalars in a temporary SQLite file, so that any number of them can be sorted in little memory."""

import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from vissl_tb.analysis.damage import changes_of
from vissl_tb.common.reporting import InputError
from vissl_tb.log.format.entries import Points
from vissl_tb.log.read.records import Position
from vissl_tb.log.read.rewind import NEVER, Rewind
from vissl_tb.log.read.timeline import AttemptStart, Timeline

_BATCH = 20_000
_SCRATCH_RUN = -1


class Row(NamedTuple):
    step: int
    tag: str
    wall_time: float
    value: float


class PointStore:
    """The surviving points of numbered runs. It keeps the `wanted` tags, and `seen` has all that it met."""

    def __init__(self, database: sqlite3.Connection, wanted: Callable[[str], bool]) -> None:
        self.seen: dict[str, bool] = {}
        self._wanted = wanted
        self._database = database
        self._database.execute(
            "CREATE TABLE points (run INT, step INT, tag TEXT, wall_time REAL, value, "
            "PRIMARY KEY (run, step, tag)) WITHOUT ROWID"
        )
        self._database.execute("CREATE TABLE limits (tag TEXT PRIMARY KEY, step INT)")  # of one rewind
        self._rows: list[tuple[int, int, str, float, float]] = []

    def read(
        self,
        run: int,
        log: Path,
        attempt: int | None = None,
        on_bytes: Callable[[int], None] = lambda _: None,
    ) -> int:
        """Add a log's surviving points, or all of one attempt's. Return how many attempts the log has."""
        timeline, at, current = Timeline(), Position(), 0
        for change in changes_of(log, timeline):
            if isinstance(change, Points):
                if change.scalar and (
                    attempt is None or (attempt == current and not timeline.is_in_copied_history)
                ):
                    self._add(run, change)
            elif isinstance(change, AttemptStart):
                current = change.number
            elif isinstance(change, Rewind) and attempt is None:
                self._rewind(run, change)
            elif isinstance(change, Position):
                on_bytes(change.offset - (at.offset if change.file == at.file else 0))
                at = change
        self._insert()
        return current

    def append(self, run: int, log: Path, redone: Rewind, on_bytes: Callable[[int], None]) -> None:
        """Add the points of a later job, in place of those that it has `redone`."""
        self._rewind(run, redone)
        self.read(_SCRATCH_RUN, log, None, on_bytes)
        self._database.execute("UPDATE OR REPLACE points SET run = ? WHERE run = ?", (run, _SCRATCH_RUN))

    def tags(self) -> list[str]:
        return sorted(tag for (tag,) in self._database.execute("SELECT DISTINCT tag FROM points"))

    def rows(self, run: int) -> Iterator[Row]:
        """Yield a run's points by step, and then by tag."""
        query = "SELECT step, tag, wall_time, value FROM points WHERE run = ? ORDER BY step, tag"
        for step, tag, wall_time, value in self._database.execute(query, (run,)):
            # SQLite has no NaN.
            yield Row(
                step, tag, math.nan if wall_time is None else wall_time, math.nan if value is None else value
            )

    def _add(self, run: int, points: Points) -> None:
        step, wall_time, tags, values, _, _ = points
        seen = self.seen
        seen.update({tag: self._wanted(tag) for tag in tags if tag not in seen})
        pairs = zip(tags, values, strict=True)
        self._rows += [(run, step, tag, wall_time, value) for tag, value in pairs if seen[tag]]
        if len(self._rows) >= _BATCH:
            self._insert()

    def _rewind(self, run: int, rewind: Rewind) -> None:
        limits = [(tag, rewind.first_superseded(tag)) for tag in rewind.affected(self.seen)]
        if limits := [(tag, step) for tag, step in limits if step != NEVER]:
            self._insert()
            self._database.execute("DELETE FROM limits")
            self._database.executemany("INSERT INTO limits VALUES (?, ?)", limits)
            self._database.execute(
                "DELETE FROM points WHERE run = ? AND step >= ? "
                "AND step >= (SELECT step FROM limits WHERE limits.tag = points.tag)",
                (run, rewind.lowest_step),
            )

    def _insert(self) -> None:
        self._database.executemany("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?)", self._rows)
        self._rows = []


@contextmanager
def point_store(wanted: Callable[[str], bool]) -> Iterator[PointStore]:
    """Open a store that is deleted at the end of the block."""
    try:
        with closing(sqlite3.connect("")) as database:  # deleted when closed
            yield PointStore(database, wanted)
    except sqlite3.OperationalError as error:
        raise InputError(
            f"cannot sort in the temporary folder: {error}; set TMPDIR to a larger one"
        ) from None
