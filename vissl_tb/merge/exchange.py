"""A rank's end of the merge. The training thread puts values here, and a thread sends them to rank 0."""

import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vissl_tb.common.cache import size_of_tags
from vissl_tb.common.records import CompletionRule, RankProgress, RankScalars, Record, Tags
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel, FlushRequest, Worker
from vissl_tb.merge.channel import GROUP_RANKS, Channel, StoreAddress
from vissl_tb.merge.protocol import (
    CollectorStatus,
    FlushResult,
    Message,
    MetricEntry,
    Packer,
    RankState,
    RankUpdate,
    StepSpan,
)

MESSAGE_BYTES = 1 << 20  # a TCPStore drops the connection at 8 MiB
IDLE_PERIODS = 4  # between a rank's looks at rank 0's status, while it has nothing to send
_TAKEN_AT_ONCE = 64
_MOST_LOST_SPANS = 8
_CUT_OFF_AFTER_SEC = 1.0
_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python
_KEPT_BYTES = 16 << 20
_ROUNDS_UNTIL_LOST = 3


class Exchange(Worker):
    """The thread that packs a rank's values into messages. It is a `Sender`, or on rank 0 the `Collector`.

    The training thread writes `_reach`, `_last_state` and `is_retired`, and the health monitor appends to
    `reports`. Both the training thread and this one may add to `_lost`. All else is this thread's.
    """

    def __init__(self, address: StoreAddress, reporter: WarningReporter) -> None:
        # The period grows with the job, so that the store sees about 4,000 requests a second at most.
        super().__init__("exchange", max(0.05, address.world_size / 2000), reporter)
        self._hurried_period = self._period / 10
        self.rank, self.world_size = address.rank, address.world_size
        self.is_retired = False  # a later hook of this process has replaced it
        self.model_of_rank_0 = ""  # a hash, by which a rank learns that its model is a replica
        self.question = (0, "")  # the number and kind of rank 0's latest health query
        self.on_question: Callable[[], None] = lambda: None
        self.reports: deque[dict[str, Any]] = deque(maxlen=32)  # they overtake values that wait for a GPU
        self._channel = Channel(address)
        self._reach = RankProgress()
        self._lost: tuple[StepSpan, ...] = ()
        self._offered_at_last_loss = -1
        self._last_state = RankState.CLOSED
        self._unsent: deque[RankScalars] = deque()
        self._asked: set[FlushRequest] = set()  # the requests that a message has carried already
        self._told = RankUpdate(state=RankState.UNHEARD)  # what the last message said
        self._failing_since: float | None = None

    @property
    def is_open(self) -> bool:
        return not self._closing

    def put(self, record: Record) -> bool:
        assert isinstance(record, RankScalars)
        record.before = self._reach
        if Worker.put(self, record):
            return True
        self._lose(record)
        return False

    def stepped(self, step: int, probed: int) -> None:
        """Note that `on_step` has put all its values.

        `probed` is the last step that the probes are done with.
        """
        self._reach = _new_tuple(RankProgress, (step, step, probed))

    def probed(self, step: int) -> None:
        """Note that no probe will add to this step or an earlier one."""
        self._reach = self._reach._replace(probed=step)

    def logged(self, step: int) -> None:
        """Note that `log` has put its values for this step."""
        position, stepped, probed = self._reach
        if step > position:
            self._reach = _new_tuple(RankProgress, (step, stepped, probed))

    def flush(self, timeout: float) -> None:
        """Wait until rank 0 has synced all that was put here, and warn if it has not."""
        self._await(FlushLevel.SYNCED, timeout)

    def close(self, timeout: float, *, failed: bool) -> None:
        """Send the last values, and wait for rank 0's answer. `failed` says that an error ended this rank."""
        self._last_state = RankState.FAILED if failed else RankState.CLOSED
        self._await(FlushLevel.CLOSED, timeout)
        if not self.forked:
            self._thread.join(1)  # torch aborts if Python exits under a thread that is inside the store

    def _await(self, level: FlushLevel, timeout: float) -> None:
        if not self.request_flush(level, timeout).wait() or self.has_died:
            message = f"rank {self.rank} had no confirmation from rank 0 within {timeout:.3g} s"
            self._reporter.warn(
                ("unconfirmed", level), f"{message}, so its latest metrics may not be on disk"
            )

    def _next_message(self) -> tuple[Message, list[FlushRequest]] | None:
        """Pack as many values as fit into a message, and return it with the flush requests that it carries.

        Return None if there is nothing new to say.
        """
        message, size, spelt = Message(self._told), 0, set[Tags]()
        while size < MESSAGE_BYTES and (self._unsent or self._refill()):
            record = self._unsent.popleft()
            horizon = (
                max(record.step, record.before.position) if record.rule is CompletionRule.LOG else record.step
            )
            width = 2 + len(record.values)
            message.entries.append(
                MetricEntry(
                    record.step, horizon, record.rule, record.reduction, record.tags, width, record.clock
                )
            )
            message.numbers.extend((record.wall_time, record.weight[0], *record.values))
            size += 60 + 8 * width + (0 if record.tags in spelt else size_of_tags(record.tags))
            spelt.add(record.tags)
        reach = self._reach  # read before the inbox, which may get more
        for waiting in (self._inbox, self._unsent):
            if waiting and isinstance(first := waiting[0], RankScalars):
                reach = first.before
        requests = [] if self._unsent else [it for it in self._due_requests() if it not in self._asked]
        self._asked = {*requests, *(request for request in self._flush_requests if request in self._asked)}
        is_last = any(request.level is FlushLevel.CLOSED for request in self._asked)
        is_resting = bool(requests) or (
            self._told.is_resting and not message.entries and reach == self._told.reach
        )
        message.progress = RankUpdate(
            reach, self._last_state if is_last else RankState.OPEN, self._lost, is_resting
        )
        if requests:  # rounded, so that ranks which flush together send the same
            seconds = min(request.seconds_left for request in requests)
            message.flush_sec = float(f"{seconds:.2g}")
        message.reports = [self.reports.popleft() for _ in range(len(self.reports))]
        has_news = message.entries or message.reports or requests or message.progress != self._told
        self._told = message.progress
        return (message, requests) if has_news else None

    def _refill(self) -> bool:
        """Move some records from the inbox to `_unsent`, and return whether there are any."""
        for record in self._take(min(len(self._inbox), _TAKEN_AT_ONCE)):
            assert isinstance(record, RankScalars)
            self._unsent.extend(self._in_parts(record))
        return bool(self._unsent)

    def _in_parts(self, record: RankScalars) -> Iterator[RankScalars]:
        """Split a record until each part fits into a message."""
        count = len(record.tags)
        if 8 * len(record.values) + size_of_tags(record.tags) < MESSAGE_BYTES // (4 if count > 1 else 1):
            yield record
        elif count > 1:
            tags, values = count // 2, count // 2 * (len(record.values) // count)
            yield from self._in_parts(replace(record, tags=record.tags[:tags], values=record.values[:values]))
            yield from self._in_parts(replace(record, tags=record.tags[tags:], values=record.values[values:]))
        else:
            self._reporter.warn("long tag", f"the tag {record.tags[0][:40]!r}... is too long to be merged")

    def _lose(self, record: Record) -> None:
        """Note a dropped record's step, so that rank 0 does not merge that step without this rank."""
        assert isinstance(record, RankScalars)
        spans = [*self._lost, (record.step, record.step)]
        if self._offered == self._offered_at_last_loss:  # nothing has got through since, so it is one outage
            spans[-2:] = [_joined(*spans[-2:])]
        elif len(spans) > _MOST_LOST_SPANS:
            spans[:2] = [_joined(*spans[:2])]
        self._lost, self._offered_at_last_loss = tuple(spans), self._offered

    def _warn_of(self, awaited: FlushResult) -> None:
        """Warn if a flush was answered without covering everything."""
        if awaited.ranks:
            what = f"{awaited.tag!r} at the latest step" if awaited.tag else "the latest step"
            self._reporter.warn(
                "waiting",
                f"a flush does not cover {what}, which still waits for {awaited.ranks}; a kill now "
                "would lose it. If only some ranks have a tag, log it on the others with weight=0, or on "
                "rank 0 with reduce=None.",
            )
        elif not awaited.is_synced:
            self._reporter.warn("unsynced", "rank 0 could not get the latest metrics onto its disk")

    @property
    def _is_cut_off(self) -> bool:
        return self._failing_since is not None and time.monotonic() - self._failing_since > _CUT_OFF_AFTER_SEC

    def _fail(self, error: Exception) -> None:
        """Warn only if the store stays unreachable. One failed call costs nothing, as the next reconnects."""
        self._failing_since = self._failing_since or time.monotonic()
        if self._is_cut_off:
            reason = str(error).partition("\n")[0]
            self._reporter.warn("store", f"rank {self.rank} can no longer reach the other ranks: {reason}")

    def _overflow(self) -> None:
        self._reporter.warn(
            "exchange full", f"rank {self.rank} is dropping metrics that rank 0 does not take"
        )

    def _release(self) -> None:
        self._channel.close()


def _joined(first: StepSpan, second: StepSpan) -> StepSpan:
    return min(first[0], second[0]), max(first[1], second[1])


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
