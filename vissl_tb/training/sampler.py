"""`ShardedSampler`, which splits one global shuffle over the ranks and can resume in mid-epoch."""

import hashlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from vissl_tb.cluster.ranks import detect_ranks

_ROUNDS = 12
_FEWEST_BITS = 8  # narrower halves mix poorly


class SeededPermutation:
    """A shuffle of `range(length)` in which any position can be computed without the others.

    It is a Feistel network over the next power of two. Results that are too large go through it again.
    Checkpoints rely on the order, so it must never change, and it uses no library's random generator.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        bits = max(_FEWEST_BITS, (length - 1).bit_length())
        self._widths = (bits // 2, bits - bits // 2)
        self._keys = np.frombuffer(hashlib.shake_128(f"{seed},{epoch}".encode()).digest(8 * _ROUNDS), "<u8")

    def at(self, positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Return the indices that stand at these positions of the shuffle."""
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
    """Scramble the bits of each value, with the finaliser of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


_CHUNK = 4096


class ShardedSampler(Sampler[int]):
    """Gives rank `r` of `n` the positions `r`, `r + n`, ... of an order that does not depend on `n`.

    So after any whole step, the ranks together have seen the beginning of that order. Its length is all that
    a resume needs, on any number of ranks: see `set_epoch`.

    Args:
        length: The number of samples in the dataset.
        seed: Decides the order, together with the epoch.
        shuffle: If false, the order is 0, 1, 2, and so on.
        pad: Repeat the first samples until all ranks have equally many. Turn it off to evaluate.
        rank: This process's rank. By default it is detected.
        world_size: The number of ranks. By default it is detected.

    Raises:
        TypeError, ValueError: If a count is not a whole number from 0 up, or the rank is too large.
    """

    def __init__(
        self,
        length: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        pad: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._length = _count("length", length)
        self._seed = operator.index(seed)
        self._shuffle = shuffle
        self._pad = pad
        self._rank = None if rank is None else _count("rank", rank)
        self._world_size = None if world_size is None else _count("world_size", world_size)
        self._epoch = self._consumed = 0
        if rank is not None and world_size is not None:
            self._positions()

    def set_epoch(self, epoch: int, *, consumed: int | None = None) -> None:
        """Choose the epoch's order, and where in it to begin.

        Args:
            epoch: The epoch, counted from 0.
            consumed: How many samples all ranks together have trained on in this epoch. None is 0 in a new
                epoch. In the same epoch it changes nothing, because frameworks call `set_epoch` themselves.

        Raises:
            TypeError, ValueError: If either is not a whole number from 0 up.
        """
        epoch = _count("epoch", epoch)
        if consumed is not None:
            self._consumed = _count("consumed", consumed)
        elif epoch != self._epoch:
            self._consumed = 0
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._positions())

    def __iter__(self) -> Iterator[int]:
        order = SeededPermutation(self._length, self._seed, self._epoch) if self._shuffle else None
        return self._indices(self._positions(), order)

    def _indices(self, own_positions: range, order: SeededPermutation | None) -> Iterator[int]:
        for first in range(0, len(own_positions), _CHUNK):
            positions = np.fromiter(own_positions[first : first + _CHUNK], np.uint64) % np.uint64(
                self._length
            )
            yield from (positions if order is None else order.at(positions)).tolist()

    def _positions(self) -> range:
        # Looked up late, as the process group may be made after the sampler.
        rank, world_size = self._rank, self._world_size
        if rank is None or world_size is None:
            found = detect_ranks()
            rank = found.rank if rank is None else rank
            world_size = found.world_size if world_size is None else world_size
        if rank >= world_size:
            raise ValueError(f"rank {rank} is not one of {world_size} ranks")
        remaining = max(0, self._length - self._consumed)
        padding = -remaining % world_size if self._pad else 0
        return range(self._consumed + rank, self._consumed + remaining + padding, world_size)


def _count(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not a {type(value).__name__}") from None
    if number < 0:
        raise ValueError(f"{name} cannot be negative; it is {number}")
    return number
