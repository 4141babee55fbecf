"""Rank 0's end of the merge, which feeds all ranks' messages to the merger. Also gives each hook its end."""

import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from vissl_tb.cluster.ranks import Ranks, group_store, process_group
from vissl_tb.common.records import Sink
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import name_ranks, short_hash
from vissl_tb.common.worker import FlushLevel, FlushRequest
from vissl_tb.config.options import Options
from vissl_tb.merge.channel import GROUP_RANKS, StoreAddress
from vissl_tb.merge.exchange import IDLE_PERIODS, Exchange, Sender
from vissl_tb.merge.merger import Merger
from vissl_tb.merge.protocol import (
    ACK,
    CollectorStatus,
    FlushResult,
    MessageBatch,
    RankState,
    RankUpdate,
    Unpacker,
)
from vissl_tb.merge.reductions import RankValues

_FRACTION_FOR_WAITING = 0.8  # of a flush's time; the rest is for the disk and the reply
_PATIENCE_SEC = 1.0  # for ranks that are unlikely to add anything
_ROUNDS_AFTER_NEWS = 4  # enough for a rank to see that its packet was lost
_IMPORTED_AT = time.time()  # a restarted container may have the same host name and process id
_OWN_RANK = np.zeros(1, np.intp)
_latest: WeakValueDictionary[str, Exchange] = WeakValueDictionary()


class Log(Sink, Protocol):
    """What the collector needs of the event log."""

    def flush(self, level: FlushLevel, timeout: float) -> bool: ...


@dataclass(eq=False)
class _Request:
    """A flush or a close that waits for its answer.

    Rank 0's own has `own_requests` to complete. Other ranks' are known by the `serials` of their messages.
    """

    ranks: NDArray[np.intp]
    at: RankUpdate
    seconds: float
    serials: NDArray[Any]
    own_requests: list[FlushRequest] = field(default_factory=list)
    since: float = field(default_factory=time.monotonic)
    age: float = 0.0  # set once a cycle, so that none is answered as overdue before it was merged as such

    @property
    def overdue(self) -> bool:
        return self.age > _FRACTION_FOR_WAITING * self.seconds


