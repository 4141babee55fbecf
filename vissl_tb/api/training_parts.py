"""A hook's attempt: the log, and with it the probes, the merge and the health monitor."""

import os
import time
from dataclasses import replace

from vissl_tb.api.attempt import LogTarget, WritingAttempt
from vissl_tb.common.records import Sink
from vissl_tb.config.options import Options
from vissl_tb.health.checks.slow_rank import SlowRankCheck
from vissl_tb.health.context import HealthContext
from vissl_tb.health.monitor import HealthMonitor
from vissl_tb.health.observers.alert_text import AlertText
from vissl_tb.health.observers.job_tags import JobTags
from vissl_tb.health.observers.resume_mismatch import ResumeMismatchCheck
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.notes import StartNote
from vissl_tb.log.write.event_log import LogObserver
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.joining import open_exchange
from vissl_tb.probes.device_clock import DeviceClock
from vissl_tb.probes.probe import ProbeContext, TrainingSetup
from vissl_tb.probes.runner import ProbeRunner

_SHARE_FOR_RANKS = 0.9  # of a timeout; the rest is for the disk
_SHARE_FOR_DEVICE = 0.4


class TrainingAttempt(WritingAttempt):
    def __init__(self, options: Options, target: LogTarget, training: TrainingSetup) -> None:
        self.status, self._replay, self._max_steps = (
            TrainingStatus(),
            ResumeMismatchCheck(),
            training.max_steps,
        )
        super().__init__(options, target)
        self._pid = os.getpid()
        self.exchange = open_exchange(options, training.start_step, self.log, self.reporter)
        self.merge_sink: Sink = self.exchange or self.local_sink
        context = ProbeContext(
            options,
            training,
            is_primary=self.log is not None,
            local_sink=self.local_sink,
            merge_sink=self.merge_sink,
            reporter=self.reporter,
            clock=DeviceClock(training.model, training.optimizer),
            status=self.status,
            exchange=self.exchange,
        )
        self.probes = ProbeRunner(context)
        self._monitor = self._start_monitor() if context.is_reporting else None
        if self.exchange is not None:
            self.exchange.start()

    def _start_monitor(self) -> HealthMonitor:
        if self.log is None:
            return HealthMonitor(self.status, None, self.exchange, self.options, self.reporter)
        collector = self.exchange if isinstance(self.exchange, Collector) else None
        context = self._replay.context = HealthContext(
            self.options, self.status, self.log, collector, self.ranks.rank, self.reporter
        )
        monitor = HealthMonitor(self.status, context, collector, self.options, self.reporter)
        if collector is not None:
            collector.on_report = monitor.receive
            collector.read_sections(SlowRankCheck(context).on_section)
        return monitor

    def _start_note(self) -> StartNote:
        return replace(super()._start_note(), max_steps=self._max_steps)

    def _observers(self, target: LogTarget) -> list[LogObserver]:
        job_tags = [] if target.start_step is None else [JobTags()]
        return [*super()._observers(target), *job_tags, AlertText(), self._replay]

    def on_epoch_end(self, step: int) -> None:
        self.probes.on_epoch_end(step)
        self._catch_up(0)

    def _settle(self) -> None:
        self.status.call_count += 1
        left = self._catch_up(self.options.timeout_sec)
        if self.exchange is not None:
            self.exchange.flush(self._for_ranks(left))

    def _leave(self, error: BaseException | None, wait: float) -> None:
        if self.exchange is not None:
            self.exchange.abandon_devices_in(wait / 2)
        self.status.end_saving(time.time())
        self.last_step = self.status.step
        left = self._catch_up(wait)
        self.probes.close()
        if self._monitor is not None:
            self._monitor.leave(None if isinstance(error, KeyboardInterrupt) else error)
        if self.exchange is not None:
            self.exchange.close(self._for_ranks(left), failed=error is not None)
        if self._monitor is not None:
            self._monitor.close()

    def _catch_up(self, seconds: float) -> float:
        """Gives the probes a part of these seconds, and returns what is left."""
        deadline = time.monotonic() + seconds
        if os.getpid() == self._pid:  # a forked child must not touch the device
            self.probes.emit_ready(_SHARE_FOR_DEVICE * seconds)
        if self.exchange is not None and self.status.step is not None:
            self.exchange.probed(self.probes.probed(self.status.step))
        return deadline - time.monotonic()

    def _for_ranks(self, seconds: float) -> float:
        return seconds if self.log is None else _SHARE_FOR_RANKS * seconds
