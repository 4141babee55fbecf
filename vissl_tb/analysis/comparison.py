"""Compares the scalar curves of two jobs, for `vissl-tb diff` and `drill`."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from vissl_tb.analysis.point_store import PointStore, point_store
from vissl_tb.analysis.runs import matches
from vissl_tb.analysis.segments import Segment
from vissl_tb.common.file_names import HPARAMS_SUB_RUN

MAY_DIFFER = ("Speed/*", "Memory/*", "Job/*", "System/*")
_POINTS_AT_ONCE = 1000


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


def compare(
    *sides: Mapping[str, Sequence[Segment]], ignore: Sequence[str] = (), rtol: float = 0.0
) -> Comparison:
    """Compare two experiments' runs, by their names, in little memory. Timings and the like are left out."""
    comparison, sides = Comparison(), tuple(map(_with_numbered_calls, sides))
    for name in sorted({name for side in sides for name in side}):
        with point_store(lambda tag: not matches(tag, (*MAY_DIFFER, *ignore))) as store:
            for number, side in enumerate(sides):
                for run, redone in side.get(name, ()):
                    store.read(number, run.log, redone)
            _compare_runs(store, name, rtol, comparison)
    comparison.differences.sort(key=lambda difference: difference[:2])
    return comparison


def _with_numbered_calls(runs: Mapping[str, Sequence[Segment]]) -> dict[str, Sequence[Segment]]:
    """Name the sub-runs of `add_hparams` by their order, as their own names hash the hyperparameters."""

    def logged_at(name: str) -> float:
        return min((it.first_time for it in runs[name][0].run.overview.summaries.values()), default=0.0)

    calls = sorted(filter(HPARAMS_SUB_RUN.search, runs), key=logged_at)
    names = {name: HPARAMS_SUB_RUN.sub(f"hparams-{number}", name) for number, name in enumerate(calls, 1)}
    return {names.get(name, name): segments for name, segments in runs.items()}


def _compare_runs(store: PointStore, name: str, rtol: float, comparison: Comparison) -> None:
    prefix = name and f"{name}: "
    differs: dict[str, bool] = {}
    sides = [_points_of(store, run) for run in (0, 1)]
    for (step, tag), found in groupby(heapq.merge(*sides), lambda point: point[:2]):
        values = {run: value for _, _, run, value in found}
        comparison.points += 1
        if not differs.setdefault(tag, False) and not _agree(values.get(0), values.get(1), rtol):
            differs[tag] = True
            comparison.differences.append(Difference(step, prefix + tag, values.get(0), values.get(1), name))
    comparison.tags += len(differs)


def _points_of(store: PointStore, run: int) -> Iterator[tuple[int, str, int, float]]:
    tags = store.tags()
    for batch in store.batches(run, tags):
        for first in range(0, len(batch), _POINTS_AT_ONCE):
            part = batch[first : first + _POINTS_AT_ONCE].tolist()
            yield from ((step, tags[tag], run, value) for step, tag, _, value, _ in part)


def _agree(first: float | None, second: float | None, rtol: float) -> bool:
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=rtol) or (math.isnan(first) and math.isnan(second))