class Collector(Exchange):
    """Receives, merges, answers flushes and publishes its status, once in each cycle of its thread.

    That thread writes all of its state, but for `question`, which the health monitor sets. The monitor also
    reads `hosts` and `ranks_in`.
    """

    def __init__(
        self,
        address: StoreAddress,
        log: Log,
        start_step: int | None,
        timeout: float,
        reporter: WarningReporter,
    ) -> None:
        super().__init__(address, reporter)
        self._merger = Merger(address.world_size, log, reporter)
        self.hosts: dict[int, str] = {}
        self._on_report: Callable[[int, dict[str, Any]], None] = lambda rank, report: None
        self.answer_sec = 0.6 + (IDLE_PERIODS + 5) * self._period  # how long a live rank may take to answer
        self._log = log
        self._timeout = timeout
        self._unpacker = Unpacker()
        self._status = CollectorStatus(0, start_step, f"{socket.gethostname()} {os.getpid()} {_IMPORTED_AT}")
        self._acks = np.zeros(address.world_size, ACK)
        self._flush_results: dict[int, FlushResult] = {}
        self._rounds_to_publish = 0  # for how many more cycles to publish the status
        self._requests: list[_Request] = []
        self._resting = np.zeros(address.world_size, bool)  # by rank: it has flushed, and been idle since
        self._gone = np.zeros(address.world_size, bool)  # by rank: it has read the answer to its close
        self._answered_at = -math.inf
        self._first_pending: float | None = None
        self._slowest, self._slowest_since = -math.inf, 0.0

    def ranks_in(self, state: RankState) -> list[int]:
        return list((self._merger.states == state).nonzero()[0].tolist())

    def listen(
        self, on_report: Callable[[int, dict[str, Any]], None], on_section: Callable[[RankValues], None]
    ) -> None:
        """Pass on the ranks' health reports and section times. Call this before `start`."""
        self._on_report, self._merger.on_section = on_report, on_section

    def _cycle(self) -> None:
        self._receive_own()
        try:
            self._receive_others()
        except (OSError, RuntimeError) as error:
            self._fail(error)
        self._merge()
        self._answer_requests()
        self._publish_status()

    def _receive_own(self) -> None:
        while not self._must_wait(_OWN_RANK) and (composed := self._next_message()) is not None:
            message, own_requests = composed
            self._accept(MessageBatch(_OWN_RANK, message, np.frombuffer(message.numbers)[None]))
            if message.flush_sec is not None:
                seconds = min(own_request.seconds_left for own_request in own_requests)
                self._requests.append(_Request(_OWN_RANK, message.progress, seconds, _OWN_RANK, own_requests))
            if not self._unsent:
                break

    def _receive_others(self) -> None:
        if self.is_retired:
            return
        if not self._status.attempt:
            self._status.attempt, self._rounds_to_publish = self._channel.draw_attempt_id(), 1
        inboxes = self._channel.collect(self._status.attempt)
        self._failing_since = None
        self.is_retired |= inboxes is None
        if inboxes:
            self._rounds_to_publish = _ROUNDS_AFTER_NEWS
        for headers, batch in self._unpacker.unpack(inboxes or ()):
            rows = self._next_in_line(headers, batch)
            if not len(rows):
                continue
            ranks, serials, message = batch.ranks[rows], headers["serial"][rows], batch.message
            self._acks["answered"][ranks[serials == 1]] = 0
            self._acks["sender"][ranks], self._acks["taken"][ranks] = headers["sender"][rows], serials
            self._gone[ranks] = message.is_goodbye
            if not message.is_goodbye:
                self._accept(MessageBatch(ranks, message, batch.numbers[rows]))
            if message.flush_sec is not None:
                self._requests.append(_Request(ranks, message.progress, message.flush_sec, serials))

    def _next_in_line(self, headers: NDArray[Any], batch: MessageBatch) -> NDArray[np.intp]:
        """Return the rows of the packets to accept, leaving out repeats and strays from other attempts."""
        rows = ((headers["attempt"] == self._status.attempt) & (batch.ranks < self.world_size)).nonzero()[0]
        ranks, headers = batch.ranks[rows], headers[rows]
        acks = self._acks[ranks]
        is_free = (acks["sender"] == 0) | ((self._merger.states[ranks] == RankState.LEFT) & self.is_open)
        is_known_sender = acks["sender"] == headers["sender"]
        due = np.where(
            is_known_sender, headers["serial"] == acks["taken"] + 1, is_free & (headers["serial"] == 1)
        )
        rows = rows[due & ~self._must_wait(ranks)] if batch.message.entries else rows[due]
        first: NDArray[np.intp] = rows[np.unique(batch.ranks[rows], return_index=True)[1]]
        return first

    def _must_wait(self, ranks: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Return which ranks' messages to refuse for now: while the merger is full, those that are ahead."""
        merger = self._merger
        return (merger.reach[0, ranks] > merger.slowest) if merger.is_full else np.zeros(len(ranks), bool)

    def _accept(self, batch: MessageBatch) -> None:
        if batch.message.host:
            self.hosts.update(dict.fromkeys(batch.ranks.tolist(), batch.message.host))
        self._merger.receive(batch)
        for report in batch.message.reports:
            for rank in batch.ranks.tolist():
                self._on_report(rank, report)
        self._resting[batch.ranks] = batch.message.progress.is_resting

    def _merge(self) -> None:
        """Write what is complete.

        After the timeout, stop waiting for ranks that have no hook or are stuck.
        """
        merger, now = self._merger, time.monotonic()
        for request in self._requests:
            request.age = now - request.since
        if merger.has_pending:
            self._first_pending = self._first_pending or now
        # The clock runs from the first value, as ranks may take very different times to get started.
        waited = self._first_pending is not None and now - self._first_pending > self._timeout
        is_heard = self._failing_since is None and not self.is_retired
        if is_heard and (waited or any(request.overdue for request in self._requests)):
            merger.leave_out_unheard()
        merger.write_complete()
        if merger.slowest != self._slowest or not merger.is_full:
            self._slowest, self._slowest_since = merger.slowest, now
        elif now - self._slowest_since > self._timeout / 2:
            merger.shed()
            self._slowest_since = -math.inf

    def _answer_requests(self) -> None:
        answers = {it: awaited for it in self._requests if (awaited := self._outcome(it)) is not None}
        self._requests = [request for request in self._requests if request not in answers]
        if remote := [request for request in answers if not request.own_requests]:
            is_synced = self._log.flush(
                FlushLevel.SYNCED, max(0.01, min(it.seconds - it.age for it in remote))
            )
            self._rounds_to_publish, self._answered_at = max(self._rounds_to_publish, 1), time.monotonic()
            for request in remote:
                self._acks["answered"][request.ranks] = np.maximum(
                    self._acks["answered"][request.ranks], request.serials
                )
                awaited = answers.pop(request)._replace(is_synced=is_synced)
                for rank in request.ranks.tolist():
                    self._flush_results.pop(rank, None)
                    if awaited != FlushResult():
                        self._flush_results[rank] = awaited
        for request, awaited in answers.items():
            self._warn_of(awaited)
            if request.at.state is not RankState.OPEN:
                self._end()
            for own_request in request.own_requests:
                own_request.complete()

    def _outcome(self, request: _Request) -> FlushResult | None:
        """Return the answer to a request, or None if it should wait longer."""
        merger, is_alone = self._merger, self._is_cut_off or self.is_retired
        if request.at.state is not RankState.OPEN:
            stays = request.own_requests and not is_alone and not request.overdue and self._is_needed()
            return None if stays else FlushResult()
        ranks, tags = merger.flush_blockers(request.ranks, request.at.reach)
        if not ranks.any():
            return FlushResult()
        # A flush does not end the step, so a tag that some ranks never log would cost a timeout each time.
        is_unlikely = self._resting[ranks].all() or (tags and tags <= merger.uneven_tags)
        is_hopeless = is_alone or (merger.states[ranks] == RankState.FAILED).all()
        if is_hopeless or request.overdue or (is_unlikely and request.age > _PATIENCE_SEC):
            return FlushResult(name_ranks(ranks.nonzero()[0]), min(tags, default=""))
        return None

    def _is_needed(self) -> bool:
        """Return whether rank 0 must stay: for the others' last values, or since it may host the store."""
        states = self._merger.states[1:]
        if (states <= RankState.OPEN).any() or any(not it.own_requests for it in self._requests):
            return True
        all_gone = (self._gone[1:] | (states == RankState.ABSENT)).all()
        return not all_gone and time.monotonic() - self._answered_at < _PATIENCE_SEC + 2 * self._period

    def _end(self) -> None:
        self._merger.drop_until(math.inf, "rank 0 is closing")
        self._status.is_closed, self._rounds_to_publish = True, 1
        with suppress(OSError, RuntimeError):
            self._publish_status()

    def _publish_status(self) -> None:
        status = self._status
        if status.question != self.question:
            status.question, self._rounds_to_publish = self.question, max(self._rounds_to_publish, 1)
        if not self._rounds_to_publish or not status.attempt or self.is_retired or self._failing_since:
            return
        status.round, status.position = status.round + 1, int(self._merger.reach[0, 0])
        status.model, statuses = self.model_of_rank_0, []
        for first in range(0, self.world_size, GROUP_RANKS):
            group = range(first, first + GROUP_RANKS) if self._flush_results else ()
            status.flush_results = {
                str(rank): self._flush_results[rank] for rank in group if rank in self._flush_results
            }
            statuses.append(status.encode(self._acks[first : first + GROUP_RANKS]))
        self._channel.publish_status(statuses)
        self._rounds_to_publish -= 1

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        self._rounds_to_publish = _ROUNDS_AFTER_NEWS  # packets may have been lost


def open_exchange(
    options: Options, ranks: Ranks, start_step: int | None, log: Log | None, reporter: WarningReporter
) -> Exchange | None:
    """Make this rank's exchange, without starting it. Return None if there is nobody to merge with."""
    if ranks.world_size == 1 or process_group() is None:
        return None
    # The options, not the job id that they lead to: some launchers give a scheduler's variables to one rank.
    name = short_hash(repr(options.identity))
    while (earlier := _latest.get(name)) is not None and earlier.is_open and not earlier.is_retired:
        if start_step is None:  # as in the log, only a hook that rewinds replaces an open one
            name += "+"
        else:
            earlier.is_retired = True
    address = StoreAddress(group_store(), name, ranks.rank, ranks.world_size)
    if log is None:
        exchange: Exchange = Sender(address, reporter)
    else:
        exchange = Collector(address, log, start_step, options.timeout_sec, reporter)
    _latest[name] = exchange
    return exchange
