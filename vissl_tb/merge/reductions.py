"""Combines the ranks' values into the whole job's: means, sums and extremes, and the statistics of shards.

A rank sends one row of numbers for each shard. The row begins with the shard's `ShardExtent`, and goes on
with its norm or its bucket counts. Replicas of a shard have the same key, and count once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.bucket_counts import BucketCounts
from vissl_tb.common.records import Histograms, RankScalars, Record, Reduction, Scalars, StepValues, Tags
from vissl_tb.common.reporting import WarningReporter

_Floats = NDArray[np.float64]
SHARD_REDUCTIONS = (Reduction.COUNTS, Reduction.NORMS)
TOTAL_OF = {"Gradient_norms": "Training/Gradient_norm", "Parameter_norms": "Training/Parameter_norm"}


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


class ShardExtent(NamedTuple):
    """Says that a shard has `elements` of its tensor's `size`. `key` tells it from the other shards."""

    key: int
    elements: int
    size: int


class RankShardStats(NamedTuple):
    """One rank's shard statistics, with a row for each tag.

    An empty `numbers` means that rank 0 holds these tensors whole and has written them, so other ranks' rows
    are ignored.
    """

    rank: int
    tags: Tags
    numbers: NDArray[np.float64]


def pack_bucket_counts(part: ShardExtent, counted: Sequence[BucketCounts], index: int) -> list[float]:
    """Make a shard's row for a histogram. A bucket and its count go into one float, exact up to 2**38."""
    bucket_counts = counted[index]
    return [
        *part,
        bucket_counts.width,
        *bucket_counts.moments,
        *(bucket_counts.counts * bucket_counts.width + bucket_counts.buckets).tolist(),
    ]


def pack_norms(parts: Sequence[ShardExtent], norms: Sequence[float]) -> list[float]:
    """Make the rows for the norms of some shards."""
    return [number for part, norm in zip(parts, norms, strict=True) for number in (*part, norm)]


def total_tags(tags: Iterable[str]) -> Tags:
    """Return the tags of the totals that these tensors' norms belong to."""
    return tuple(dict.fromkeys(TOTAL_OF[tag.partition("/")[0]] for tag in tags))


def with_totals(tags: Tags, totals: Tags, norms: Sequence[float]) -> list[float]:
    """Return the norms, followed by the total norm for each of `totals`."""
    by_total = defaultdict(list)
    for tag, norm in zip(tags, norms, strict=True):
        by_total[TOTAL_OF[tag.partition("/")[0]]].append(norm)
    return [*norms, *(_hypot(by_total[total]) for total in totals)]


def combine_shards(
    reduction: Reduction,
    step: int,
    wall_time: float,
    given: Iterable[RankShardStats],
    reporter: WarningReporter,
) -> Record:
    """Make the record for all tensors whose shards are complete. A total needs all of its tensors."""
    shards: defaultdict[str, dict[float, NDArray[np.float64]]] = defaultdict(dict)
    written: set[str] = set()
    for _, tags, numbers in sorted(given, key=lambda it: it.rank):
        if not len(numbers):
            written.update(tags)
            continue
        for tag, row in zip(tags, numbers.reshape(len(tags), -1), strict=True):
            shards[tag].setdefault(row[0], row)
    unwritten = {tag: list(found.values()) for tag, found in shards.items() if tag not in written}
    whole = {tag: rows for tag, rows in unwritten.items() if _is_whole(tag, rows, reporter)}
    tags = tuple(whole)
    if reduction is Reduction.COUNTS:
        return Histograms(
            step,
            wall_time,
            tags,
            [BucketCounts.joined(list(map(_unpack_bucket_counts, it))) for it in whole.values()],
        )
    norms = [_hypot([row[3] for row in rows]) for rows in whole.values()]
    totals = tuple(tag for tag in total_tags(tags) if tag not in total_tags(shards.keys() - whole.keys()))
    return Scalars(step, wall_time, tags + totals, with_totals(tags, totals, norms))


def _is_whole(tag: str, rows: list[NDArray[np.float64]], reporter: WarningReporter) -> bool:
    """Return whether these shards add up to their tensor, and warn if they do not."""
    if sum(row[1] for row in rows) == rows[0][2]:
        return True
    reporter.warn(
        "missing shard",
        f"skipping {tag} and others like it, as some shards are missing; pass the model on every rank",
    )
    return False


def _unpack_bucket_counts(row: NDArray[np.float64]) -> BucketCounts:
    counts, buckets = np.divmod(row[8:].astype(np.int64), int(row[3]))
    return BucketCounts(int(row[3]), buckets, counts, row[4:8].tolist())


def _hypot(norms: Sequence[float]) -> float:
    """Return the L2 norm of norms, the same in any order. Unlike `math.hypot`, it never hides a NaN."""
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*sorted(norms))
