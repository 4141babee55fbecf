"""A rank's end of the merge: its training thread puts shares here, and never waits."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vissl_tb.common.cache import size_of_tags
from vissl_tb.common.problems import Problems
from vissl_tb.common.records import Lane, Reach, Record, Share, Tags
from vissl_tb.common.worker import Goal, Ticket, Worker
from vissl_tb.merge.channel import Channel, Place
from vissl_tb.merge.protocol import Awaited, Message, Post, Progress, State

MESSAGE_BYTES = 1 << 20  # a TCPStore drops the connection at 8 MiB
IDLE_PERIODS = 4  # between a rank's looks at the board, while it has nothing to send
_TAKEN_AT_ONCE = 64
_CUT_OFF_AFTER_SEC = 1.0
_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python


class Exchange(Worker):
    """The thread that takes a rank's shares: a `Sender`, or on rank 0 the `Collector`."""

    def __init__(self, place: Place, problems: Problems) -> None:
        # The period grows with the job, so that the store sees about 4,000 requests a second at most.
        super().__init__("exchange", max(0.05, place.world_size / 2000), problems)
        self._hurried_period = self._period / 10
        self.rank, self.world_size = place.rank, place.world_size
        self.is_retired = False  # a later hook of this process has its place
        self.model_of_rank_0 = ""  # a hash, by which a rank learns that its model is a replica
        self.question = (0, "")  # rank 0's latest
        self.on_question: Callable[[], None] = lambda: None
        self.reports: deque[dict[str, Any]] = deque(maxlen=32)  # they pass shares that wait for a device
        self._channel = Channel(place)
        self._reach = Reach()
        self._lost: tuple[int, ...] = ()
        self._last_state = State.CLOSED
        self._unsent: deque[Share] = deque()
        self._asked: set[Ticket] = set()
        self._told = Progress(state=State.UNHEARD)
        self._failing_since: float | None = None

    @property
    def is_open(self) -> bool:
        return not self._closing

    def put(self, record: Record) -> bool:
        assert isinstance(record, Share)
        record.before = self._reach
        if Worker.put(self, record):
            return True
        self._lose(record)
        return False

    def stepped(self, step: int, probed: int) -> None:
        """Call this or `logged` after putting."""
        self._reach = _new_tuple(Reach, (step, step, probed))

    def probed(self, step: int) -> None:
        self._reach = self._reach._replace(probed=step)

    def logged(self, step: int) -> None:
        position, stepped, probed = self._reach
        if step > position:
            self._reach = _new_tuple(Reach, (step, stepped, probed))

    def flush(self, timeout: float) -> None:
        """Wait until rank 0 has synced all that was put here, and warn if it has not."""
        self._await(Goal.SYNCED, timeout)

    def close(self, timeout: float, *, failed: bool) -> None:
        self._last_state = State.FAILED if failed else State.CLOSED
        self._await(Goal.CLOSED, timeout)
        if not self.forked:
            self._thread.join(1)  # torch aborts if Python exits under a thread that is inside the store

    def _await(self, goal: Goal, timeout: float) -> None:
        if not self.ask(goal, timeout).wait():
            message = f"rank {self.rank} had no confirmation from rank 0 within {timeout:.3g} s"
            self._problems.warn(("unconfirmed", goal), f"{message}, so its latest metrics may not be on disk")

    def _next_message(self) -> tuple[Message, list[Ticket]] | None:
        """As many shares as fit, and the tickets that it asks for. None if there is no news."""
        message, size, spelt = Message(self._told), 0, set[Tags]()
        while size < MESSAGE_BYTES and (self._unsent or self._refill()):
            share = self._unsent.popleft()
            horizon = max(share.step, share.before.position) if share.lane is Lane.LOG else share.step
            width = 2 + len(share.values)
            message.posts.append(Post(share.step, horizon, share.lane, share.reduction, share.tags, width))
            message.numbers.extend((share.wall_time, share.weight[0], *share.values))
            size += 60 + 8 * width + (0 if share.tags in spelt else size_of_tags(share.tags))
            spelt.add(share.tags)
        reach = self._reach  # read before the inbox, which may get more
        for waiting in (self._inbox, self._unsent):
            if waiting and isinstance(first := waiting[0], Share):
                reach = first.before
        tickets = [] if self._unsent else [it for it in self._due_tickets() if it not in self._asked]
        self._asked = {*tickets, *(ticket for ticket in self._tickets if ticket in self._asked)}
        is_last = any(ticket.goal is Goal.CLOSED for ticket in self._asked)
        is_resting = bool(tickets) or (
            self._told.is_resting and not message.posts and reach == self._told.reach
        )
        message.progress = Progress(
            reach, self._last_state if is_last else State.OPEN, self._lost, is_resting
        )
        if tickets:  # rounded, so that ranks which flush together send the same
            seconds = min(ticket.seconds_left for ticket in tickets)
            message.flush_sec = float(f"{seconds:.2g}")
        message.reports = [self.reports.popleft() for _ in range(len(self.reports))]
        has_news = message.posts or message.reports or tickets or message.progress != self._told
        self._told = message.progress
        return (message, tickets) if has_news else None

    def _refill(self) -> bool:
        for record in self._take(min(len(self._inbox), _TAKEN_AT_ONCE)):
            assert isinstance(record, Share)
            self._unsent.extend(self._in_parts(record))
        return bool(self._unsent)

    def _in_parts(self, share: Share) -> Iterator[Share]:
        count = len(share.tags)
        if 8 * len(share.values) + size_of_tags(share.tags) < MESSAGE_BYTES // (4 if count > 1 else 1):
            yield share
        elif count > 1:
            tags, values = count // 2, count // 2 * (len(share.values) // count)
            yield from self._in_parts(replace(share, tags=share.tags[:tags], values=share.values[:values]))
            yield from self._in_parts(replace(share, tags=share.tags[tags:], values=share.values[values:]))
        else:
            self._problems.warn("long tag", f"the tag {share.tags[0][:40]!r}... is too long to be merged")

    def _lose(self, record: Record) -> None:
        assert isinstance(record, Share)
        self._lost = (min([record.step, *self._lost]), max([record.step, *self._lost]))

    def _warn_of(self, awaited: Awaited) -> None:
        if awaited.ranks:
            what = f"{awaited.tag!r} at the latest step" if awaited.tag else "the latest step"
            self._problems.warn(
                "waiting",
                f"a flush does not cover {what}, which still waits for {awaited.ranks}; a kill now "
                "would lose it. If only some ranks have a tag, log it on the others with weight=0, or on "
                "rank 0 with reduce=None.",
            )
        elif not awaited.is_synced:
            self._problems.warn("unsynced", "rank 0 could not get the latest metrics onto its disk")

    @property
    def _is_cut_off(self) -> bool:
        return self._failing_since is not None and time.monotonic() - self._failing_since > _CUT_OFF_AFTER_SEC

    def _fail(self, error: Exception) -> None:
        """One failed call costs nothing: the next cycle reconnects."""
        self._failing_since = self._failing_since or time.monotonic()
        if self._is_cut_off:
            reason = str(error).partition("\n")[0]
            self._problems.warn("store", f"rank {self.rank} can no longer reach the other ranks: {reason}")

    def _overflow(self) -> None:
        self._problems.warn(
            "exchange full", f"rank {self.rank} is dropping metrics that rank 0 does not take"
        )

    def _release(self) -> None:
        self._channel.close()
