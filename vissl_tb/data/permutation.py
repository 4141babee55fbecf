"""A seeded shuffle of `range(length)` in which any position is computed without the others."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 12
_FEWEST_BITS = 8  # narrower halves mix poorly


class Permutation:
    """A Feistel network over the next power of two. Results that are too large go through it again.

    Checkpoints rely on the order, so it must never change. It uses no library's random generator.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        bits = max(_FEWEST_BITS, (length - 1).bit_length())
        self._widths = (bits // 2, bits - bits // 2)
        self._keys = np.frombuffer(hashlib.shake_128(f"{seed},{epoch}".encode()).digest(8 * _ROUNDS), "<u8")

    def at(self, positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
        values = self._scrambled(positions)
        outside = np.flatnonzero(values >= self._length)
        while len(outside):
            values[outside] = self._scrambled(values[outside])
            outside = outside[values[outside] >= self._length]
        return values

    def _scrambled(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        left_bits, right_bits = self._widths
        left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
        for key in self._keys:
            left, right = right, (left + _mixed(right + key)) & np.uint64((1 << left_bits) - 1)
            left_bits, right_bits = right_bits, left_bits
        return np.asarray(left << np.uint64(right_bits) | right)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
