"""A histogram's raw counts.

A float's bucket is its top bits: the sign, the exponent and 3 bits of the mantissa. That makes 8
buckets for each power of two, about as fine as torch's steps of 10%, over the whole range.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SINGLE_BUCKETS = 1 << 12  # of float32; float64 has 8 times as many


class Histogram(NamedTuple):
    """Bucket `i` holds `counts[i]` values up to `limits[i]`."""

    limits: NDArray[np.float64]
    counts: NDArray[np.int64]
    moments: Sequence[float]
    non_finite: int


class BucketCounts(NamedTuple):
    """`counts[i]` values have the top bits `buckets[i]`, which is one of `width`."""

    width: int
    buckets: NDArray[np.intp]
    counts: NDArray[np.int64]
    moments: Sequence[float]  # min, max, sum and sum of squares of the finite values

    @classmethod
    def of(cls, by_bits: NDArray[np.int64], moments: Sequence[float]) -> "BucketCounts":
        buckets = (by_bits != 0).nonzero()[0]
        return cls(len(by_bits), buckets, by_bits[buckets], tuple(moments))

    @classmethod
    def joined(cls, parts: Sequence["BucketCounts"]) -> "BucketCounts":
        """Buckets need no agreed range, so the counts of a tensor's shards add up exactly."""
        by_bits = np.zeros(max(part.width for part in parts), np.int64)
        for part in parts:
            by_bits[part.buckets] += part.counts
        return cls.of(by_bits, joined_moments(np.array([part.moments for part in parts])))

    def with_zeros(self, count: int) -> "BucketCounts":
        return BucketCounts.joined(
            [self, BucketCounts(self.width, np.zeros(1, np.intp), np.array([count]), (0.0,) * 4)]
        )

    def histogram(self) -> Histogram:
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
    with np.errstate(all="ignore"):
        return [
            float(rows[:, 0].min()),
            float(rows[:, 1].max()),
            *rows[:, 2:].sum(axis=0, dtype="f8").tolist(),
        ]


@cache
def _finite_buckets(width: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """In ascending order of value, with their right edges."""
    size, shift = (4, 20) if width == SINGLE_BUCKETS else (8, 49)
    sign = width // 2
    positive = np.arange(sign - 8 + 1, dtype=np.int64)  # the last 8 are inf and NaN
    edges = (positive << shift).astype(f"u{size}").view(f"f{size}").astype(np.float64)
    order = np.concatenate([sign + positive[-2::-1], positive[:-1]])
    return order, np.concatenate([-edges[-2::-1], edges[1:]])
