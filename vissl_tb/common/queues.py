"""Waits on a `SimpleQueue` with a timeout that always holds."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def get_within(queue: SimpleQueue[Item], seconds: float) -> Item:
    """Return the next item, or raise `Empty` after `seconds`. Only one thread may take from the queue.

    CPython's own `get(timeout=...)` can wait forever. If the queue's inner lock is free, it takes the lock
    and works out the time that is left, and a negative time means no limit. A failed `get_nowait` leaves
    that lock taken.
    """
    with suppress(Empty):
        return queue.get_nowait()
    return queue.get(timeout=seconds)
