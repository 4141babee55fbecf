"""A cache that is bounded in bytes, since one tag set may hold two tags or twenty thousand."""

from collections.abc import Sequence
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class Cache(dict[_K, _V]):
    """Read it as a dict. When it is full it starts afresh, so a hit needs no bookkeeping."""

    def __init__(self, room: int = 16 << 20) -> None:
        self._room = room
        self._used = 0

    def keep(self, key: _K, value: _V, size: int) -> _V:
        if self._used + size > self._room:
            self.clear()
            self._used = 0
        self._used += size
        self[key] = value
        return value


def size_of_tags(tags: Sequence[str]) -> int:
    return 200 + 70 * len(tags) + sum(map(len, tags))
