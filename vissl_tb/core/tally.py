"""A histogram's raw counts.

A float's bucket is its top bits: the sign, the exponent and 3 bits of the mantissa. That makes 8
buckets for each power of two, about as fine as torch's steps of 10%, over the whole range.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SINGLE_BUCKETS, DOUBLE_BUCKETS = 1 << 12, 1 << 15  # of float32, and of float64


class Histogram(NamedTuple):
    """Bucket `i` holds `counts[i]` values up to `limits[i]`."""

    limits: NDArray[np.float64]
    counts: NDArray[np.int64]
    moments: Sequence[float]
    non_finite: int


class Tally(NamedTuple):
    """`counts[i]` values have the top bits `buckets[i]`, which is one of `width`."""

    width: int
    buckets: NDArray[np.intp]
    counts: NDArray[np.int64]
    moments: Sequence[float]  # min, max, sum and sum of squares of the finite values

    @classmethod
    def of(cls, by_bits: NDArray[Any], moments: Sequence[float], more_zeros: int = 0) -> "Tally":
        if more_zeros:
            by_bits[0] += more_zeros
            moments = (min(moments[0], 0.0), max(moments[1], 0.0), *moments[2:])
        buckets = (by_bits != 0).nonzero()[0]
        return cls(len(by_bits), buckets, by_bits[buckets].astype(np.int64, copy=False), tuple(moments))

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


@cache
def _finite_buckets(width: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """In ascending order of value, with their right edges."""
    size, shift = (4, 20) if width == SINGLE_BUCKETS else (8, 49)
    sign = width // 2
    positive = np.arange(sign - 8 + 1, dtype=np.int64)  # the last 8 are inf and NaN
    edges = (positive << shift).astype(f"u{size}").view(f"f{size}").astype(np.float64)
    order = np.concatenate([sign + positive[-2::-1], positive[:-1]])
    return order, np.concatenate([-edges[-2::-1], edges[1:]])
