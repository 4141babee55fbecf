"""A hook's attempt: which steps it writes, its probes, the merge across ranks and the health monitor."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from vissl_tb.api.attempt import Attempt, Ending, LogTarget
from vissl_tb.api.hook_state import HookState
from vissl_tb.cluster.guard import watch_training
from vissl_tb.cluster.log_paths import parent_of_branch
from vissl_tb.cluster.ranks import process_group
from vissl_tb.common.records import (
    AMOUNT_TAGS,
    CompletionRule,
    MappedValues,
    RankScalars,
    Reduction,
    Sink,
    StepValues,
    Tags,
)
from vissl_tb.common.secrets import masked
from vissl_tb.common.worker import FlushLevel
from vissl_tb.config.options import Options
from vissl_tb.device.values import Number, read_values
from vissl_tb.health.context import HealthContext
from vissl_tb.health.job_tags import AlertText, JobTags
from vissl_tb.health.monitor import HealthMonitor
from vissl_tb.health.resume_checks import ResumeMismatchCheck
from vissl_tb.health.slow_ranks import SlowRankCheck
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.notes import ClockNote, SavedNote
from vissl_tb.log.write.ownership import SumSettings
from vissl_tb.log.write.step_reducer import NoteRecord
from vissl_tb.merge.collector import Collector, open_exchange
from vissl_tb.probes.probe import DeviceClock, ProbeContext, TrainingSetup
from vissl_tb.probes.runner import ProbeRunner

_MOST_KEPT_CALLS = 1000  # a step with more is written
_Call = tuple[int, float, Tags, Sequence[float], Sequence[float]]
# Fractions of a timeout. Rank 0 needs some of it for the disk, after the device and the other ranks.
_FRACTION_FOR_DEVICE = 0.4
_FRACTION_FOR_RANKS = 0.9


class WrittenSteps:
    """Runs on the training thread. Call `begin` for each new step, and `put` with each call's metrics."""

    def __init__(
        self,
        frequency: int,
        start_step: int | None,
        max_steps: int | None,
        loaded: HookState,
    ) -> None:
        self.frequency, self.last_step = frequency, -1 if max_steps is None else max_steps - 1
        # Steps may jump, so only the checkpoint can tell which one came before the start.
        is_resumed = loaded.clock is not None and loaded.clock < (start_step or 0)
        self.step = loaded.clock if is_resumed and loaded.clock is not None else (start_step or 0) - 1
        self.is_written = False
        self.written_tags: Tags = tuple(loaded.written_tags) if is_resumed else ()  # at the last written step
        self._has_tags, self.tags_step = False, -1
        self.unwritten: list[_Call] = []

    def connect(self, sink: Sink, status: TrainingStatus) -> None:
        self._sink, self._status = sink, status

    def writes(self, previous: int, step: int) -> bool:
        """Return whether a step is written, given the one before it."""
        if (previous, step) == (-1, 1):  # steps count from 1, which is no jump
            previous = 0
        return step // self.frequency != previous // self.frequency or step == self.last_step

    def begin(self, step: int) -> None:
        self.is_written, self.step = self.writes(self.step, step), step
        self.unwritten.clear()

    def put(
        self, step: int, now: float, tags: Tags, values: Sequence[float], weight: Sequence[float]
    ) -> None:
        if self.is_written:
            is_first_call = self.tags_step != step
            self.written_tags = tags if is_first_call else tuple(dict.fromkeys(self.written_tags + tags))
            self.tags_step, self._has_tags = step, True
            self._status.first_logged = self._status.first_logged or (step, tags)
            self._sink.put(RankScalars(step, now, tags, values, weight))
            return
        call: _Call | None = (step, now, tags, values, weight)
        if tags is not self.written_tags:
            call = self._put_rare_tags(step, now, tags, values, weight)
        if call is not None:
            self.unwritten.append(call)
        if len(self.unwritten) > _MOST_KEPT_CALLS:
            self.put_last_step()

    def put_last_step(self) -> None:
        """Write what the latest step has given, if that is not written yet."""
        calls, self.unwritten, self.is_written = self.unwritten, [], True
        for call in calls:
            self._sink.put(RankScalars(*call))

    def _put_rare_tags(
        self, step: int, now: float, tags: Tags, values: Sequence[float], weight: Sequence[float]
    ) -> _Call | None:
        """Write the tags that the last written step lacked, and return the rest of the call."""
        usual = set(self.written_tags)
        if not self._has_tags and usual.isdisjoint(tags):  # nothing is known of this rank's tags yet
            self.written_tags, usual = tags, set(tags)
        self._has_tags = True
        if usual.issuperset(tags):
            return step, now, tags, values, weight
        rare, rest = (
            [place for place, tag in enumerate(tags) if (tag in usual) is it] for it in (False, True)
        )
        self._sink.put(RankScalars(step, now, *_part(tags, values, rare), weight))
        return (step, now, *_part(tags, values, rest), weight) if rest else None


