"""The end of the merge on ranks other than 0. It sends this rank's messages until rank 0 has taken them."""

import secrets
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vissl_tb.common.records import RankProgress
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel, FlushRequest
from vissl_tb.merge.channel import GROUP_RANKS, StoreAddress
from vissl_tb.merge.exchange import IDLE_PERIODS, Exchange
from vissl_tb.merge.protocol import CollectorStatus, FlushResult, Message, Packer, RankState, RankUpdate

_KEPT_BYTES = 16 << 20
_ROUNDS_UNTIL_LOST = 3


@dataclass
class _Joined:
    """This rank's state in one of rank 0's attempts."""

    attempt: int
    process: str
    packer: Packer = field(default_factory=Packer)
    taken: int = 0  # the serial number of the last message that rank 0 took
    sent_in_round: int | None = None  # rank 0's round when the next message was last sent
    was_sent: bool = False
    position: int = -1  # how far rank 0 itself has come
    is_second: bool = False  # an earlier attempt had taken messages


class Sender(Exchange):
    """Sends one message at a time, again and again until rank 0's status says that it was taken.

    A message that was taken is kept until rank 0 has itself passed its steps. If rank 0 begins another
    attempt before that, as when it had started and closed a hook by itself, that attempt gets it too.
    """

    def __init__(self, address: StoreAddress, reporter: WarningReporter) -> None:
        super().__init__(address, reporter)
        self._sender_id = 1 + secrets.randbelow((1 << 32) - 1)  # not `random`, which the program has seeded
        self._joined: _Joined | None = None
        self._outbox: deque[Message] = deque()
        self._kept: deque[Message] = deque()
        self._kept_bytes = 0
        self._forgotten_until = -1
        self._serials: dict[FlushRequest, int] = {}
        self._has_waited_in_vain = False
        self._look_at = 0.0

    def _cycle(self) -> None:
        if self.is_retired:
            self._give_up()
            return
        self._compose()
        if self._outbox or self._serials or time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + IDLE_PERIODS * self._period
            found = self._channel.read_status()
            self._failing_since = None
            if found is not None:
                self._follow(*CollectorStatus.decode(found))

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        if self._joined is not None:
            self._joined.sent_in_round = None
        if self._is_cut_off:
            self._complete_all()

    def _compose(self) -> None:
        if not self._outbox and (composed := self._next_message()) is not None:
            message, requests = composed
            self._outbox.append(message)
            self._serials.update(dict.fromkeys(requests, 1 + (self._joined.taken if self._joined else 0)))

    def _follow(self, status: CollectorStatus, acks: Any) -> None:
        """Act on rank 0's status: join its attempt, note what it has taken, and send what is next."""
        if self.rank % GROUP_RANKS >= len(acks):  # a dead attempt's, which had fewer ranks
            return
        if (self._joined is None or status.attempt != self._joined.attempt) and not self._join(status):
            self.is_retired = True
            self._give_up()
            return
        joined = self._joined
        assert joined is not None
        holder, taken, answered = acks[self.rank % GROUP_RANKS].tolist()
        joined.position = status.position
        if not status.is_closed:
            self.model_of_rank_0 = status.model
            if status.question[0] != self.question[0]:
                self.question = status.question
                self.on_question()
        if holder == self._sender_id:
            if taken > joined.taken:
                joined.taken, joined.sent_in_round, joined.was_sent = taken, None, False
                self._keep(self._outbox.popleft(), status.position)
            self._complete_answered(answered, status, joined)
        if status.is_closed:
            self._wait_for_next_attempt(joined)
        elif self._thread_goes_on():
            self._compose()
            sent_in = joined.sent_in_round
            if self._outbox and (sent_in is None or status.round >= sent_in + _ROUNDS_UNTIL_LOST):
                self._send(self._outbox[0], joined)
                joined.sent_in_round = status.round

    def _thread_goes_on(self) -> bool:
        return not any(
            request.level is FlushLevel.CLOSED and request.is_done for request in self._flush_requests
        )

    def _send(self, message: Message, joined: _Joined) -> None:
        progress = message.progress
        if progress.state is RankState.CLOSED and (joined.is_second or progress.reach == RankProgress()):
            message = replace(message, progress=progress._replace(state=RankState.LEFT))
        if not joined.taken:
            message = replace(message, host=socket.gethostname())
        again, joined.was_sent = joined.was_sent, True
        address = {
            "attempt": joined.attempt,
            "rank": self.rank,
            "sender": self._sender_id,
            "serial": joined.taken + 1,
        }
        self._channel.send(joined.packer.pack(message, **address, again=again))

    def _join(self, status: CollectorStatus) -> bool:
        """Join rank 0's current attempt. Return False if this hook belongs to one that has ended."""
        earlier, self._joined = self._joined, _Joined(status.attempt, status.process)
        self._has_waited_in_vain = False
        if earlier is None or not (earlier.taken or earlier.is_second):
            return True
        if earlier.process != status.process:  # the job has restarted, and this rank has a successor
            return False
        first_step = earlier.position + 1 if status.start_step is None else status.start_step
        is_over = self._closing and self._reach.position <= earlier.position
        if is_over or self._forgotten_until >= first_step:
            return False
        self._joined.is_second = True
        self._outbox = deque(_from_step(message, first_step) for message in (*self._kept, *self._outbox))
        self._kept, self._kept_bytes, self._serials = deque(), 0, {}
        self._asked, self._told = set(), RankUpdate(state=RankState.UNHEARD)
        return True

    def _keep(self, message: Message, position: int) -> None:
        """Keep a message that was taken, and forget those whose steps rank 0 has passed."""
        if message.entries:
            self._kept.append(message)
            self._kept_bytes += _size_of(message)
        while self._kept:
            last_step = max(entry.step for entry in self._kept[0].entries)
            if last_step >= position and self._kept_bytes <= _KEPT_BYTES:
                break
            self._kept_bytes -= _size_of(self._kept.popleft())
            self._forgotten_until = max(self._forgotten_until, last_step)

    def _complete_answered(self, answered: int, status: CollectorStatus, joined: _Joined) -> None:
        for request, serial in list(self._serials.items()):
            if serial <= answered:
                self._warn_of(FlushResult(*status.flush_results.get(str(self.rank), ())))
                if request.level is FlushLevel.CLOSED and not status.is_closed:
                    with suppress(OSError, RuntimeError):  # it only spares rank 0 a short wait
                        self._send(Message(self._told, is_goodbye=True), joined)
                request.complete()
            if request.is_done or not request.seconds_left:
                del self._serials[request]

    def _wait_for_next_attempt(self, joined: _Joined) -> None:
        """Handle a status that says closed. It may be an old one, so wait one timeout for a new attempt."""
        self._has_waited_in_vain |= any(not request.seconds_left for request in self._flush_requests)
        if (joined.taken or self._has_waited_in_vain) and self._flush_requests:
            if self._inbox or any(message.entries for message in self._outbox):
                self._warn_of_dropping()
            self._complete_all()

    def _give_up(self) -> None:
        if self._take(len(self._inbox)) or any(message.entries for message in self._outbox):
            self._warn_of_dropping()
        self._outbox.clear()
        self._complete_all()

    def _warn_of_dropping(self) -> None:
        self._reporter.warn("rank 0 closed", f"rank 0 has closed, so rank {self.rank}'s metrics are dropped")

    def _complete_all(self) -> None:
        self._serials.clear()
        for request in self._flush_requests:
            request.complete()


def _size_of(message: Message) -> int:
    return 500 + 150 * len(message.entries) + 8 * len(message.numbers)


def _from_step(message: Message, first_step: int) -> Message:
    """Return a copy of `message` to send again after rank 0 has restarted.

    It leaves out the flush request, the health reports and all metrics before `first_step`.
    """
    kept, start = Message(message.progress), 0
    for entry in message.entries:
        if entry.step >= first_step:
            kept.entries.append(entry)
            kept.numbers.extend(message.numbers[start : start + entry.width])
        start += entry.width
    return kept
