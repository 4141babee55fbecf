"""Compares the scalar curves of two jobs, for `vissl-tb diff` and `drill`."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple

from vissl_tb.analysis.folders import matches
from vissl_tb.analysis.point_store import PointStore, Row, point_store
from vissl_tb.log.layout import find_logs

MAY_DIFFER = ("Speed/*", "Memory/*", "Job/*", "System/*")


class Difference(NamedTuple):
    """A point at which two jobs differ. A value of None means that this job has no such point."""

    step: int
    tag: str
    first: float | None
    second: float | None
    run: str = ""  # the log's path inside each job; `tag` begins with it too

    def describe(self, first_name: str, second_name: str) -> str:
        first, second = ("no point" if value is None else repr(value) for value in (self.first, self.second))
        return f"{self.tag} at step {self.step}: {first} in {first_name}, {second} in {second_name}"


@dataclass
class Comparison:
    """How much was compared, and each tag's first difference, earliest first.

    A sub-run's tags are named `<sub-run>: <tag>`.
    """

    tags: int = 0
    points: int = 0
    differences: list[Difference] = field(default_factory=list)


def compare(first: Path, second: Path, ignore: Sequence[str] = (), rtol: float = 0.0) -> Comparison:
    """Compare all logs under two folders, in little memory. Timings and the like are left out."""
    logs = [{log.relative_to(job): log for log in find_logs(job)} for job in (first, second)]
    comparison = Comparison()
    for name in sorted(logs[0].keys() | logs[1].keys()):
        with point_store(lambda tag: not matches(tag, (*MAY_DIFFER, *ignore))) as store:
            for run, found in enumerate(logs):
                if name in found:
                    store.read(run, found[name])
            _compare_runs(store, str(name) if name.parts else "", rtol, comparison)
    comparison.differences.sort(key=lambda difference: difference[:2])
    return comparison


def _compare_runs(store: PointStore, name: str, rtol: float, comparison: Comparison) -> None:
    prefix = name and f"{name}: "
    differs: dict[str, bool] = {}
    sides = [zip(store.rows(run), repeat(run), strict=False) for run in (0, 1)]
    for (step, tag), found in groupby(heapq.merge(*sides, key=_place), _place):
        values = {run: row.value for row, run in found}
        comparison.points += 1
        if not differs.setdefault(tag, False) and not _agree(values.get(0), values.get(1), rtol):
            differs[tag] = True
            comparison.differences.append(Difference(step, prefix + tag, values.get(0), values.get(1), name))
    comparison.tags += len(differs)


def _place(item: tuple[Row, int]) -> tuple[int, str]:
    return item[0][:2]


def _agree(first: float | None, second: float | None, rtol: float) -> bool:
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=rtol) or (math.isnan(first) and math.isnan(second))
