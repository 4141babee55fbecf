"""The exchange on rank 0: it feeds all ranks' posts to the merger, and answers their flushes."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from vissl_tb.core.problems import Problems
from vissl_tb.core.worker import Goal, Ticket
from vissl_tb.merge.exchange import Exchange, Place
from vissl_tb.merge.merger import Merger, Progress, Wait, Write
from vissl_tb.merge.sender import GOODBYE

_SHARE_FOR_WAITING = 0.8  # of a flush's time; the rest is for the disk and the reply
_PATIENCE_SEC = 1.0  # for ranks that are unlikely to add anything


@dataclass
class _Request:
    """A flush or a close, of any rank."""

    rank: int
    at: Progress
    seconds: float
    answer_to: int | Ticket  # a sender's request number, or rank 0's own ticket
    since: float = field(default_factory=time.monotonic)

    @property
    def age(self) -> float:
        return time.monotonic() - self.since

    @property
    def overdue(self) -> bool:
        return self.age > _SHARE_FOR_WAITING * self.seconds


class Collector(Exchange):
    def __init__(
        self, place: Place, write: Write, sync: Callable[[float], bool], timeout: float, problems: Problems
    ) -> None:
        super().__init__(place, problems)
        self._merger = Merger(place.world_size, write, problems)
        self._sync = sync
        self._timeout = timeout
        self._requests: list[_Request] = []
        self._flushed_at: dict[int, Progress] = {}  # of ranks that have posted nothing since
        self._gone = {0}
        self._first_pending: float | None = None

    def _cycle(self) -> None:
        self._receive_own()
        if not self._cut_off:
            try:
                self._receive_others()
            except RuntimeError as error:
                self._fail(error)
        merger = self._merger
        if merger.has_pending:
            self._first_pending = self._first_pending or time.monotonic()
        # The clock runs from the first value, as ranks may take very different times to get started.
        waited = self._first_pending is not None and time.monotonic() - self._first_pending > self._timeout
        if not self._cut_off and (waited or any(request.overdue for request in self._requests)):
            merger.leave_out_unheard()
        merger.write_complete()
        self._answer_requests()

    def _receive_own(self) -> None:
        progress = None
        while progress is None:
            posts, progress = self._next_batch()
            self._merger.receive(0, posts, progress or self._progress_within(posts, self._merger.progress[0]))
            if posts:
                self._flushed_at.pop(0, None)
        asked = [request.answer_to for request in self._requests]
        for ticket in self._tickets:
            if ticket not in asked:
                self._add_request(_Request(0, progress, ticket.seconds_left, ticket))

    def _receive_others(self) -> None:
        for rank, message in self._connected().collect().items():
            if message == GOODBYE:
                self._gone.add(rank)
                continue
            posts, fields, request = message
            self._merger.receive(rank, posts, Progress(*fields))
            if posts:
                self._flushed_at.pop(rank, None)
            if request is not None:
                self._add_request(_Request(rank, Progress(*fields), request[1], request[0]))

    def _add_request(self, request: _Request) -> None:
        self._requests.append(request)
        self._flushed_at[request.rank] = request.at

    def _answer_requests(self) -> None:
        answers = [
            (request, wait) for request in self._requests if (wait := self._outcome(request)) is not None
        ]
        self._requests = [request for request in self._requests if all(request is not r for r, _ in answers)]
        remote = [(request, wait) for request, wait in answers if request.rank]
        try:
            if remote and not self._cut_off:
                synced = self._sync(max(0.01, min(request.seconds - request.age for request, _ in remote)))
                replies = {r.rank: [r.answer_to, synced, list(w.ranks), list(w.tags)] for r, w in remote}
                self._connected().send_replies(replies)
        finally:
            for request, wait in answers:
                if isinstance(request.answer_to, Ticket):
                    self._answer_own(request.answer_to, wait)

    def _outcome(self, request: _Request) -> Wait | None:
        """What is still awaited when the request should be answered, or None if it should wait on."""
        merger = self._merger
        if request.at.closed:
            # Rank 0 stays for the others' last values, and since it may be the store's host.
            stays = request.rank == 0 and not self._cut_off and not self._gone.issuperset(merger.progress)
            return None if stays and not request.overdue else Wait(set(), set())
        wait = merger.wait_of(request.rank, request.at)
        if not wait.ranks or request.overdue or self._cut_off:
            return wait
        # A flush does not end the step, so a tag that some ranks never log would cost a timeout each time.
        all_flushed = all(self._flushed_at.get(rank) == merger.progress[rank] for rank in wait.ranks)
        known_uneven = wait.tags and wait.tags <= merger.uneven_tags
        return wait if request.age > _PATIENCE_SEC and (all_flushed or known_uneven) else None

    def _answer_own(self, ticket: Ticket, wait: Wait) -> None:
        if wait.ranks:
            self._warn_of_wait(list(wait.ranks), list(wait.tags))
        if ticket.goal is Goal.CLOSED:
            self._merger.drop_until(math.inf, "rank 0 is closing")
        ticket.settle()

    def _release(self) -> None:
        if self._mailboxes is not None and not self._cut_off:
            with suppress(RuntimeError):
                self._mailboxes.close()
        super()._release()
