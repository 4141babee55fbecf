"""A rank's end of the merge: its training thread posts values here, and never waits."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vissl_tb.core.problems import Problems
from vissl_tb.core.text import name_ranks
from vissl_tb.core.values import Tags, Values, resolve
from vissl_tb.core.worker import Goal, Item, Worker, cost_of
from vissl_tb.merge.mailboxes import Mailboxes
from vissl_tb.merge.merger import Post, Progress

_BATCH_POSTS = 512


class Place(NamedTuple):
    store: Any
    name: str  # the same on all ranks, and different for hooks that run side by side
    rank: int
    world_size: int


class Alone:
    """The merge of one rank, which is its own values."""

    def __init__(self, write: Callable[[int, float, Tags, Any], None] | None) -> None:
        self._write = write

    def post(
        self, step: int, tags: Tags, values: Values, weight: Values, reduce: str, stepping: bool
    ) -> None:
        if self._write is None:
            return
        if callable(weight):
            self._write(step, time.time(), tags, lambda: resolve(values) if weight()[0] > 0 else None)
        elif weight[0]:
            self._write(step, time.time(), tags, values)

    def move_to(self, step: int, stepping: bool) -> None:
        """Nobody waits for this rank."""

    def settle(self, goal: Goal, timeout: float) -> None:
        """Everything is with the log already."""


class Exchange(Worker):
    """The thread that takes a rank's posts: a `Sender`, or on rank 0 the `Collector`."""

    def __init__(self, place: Place, problems: Problems) -> None:
        # The period grows with the job, so that the store sees about 2,000 requests a second at most.
        super().__init__("exchange", max(0.05, place.world_size / 2000), problems)
        self._hurried_period = self._period / 10
        self._place = place
        self._mailboxes: Mailboxes | None = None
        self._cut_off = False
        self._at = (-1, -1)  # position and stepped
        self._lost: Sequence[int] = ()

    def post(
        self, step: int, tags: Tags, values: Values, weight: Values, reduce: str, stepping: bool
    ) -> None:
        horizon = step if stepping else max(step, self._at[0])
        if not self.put(
            (cost_of(len(tags)), step, horizon, time.time(), reduce, stepping, weight, tags, values)
        ):
            self._lose(step)

    def move_to(self, step: int, stepping: bool) -> None:
        """Call after posting."""
        self._at = (step, step) if stepping else (max(step, self._at[0]), self._at[1])

    def settle(self, goal: Goal, timeout: float) -> None:
        """Wait until rank 0 has written all that was posted here, and warn if it has not."""
        if not self.ask(goal, timeout).wait():
            message = f"rank {self._place.rank} had no confirmation from rank 0 within {timeout:.3g} s"
            self._problems.warn(("unconfirmed", goal), f"{message}, so its latest metrics may not be on disk")
        elif goal is Goal.CLOSED and not self.forked:
            self._thread.join(1)  # torch aborts if Python exits under a thread that is inside the store

    def _connected(self) -> Mailboxes:
        self._mailboxes = self._mailboxes or Mailboxes(*self._place)
        return self._mailboxes

    def _next_batch(self) -> tuple[list[Post], Progress | None]:
        """Some posts, and if they are all that there are, the progress that they lead up to."""
        at, waiting = self._at, len(self._inbox)
        posts = [post for item in self._take(min(waiting, _BATCH_POSTS)) if (post := self._read(item))]
        if waiting > _BATCH_POSTS:
            return posts, None
        closing = any(ticket.goal is Goal.CLOSED for ticket in self._tickets)
        return posts, Progress(*at, closing, self._lost)

    def _progress_within(self, posts: list[Post], before: Progress) -> Progress:
        """More posts may follow at the last one's step."""
        stepped = max([before.stepped, *(post.step - 1 for post in posts if post.from_on_step)])
        return Progress(posts[-1].horizon if posts else before.position, stepped, False, self._lost)

    def _read(self, item: Item) -> Post | None:
        _, step, horizon, wall_time, reduce, stepping, weight, tags, values = item
        try:
            return Post(step, horizon, wall_time, reduce, stepping, resolve(weight)[0], tags, resolve(values))
        except Exception as error:  # a device that failed, say
            self._problems.warn(("value", type(error)), f"skipping a value that cannot be read: {error!r}")
            self._lose(step)
            return None

    def _lose(self, step: int) -> None:
        self._lost = (min([step, *self._lost]), max([step, *self._lost]))

    def _warn_of_wait(self, ranks: Sequence[int], tags: Sequence[str]) -> None:
        what = f"{min(tags)!r} at the latest step" if tags else "the latest step"
        self._problems.warn(
            "waiting",
            f"a flush does not cover {what}, which still waits for {name_ranks(ranks)}; a kill now "
            "would lose it. If only some ranks have a tag, log it on the others with weight=0, or on "
            "rank 0 with reduce=None.",
        )

    def _fail(self, error: Exception) -> None:
        self._cut_off = True  # a store's connection does not come back
        reason = str(error).partition("\n")[0]
        self._problems.warn("store", f"rank {self._place.rank} can no longer reach the other ranks: {reason}")

    def _overflow(self) -> None:
        self._problems.warn(
            "exchange full", f"rank {self._place.rank} is dropping metrics that rank 0 does not take"
        )

    def _release(self) -> None:
        self._mailboxes = None
