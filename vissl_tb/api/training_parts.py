"""What a hook adds to an attempt: the probes, the merge across ranks and the health monitor."""

import os
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from vissl_tb.api.attempt import Attempt, Ending, LogTarget
from vissl_tb.api.hook_state import HookState
from vissl_tb.api.step_values import StepValueSender, sum_settings
from vissl_tb.api.written_steps import WrittenSteps
from vissl_tb.cluster.guard import watch_training
from vissl_tb.cluster.ranks import process_group
from vissl_tb.common.records import Sink
from vissl_tb.common.secrets import masked
from vissl_tb.common.worker import FlushLevel
from vissl_tb.config.options import Options
from vissl_tb.health.context import HealthContext
from vissl_tb.health.job_tags import AlertText, JobTags
from vissl_tb.health.monitor import HealthMonitor
from vissl_tb.health.resume_checks import ResumeMismatchCheck
from vissl_tb.health.slow_ranks import SlowRankCheck
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.notes import ClockNote, SavedNote
from vissl_tb.log.write.step_reducer import NoteRecord
from vissl_tb.merge.collector import Collector, open_exchange
from vissl_tb.probes.probe import DeviceClock, ProbeContext, TrainingSetup
from vissl_tb.probes.runner import ProbeRunner

# Fractions of a timeout. Rank 0 needs some of it for the disk, after the device and the other ranks.
_FRACTION_FOR_DEVICE = 0.4
_FRACTION_FOR_RANKS = 0.9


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
