"""Holds how many of a tensor's values fall into each bucket, and turns that into a histogram.

A float's bucket is its top bits: the sign, the exponent and 3 bits of the mantissa. That makes 8 buckets
for each power of two, about as fine as torch's steps of 10%, and it needs no sorting and no known range.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SINGLE_BUCKETS = 1 << 12  # of float32; float64 has 8 times as many


class Histogram(NamedTuple):
    """What TensorBoard shows. Bucket `i` holds `counts[i]` values up to `limits[i]`."""

    limits: NDArray[np.float64]
    counts: NDArray[np.int64]
    moments: Sequence[float]
    non_finite: int


class BucketCounts(NamedTuple):
    """Says that `counts[i]` values have the top bits `buckets[i]`. There are `width` buckets in all."""

    width: int
    buckets: NDArray[np.intp]
    counts: NDArray[np.int64]
    moments: Sequence[float]  # min, max, sum and sum of squares of the finite values

    @classmethod
    def of(cls, by_bits: NDArray[np.int64], moments: Sequence[float]) -> "BucketCounts":
        """Make one from an array that has a count for every bucket."""
        buckets = (by_bits != 0).nonzero()[0]
        return cls(len(by_bits), buckets, by_bits[buckets], tuple(moments))

    @classmethod
    def joined(cls, parts: Sequence["BucketCounts"]) -> "BucketCounts":
        """Add up the counts of a tensor's shards. That is exact, because all use the same buckets."""
        by_bits = np.zeros(max(part.width for part in parts), np.int64)
        for part in parts:
            by_bits[part.buckets] += part.counts
        return cls.of(by_bits, joined_moments(np.array([part.moments for part in parts])))

    def with_zeros(self, count: int) -> "BucketCounts":
        """Add the zeros that a sparse tensor does not store."""
        return BucketCounts.joined(
            [self, BucketCounts(self.width, np.zeros(1, np.intp), np.array([count]), (0.0,) * 4)]
        )

    def histogram(self) -> Histogram:
        """Sort the buckets by value, leave out NaN and the infinities, and drop most empty buckets."""
        order, limits = _finite_buckets(self.width)
        by_bits = np.zeros(self.width, np.int64)
        by_bits[self.buckets] = self.counts
        counts = by_bits[order]
        # An empty bucket is kept only to give the next one its left edge.
        filled = counts > 0
        first = int(filled.argmax())
        filled[first:-1] |= filled[first + 1 :]
        kept = filled.nonzero()[0]
        counts = counts[kept]
        non_finite = int(self.counts.sum() - counts.sum())
        return Histogram(np.minimum(limits[kept], self.moments[1]), counts, self.moments, non_finite)


NO_VALUES = BucketCounts.of(np.zeros(SINGLE_BUCKETS, np.int64), (np.inf, -np.inf, 0.0, 0.0))


def joined_moments(rows: NDArray[Any]) -> list[float]:
    """Combine rows of (min, max, sum, sum of squares) into one."""
    with np.errstate(all="ignore"):
        return [
            float(rows[:, 0].min()),
            float(rows[:, 1].max()),
            *rows[:, 2:].sum(axis=0, dtype="f8").tolist(),
        ]


@cache
def _finite_buckets(width: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the buckets of finite values in ascending order, and the right edge of each."""
    size, shift = (4, 20) if width == SINGLE_BUCKETS else (8, 49)
    sign = width // 2
    positive = np.arange(sign - 8 + 1, dtype=np.int64)  # the last 8 are inf and NaN
    edges = (positive << shift).astype(f"u{size}").view(f"f{size}").astype(np.float64)
    order = np.concatenate([sign + positive[-2::-1], positive[:-1]])
    return order, np.concatenate([-edges[-2::-1], edges[1:]])
