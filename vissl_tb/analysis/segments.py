"""A run's curves across the jobs of its experiment, and the metrics that tables show of them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from vissl_tb.analysis.runs import Run
from vissl_tb.log.format.entries import Column
from vissl_tb.log.format.scalars import to_float32
from vissl_tb.log.read.resume import redone_by
from vissl_tb.log.read.timeline import Rewind


class Segment(NamedTuple):
    """One job's part of a joined run, and what later jobs have redone of it."""

    run: Run
    redone: Rewind = Rewind()


class MetricValue(NamedTuple):
    value: float
    step: int


def segments_of(runs: Sequence[Run]) -> list[Segment]:
    """Join runs that went on from one another. One whose points a later branch has copied is left out."""
    segments: list[Segment] = []
    going_back: list[Run] = []  # the later runs that begin below all before them; only those redo anything
    copied: set[str] = set()
    for run in reversed(runs):
        if run.name not in copied:
            rewinds = (redone_by(later.history, run.history) for later in going_back)
            segments.append(Segment(run, reduce(Rewind.combined_with, rewinds, Rewind())))
        if run.overview.has_copied_history and run.parent is not None:
            copied.add(run.parent[0])
        if run.overview.summaries:
            going_back = [run, *(later for later in going_back if _start_of(later) < _start_of(run))]
    return segments[::-1]


def _start_of(run: Run) -> int:
    return min((step for it in run.overview.attempts if (step := it.began_at_step) is not None), default=0)


def _column_of(segments: Sequence[Segment], tag: str) -> Column:
    from vissl_tb.analysis.curves import CurveReaders  # NumPy is slow to import, and a table seldom needs it

    return CurveReaders(tag.__eq__).joined(segments).get(tag, Column((), (), ()))


def statistic_of(runs: Sequence[Run], tag: str, statistic: str) -> MetricValue | None:
    """Return a tag's `last` value, or its `min` or `max` finite one, from the indexes if that is exact."""
    if statistic == "last" and (latest := runs[-1].overview.latest.get(tag)):
        return MetricValue(latest[1], latest[0])
    segments = [it for it in segments_of(runs) if tag in it.run.overview.summaries]
    found = [_from_index(it, tag, statistic) for it in segments]
    if statistic == "last" or None in found:
        steps, values, _ = _column_of(segments, tag)
        if statistic == "last":
            return MetricValue(values[-1], steps[-1]) if steps else None
        found = list(map(MetricValue, values, steps))
    finite = [it for it in found if it is not None and math.isfinite(it.value)]
    return (min if statistic == "min" else max)(finite, key=lambda it: it.value, default=None)


def _from_index(segment: Segment, tag: str, statistic: str) -> MetricValue | None:
    """Return None if a rewind may have taken the point that the index knows of."""
    it = segment.run.overview.summaries[tag]
    is_min = statistic == "min"
    value, step = (it.minimum, it.minimum_step) if is_min else (it.maximum, it.maximum_step)
    is_exact = it.is_minimum_exact if is_min else it.is_maximum_exact
    if statistic == "last" or not is_exact or step is None or segment.redone.supersedes(tag, step):
        return None
    return MetricValue(to_float32(value), step)


def value_at(runs: Sequence[Run], tag: str, step: int) -> MetricValue | None:
    steps, values, _ = _column_of(segments_of(runs), tag)
    return MetricValue(values[steps.index(step)], step) if step in steps else None
