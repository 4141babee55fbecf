"""Waits on a `SimpleQueue` with a timeout that always holds."""

from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def get_within(queue: SimpleQueue[Item], seconds: float) -> Item:
    """Return the next item, or raise `Empty` after `seconds`. Only one thread may take from the queue.

    CPython's own `get(timeout=...)` can wait forever. If it finds the queue's inner lock free, it works out
    the remaining time again, and takes a negative result for no limit. So we call `get_nowait` first: on an
    empty queue it leaves that lock held, and the timed wait then keeps the timeout that we gave it.
    """
    with suppress(Empty):
        return queue.get_nowait()
    return queue.get(timeout=seconds)
