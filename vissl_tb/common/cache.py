"""A cache whose limit is in bytes, because one entry may stand for two tags or for twenty thousand."""

from collections.abc import Sequence
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class Cache(dict[_K, _V]):
    """A dict that `keep` fills. When it is full it is emptied, so a hit needs no bookkeeping."""

    def __init__(self, room: int = 16 << 20) -> None:
        self._room = room
        self._used = 0

    def keep(self, key: _K, value: _V, size: int) -> _V:
        """Store a value that takes about `size` bytes, and return it."""
        if self._used + size > self._room:
            self.clear()
            self._used = 0
        self._used += size
        self[key] = value
        return value


def size_of_tags(tags: Sequence[str]) -> int:
    """Estimate how many bytes a tuple of these tags takes."""
    return 200 + 70 * len(tags) + sum(map(len, tags))
