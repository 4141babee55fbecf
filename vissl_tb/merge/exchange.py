"""The base of each rank's end of the merge. The training thread puts its values here, and never waits."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vissl_tb.common.cache import size_of_tags
from vissl_tb.common.records import CompletionRule, RankProgress, RankScalars, Record, Tags
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel, FlushRequest, Worker
from vissl_tb.merge.channel import Channel, StoreAddress
from vissl_tb.merge.protocol import FlushResult, Message, MetricEntry, RankState, RankUpdate, StepSpan

MESSAGE_BYTES = 1 << 20  # a TCPStore drops the connection at 8 MiB
IDLE_PERIODS = 4  # between a rank's looks at rank 0's status, while it has nothing to send
_TAKEN_AT_ONCE = 64
_MOST_LOST_SPANS = 8
_CUT_OFF_AFTER_SEC = 1.0
_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python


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
