"""Statistics of whole tensors, put together from those of their shards.

Each shard's numbers begin with its `ShardExtent`. Replicas of a shard have the same key, and count once.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.bucket_counts import BucketCounts
from vissl_tb.common.records import Histograms, Record, Reduction, Scalars, Tags
from vissl_tb.common.reporting import WarningReporter

SHARD_REDUCTIONS = (Reduction.COUNTS, Reduction.NORMS)
TOTAL_OF = {"Gradient_norms": "Training/Gradient_norm", "Parameter_norms": "Training/Parameter_norm"}


class ShardExtent(NamedTuple):
    """`elements` of a tensor that has `size`."""

    key: int
    elements: int
    size: int


class RankShardStats(NamedTuple):
    """One rank's numbers for some tags. None at all say that rank 0 has written those tags by itself."""

    rank: int
    tags: Tags
    numbers: NDArray[np.float64]


def pack_bucket_counts(part: ShardExtent, counted: Sequence[BucketCounts], place: int) -> list[float]:
    """A bucket and its count share a float, which is exact up to counts of 2**38."""
    bucket_counts = counted[place]
    return [
        *part,
        bucket_counts.width,
        *bucket_counts.moments,
        *(bucket_counts.counts * bucket_counts.width + bucket_counts.buckets).tolist(),
    ]


def pack_norms(parts: Sequence[ShardExtent], norms: Sequence[float]) -> list[float]:
    return [number for part, norm in zip(parts, norms, strict=True) for number in (*part, norm)]


def total_tags(tags: Iterable[str]) -> Tags:
    return tuple(dict.fromkeys(TOTAL_OF[tag.partition("/")[0]] for tag in tags))


def with_totals(tags: Tags, totals: Tags, norms: Sequence[float]) -> list[float]:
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
    shards: defaultdict[str, dict[float, NDArray[np.float64]]] = defaultdict(dict)
    written: set[str] = set()
    for _, tags, numbers in sorted(given, key=lambda it: it.rank):
        if not len(numbers):
            written.update(tags)
            continue
        for tag, row in zip(tags, numbers.reshape(len(tags), -1), strict=True):
            shards[tag].setdefault(row[0], row)
    whole = {
        tag: rows
        for tag, found in shards.items()
        if tag not in written
        for rows in _if_whole(tag, found, reporter)
    }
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


def _if_whole(
    tag: str, shards: dict[float, NDArray[np.float64]], reporter: WarningReporter
) -> Iterator[list[NDArray[np.float64]]]:
    rows = list(shards.values())
    if sum(row[1] for row in rows) == rows[0][2]:
        yield rows
    else:
        reporter.warn("missing shard", f"skipping {tag} and its like, as not every rank has given its shard")


def _unpack_bucket_counts(row: NDArray[np.float64]) -> BucketCounts:
    counts, buckets = np.divmod(row[8:].astype(np.int64), int(row[3]))
    return BucketCounts(int(row[3]), buckets, counts, row[4:8].tolist())


def _hypot(norms: Sequence[float]) -> float:
    """Unlike `math.hypot`, it never hides a NaN behind an infinity. The order does not matter."""
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*sorted(norms))