def _part(tags: Tags, values: Sequence[float], places: list[int]) -> tuple[Tags, Sequence[float]]:
    """Select some tags. Their values may still be on their way from a GPU."""
    chosen = MappedValues(values, lambda arrived: [arrived[place] for place in places], len(places))
    return tuple(tags[place] for place in places), chosen


def sum_settings(
    options: Options, target: LogTarget, is_written: Callable[[int, int], bool]
) -> SumSettings | None:
    """Return what the accumulator needs, or None if there is nothing to accumulate."""
    if not (options.aggregate or options.log_totals) or not options.ordered:
        return None
    parent = parent_of_branch(options) and Path(
        os.path.normpath(target.directory / parent_of_branch(options))
    )
    earlier_logs = [log for log in (parent, target.checkpoints_log) if isinstance(log, Path)]
    return SumSettings(options.aggregate, options.log_totals, is_written, earlier_logs)


class StepValueSender:
    """Runs on the training thread. Values on a GPU travel as all others do, with no wait."""

    def __init__(self, sink: Sink, settings: SumSettings) -> None:
        self._sink, self._sends_metrics = sink, bool(settings.statistics)
        self._calls, self._step = 0.0, -1
        self._tags: Tags = ()
        self._sent_tags: Tags = ()

    def put_metrics(
        self,
        step: int,
        wall_time: float,
        tags: Tags,
        values: Sequence[float],
        weight: Sequence[float],
        rule: CompletionRule = CompletionRule.STEP,
    ) -> None:
        if not self._sends_metrics:
            return
        if tags is not self._tags:
            self._tags, self._sent_tags = tags, tuple(f"{tag}/" for tag in tags)
        self._sink.put(
            StepValues(step, wall_time, self._sent_tags, values, weight, Reduction.STEP_MEAN, rule)
        )

    def put_amounts(
        self,
        step: int,
        wall_time: float,
        samples: Number | None,
        tokens: Number | None,
        rule: CompletionRule = CompletionRule.STEP,
    ) -> None:
        """Put a step's amounts. Call this at every step, even with none, since it also marks the step."""
        is_first = float(step != self._step)  # of the calls for this step
        self._calls, self._step = self._calls + is_first, step
        amounts = (0.0 if samples is None else samples, 0.0 if tokens is None else tokens)
        given = (
            *amounts,
            float(samples is not None),
            float(tokens is not None),
            is_first,
            is_first * self._calls,
        )
        values = read_values(AMOUNT_TAGS, given)
        self._sink.put(
            StepValues(step, wall_time, AMOUNT_TAGS, values, reduction=Reduction.STEP_SUM, rule=rule)
        )


