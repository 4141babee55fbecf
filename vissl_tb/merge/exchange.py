"""A rank's end of the merge: its training thread posts values here, and never waits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vissl_tb.core.problems import Problems
from vissl_tb.core.records import Lane, Reach, Record, Share
from vissl_tb.core.text import name_ranks
from vissl_tb.core.worker import Goal, Worker
from vissl_tb.merge.mailboxes import Mailboxes
from vissl_tb.merge.merger import Post, Progress

_BATCH_POSTS = 512


class Place(NamedTuple):
    store: Any
    name: str  # the same on all ranks, and different for hooks that run side by side
    rank: int
    world_size: int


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

    def put(self, record: Record) -> bool:
        assert isinstance(record, Share)
        record.before = Reach(*self._at)
        if not (taken := super().put(record)):
            self._lose(record)
        return taken

    def move_to(self, step: int, *, stepping: bool) -> None:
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
        if waiting > _BATCH_POSTS or self._awaits_device:
            return posts, None
        closing = any(ticket.goal is Goal.CLOSED for ticket in self._tickets)
        return posts, Progress(*at, closing, self._lost)

    def _progress_within(self, posts: list[Post], before: Progress) -> Progress:
        """More posts may follow at the last one's step."""
        stepped = max([before.stepped, *(post.step - 1 for post in posts if post.from_on_step)])
        return Progress(posts[-1].horizon if posts else before.position, stepped, False, self._lost)

    def _read(self, it: Record) -> Post:
        assert isinstance(it, Share)
        stepping = it.lane is Lane.STEP
        horizon = it.step if stepping else max(it.step, it.before.position)
        return Post(
            it.step, horizon, it.wall_time, it.reduction.value, stepping, it.weight[0], it.tags, it.values
        )

    def _lose(self, record: Record) -> None:
        assert isinstance(record, Share)
        self._lost = (min([record.step, *self._lost]), max([record.step, *self._lost]))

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
