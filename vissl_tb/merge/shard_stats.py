"""Puts the histograms and norms of whole tensors together from those of their shards.

A rank sends one row of numbers for each shard. The row begins with the shard's `ShardExtent`, and goes on
with its norm or its bucket counts. Replicas of a shard have the same key, and count once.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.common.bucket_counts import BucketCounts
from vissl_tb.common.records import Histograms, Record, Reduction, Scalars, Tags
from vissl_tb.common.reporting import WarningReporter

SHARD_REDUCTIONS = (Reduction.COUNTS, Reduction.NORMS)
TOTAL_OF = {"Gradient_norms": "Training/Gradient_norm", "Parameter_norms": "Training/Parameter_norm"}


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