class HookAttempt(Attempt):
    """Starts a hook's attempt. Its probes, merge and monitor are flushed and closed before its log."""

    _has_started = False

    def __init__(self, options: Options, target: LogTarget, setup: TrainingSetup, loaded: HookState) -> None:
        self.setup = setup
        self.status = TrainingStatus()
        observers = [JobTags(), AlertText(), ResumeMismatchCheck(self.status)]
        self.steps = WrittenSteps(options.log_frequency, setup.start_step, setup.max_steps, loaded)
        sums = sum_settings(options, target, self.steps.writes)
        super().__init__(options, target, setup.max_steps, observers, sums)
        self.clock = (setup.start_step or 0) - 1
        self.is_saving = True  # the next sync is for a checkpoint. A program may use `flush` for its first.
        self.exchange = open_exchange(options, self.ranks, setup.start_step, self.log, self.reporter)
        self.merge_sink: Sink = self.exchange or self.local_sink  # takes this rank's part of a metric
        self.steps.connect(self.merge_sink, self.status)
        self.step_values = None if sums is None else StepValueSender(self.merge_sink, sums)
        context = ProbeContext(
            options,
            setup,
            is_primary=self.log is not None,
            local_sink=self.local_sink,
            merge_sink=self.merge_sink,
            reporter=self.reporter,
            clock=DeviceClock(setup.model, setup.optimizer),
            status=self.status,
            exchange=self.exchange,
        )
        self.probes = ProbeRunner(context)
        self.last_logged = -1  # the highest step
        self.saved_step = -1  # the last `on_step` before the last `state_dict`
        self._had_group = options.standalone or process_group() is not None
        self._pid = os.getpid()
        self._monitor = self._start_monitor() if context.is_reporting else None
        self.on_call = self.status.note_call
        if self._monitor is not None:
            self._monitor.on_quiet = self.known_tags.clear  # so that `add_scalar` is seen as a sign of life
        if self.exchange is not None:
            self.exchange.start()
        if setup.start_step is not None:  # an evaluation says nothing about the training
            watch_training(partial(self.status.has_reached, setup.max_steps))
        self._has_started = True

    def has_missed_group(self) -> bool:
        return not self._had_group and (group := process_group()) is not None and group.size() > 1

    def start_clock(self, step: int) -> None:
        self.local_sink.put(NoteRecord(ClockNote(step)))

    def on_epoch_end(self, step: int) -> None:
        self.probes.on_epoch_end(step)
        self._wait_for_probes(0)

    def alert(self, message: str) -> None:
        if self._monitor is None:
            self.reporter.warn(("user", message), f"no process group takes this to rank 0: {message!r}")
        elif os.getpid() == self._pid:
            self._monitor.alert(masked(message))

    def _before_flush(self, level: FlushLevel, deadline: float) -> None:
        """Before a sync, wait for what is still on its way to the log: GPU timings, and other ranks."""
        if level is not FlushLevel.SYNCED or not self._has_started:
            return
        self.status.note_call()
        self._wait_for_probes(deadline - time.monotonic())
        if self.exchange is not None:
            self.exchange.flush(self._time_for_ranks(deadline))
        if self.is_saving:
            self.is_saving = False
            self.local_sink.put(NoteRecord(SavedNote(self.status.step)))

    def _before_close(self, ending: Ending) -> None:
        if not self._has_started:
            return
        deadline = time.monotonic() + ending.patience_sec
        self.status.end_saving(time.time())
        ending.last_step = self.status.step
        if not ending.cause:  # or a resume goes on from here, and would have a point too many
            self.steps.put_last_step()
        self.setup = replace(self.setup, model=None, optimizer=None)
        with ExitStack() as finally_:  # its callbacks run from the last to the first
            if self._monitor is not None:
                finally_.callback(self._monitor.close)
            if self.exchange is not None:
                self.exchange.abandon_devices_in(ending.patience_sec / 2)
                finally_.callback(self._close_exchange, ending, deadline)
            if self._monitor is not None:
                is_failure = not isinstance(ending.error, KeyboardInterrupt)
                finally_.callback(self._monitor.leave, ending.error if is_failure else None)
            finally_.callback(self.probes.close)
            self._wait_for_probes(ending.patience_sec)

    def _start_monitor(self) -> HealthMonitor:
        options, log, reporter = self.options, self.log, self.reporter
        if log is None:
            return HealthMonitor(self.status, None, self.exchange, options, reporter)
        collector = self.exchange if isinstance(self.exchange, Collector) else None
        context = HealthContext(options, self.status, log, collector, self.ranks.rank, reporter)
        monitor = HealthMonitor(self.status, context, collector, options, reporter)
        if collector is not None:
            collector.listen(monitor.receive, SlowRankCheck(context).on_section)
        return monitor

    def _close_exchange(self, ending: Ending, deadline: float) -> None:
        assert self.exchange is not None
        self.exchange.close(self._time_for_ranks(deadline), failed=ending.error is not None)

    def _wait_for_probes(self, timeout: float) -> None:
        if os.getpid() == self._pid:  # a forked child must not touch the device
            self.probes.emit_ready(_FRACTION_FOR_DEVICE * timeout)
        if self.exchange is not None and self.status.step is not None:
            self.exchange.probed(self.probes.last_complete_step(self.status.step))

    def _time_for_ranks(self, deadline: float) -> float:
        seconds = deadline - time.monotonic()
        return seconds if self.log is None else _FRACTION_FOR_RANKS * seconds
