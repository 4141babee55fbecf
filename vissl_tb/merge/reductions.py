"""Combines the ranks' values for a step into the whole job's numbers: their mean, sum, minimum and so on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.records import RankScalars, Record, Reduction, StepValues, Tags

_Floats = NDArray[np.float64]


class RankValues(NamedTuple):
    """The ranks' values for some tags at one step. Each rank has a row, and a weight above 0."""

    step: int
    wall_time: float
    tags: Tags
    ranks: NDArray[np.intp]
    weights: _Floats
    values: _Floats


def reduce_across_ranks(reduction: Reduction, given: RankValues, clock: int | None) -> Record:
    with np.errstate(all="ignore"):
        values = _BY_COLUMN[reduction](given).tolist()
    kind = StepValues if reduction in (Reduction.STEP_MEAN, Reduction.STEP_SUM) else RankScalars
    weight = (float(_in_order(given.weights)),)
    return kind(given.step, given.wall_time, given.tags, values, weight, reduction, clock=clock)


def reduce_calls(
    reduction: Reduction, values: _Floats, weights: _Floats, starts: NDArray[np.intp]
) -> _Floats:
    """Combine each rank's rows, which begin at the `starts`, into one."""
    with np.errstate(all="ignore"):
        if reduction in (Reduction.MEAN, Reduction.STEP_MEAN):
            totals = np.add.reduceat(values * weights[:, None], starts)
            return totals / np.add.reduceat(weights, starts)[:, None]
        combine = {Reduction.MIN: np.minimum, Reduction.MAX: np.maximum}.get(reduction, np.add)
        return combine.reduceat(values, starts)


def _in_order(rows: _Floats) -> _Floats:
    """Add up the rows in rank order.

    Unlike `sum`, this rounds alike however many columns there are, so a resumed run is bit-identical.
    """
    return np.add.accumulate(rows)[-1]  # type: ignore[no-any-return]


def _mean(given: RankValues) -> _Floats:
    if len(given.ranks) == 1:
        return given.values[0]  # type: ignore[no-any-return]
    return _in_order(given.values * given.weights[:, None]) / _in_order(given.weights)


def lower_median(values: _Floats) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _section(given: RankValues) -> _Floats:
    """Return a section's median time, its longest time, and the rank that took the longest."""
    times = given.values[:, 0]
    return np.array([lower_median(times), times.max(), given.ranks[times.argmax()]])


_BY_COLUMN: dict[Reduction, Callable[[RankValues], _Floats]] = {
    Reduction.MEAN: _mean,
    Reduction.STEP_MEAN: _mean,
    Reduction.STEP_SUM: lambda given: _in_order(given.values),
    Reduction.SECTION: _section,
    Reduction.SUM: lambda given: _in_order(given.values),
    Reduction.MIN: lambda given: given.values.min(axis=0),
    Reduction.MAX: lambda given: given.values.max(axis=0),
}
