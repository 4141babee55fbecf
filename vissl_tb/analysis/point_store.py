"""Scalars in a temporary SQLite file, which sorts and rewinds any number of them in little memory."""

import math
import sqlite3
from collections.abc import Iterator

from vissl_tb.analysis.curves import Cut
from vissl_tb.log.format.entries import Points

_BATCH = 20_000


class PointStore:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # deleted when closed
        self._database.execute(
            "CREATE TABLE points (run INT, step INT, tag TEXT, wall_time REAL, value, "
            "PRIMARY KEY (run, step, tag)) WITHOUT ROWID"
        )
        self._rows: list[tuple[int, int, str, float, float]] = []

    def add(self, run: int, points: Points, tags: set[str]) -> None:
        step, wall_time = points.step, points.wall_time
        pairs = zip(points.tags, points.values, strict=True)
        self._rows += [(run, step, tag, wall_time, value) for tag, value in pairs if tag in tags]
        if len(self._rows) >= _BATCH:
            self._insert()

    def cut(self, run: int, cut: Cut) -> None:
        self._insert()
        self._database.execute(
            "DELETE FROM points WHERE run = ? AND step >= ? AND tag = coalesce(?, tag)",
            (run, cut.step, cut.tag),
        )

    def tags(self) -> list[str]:
        self._insert()
        return sorted(tag for (tag,) in self._database.execute("SELECT DISTINCT tag FROM points"))

    def count(self) -> int:
        self._insert()
        return int(self._database.execute("SELECT count(*) FROM points").fetchone()[0])

    def __iter__(self) -> Iterator[tuple[int, int, str, float, float]]:
        """(run, step, tag, wall time, value), in that order."""
        self._insert()
        for run, step, tag, *numbers in self._database.execute(
            "SELECT * FROM points ORDER BY run, step, tag"
        ):
            wall_time, value = (
                math.nan if number is None else number for number in numbers
            )  # SQLite has no NaN
            yield run, step, tag, wall_time, value

    def close(self) -> None:
        self._database.close()

    def _insert(self) -> None:
        self._database.executemany("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?)", self._rows)
        self._rows = []
