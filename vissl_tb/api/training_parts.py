"""A hook's attempt: the log, and with it the probes, the merge and the health monitor."""

import os
import time
from dataclasses import replace

from vissl_tb.api.attempt import Opening, WritingAttempt
from vissl_tb.common.records import Sink
from vissl_tb.config.options import Options
from vissl_tb.health.checks.slow_rank import SlowRanks
from vissl_tb.health.context import Desk
from vissl_tb.health.monitor import Monitor
from vissl_tb.health.observers.alert_text import AlertText
from vissl_tb.health.observers.job_tags import JobTags
from vissl_tb.health.observers.resume_mismatch import Replay
from vissl_tb.health.status import Vitals
from vissl_tb.log.format.notes import Start
from vissl_tb.log.write.event_log import Observer
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.joining import open_exchange
from vissl_tb.probes.device_clock import Clock
from vissl_tb.probes.probe import Context, Training
from vissl_tb.probes.runner import Panel

_SHARE_FOR_RANKS = 0.9  # of a timeout; the rest is for the disk
_SHARE_FOR_DEVICE = 0.4


class TrainingAttempt(WritingAttempt):
    def __init__(self, options: Options, opening: Opening, training: Training) -> None:
        self.vitals, self._replay, self._max_steps = Vitals(), Replay(), training.max_steps
        super().__init__(options, opening)
        self._pid = os.getpid()
        self.exchange = open_exchange(options, training.start_step, self.log, self.problems)
        self.merged: Sink = self.exchange or self.own
        context = Context(
            options,
            training,
            is_primary=self.log is not None,
            own=self.own,
            merged=self.merged,
            problems=self.problems,
            clock=Clock(training.model, training.optimizer),
            vitals=self.vitals,
            exchange=self.exchange,
        )
        self.panel = Panel(context)
        self._monitor = self._start_monitor() if context.is_heard else None
        if self.exchange is not None:
            self.exchange.start()

    def _start_monitor(self) -> Monitor:
        if self.log is None:
            return Monitor(self.vitals, None, self.exchange, self.options, self.problems)
        collector = self.exchange if isinstance(self.exchange, Collector) else None
        desk = self._replay.desk = Desk(
            self.options, self.vitals, self.log, collector, self.ranks.rank, self.problems
        )
        monitor = Monitor(self.vitals, desk, collector, self.options, self.problems)
        if collector is not None:
            collector.on_report = monitor.receive
            collector.read_sections(SlowRanks(desk).on_section)
        return monitor

    def _start_note(self) -> Start:
        return replace(super()._start_note(), max_steps=self._max_steps)

    def _observers(self, opening: Opening) -> list[Observer]:
        job_tags = [] if opening.start_step is None else [JobTags()]
        return [*super()._observers(opening), *job_tags, AlertText(), self._replay]

    def on_epoch_end(self, step: int) -> None:
        self.panel.on_epoch_end(step)
        self._catch_up(0)

    def _settle(self) -> None:
        self.vitals.signs += 1
        left = self._catch_up(self.options.timeout_sec)
        if self.exchange is not None:
            self.exchange.flush(self._for_ranks(left))

    def _leave(self, error: BaseException | None, wait: float) -> None:
        if self.exchange is not None:
            self.exchange.abandon_devices_in(wait / 2)
        self.vitals.end_saving(time.time())
        self.last_step = self.vitals.step
        left = self._catch_up(wait)
        self.panel.close()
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
            self.panel.catch_up(_SHARE_FOR_DEVICE * seconds)
        if self.exchange is not None and self.vitals.step is not None:
            self.exchange.probed(self.panel.probed(self.vitals.step))
        return deadline - time.monotonic()

    def _for_ranks(self, seconds: float) -> float:
        return seconds if self.log is None else _SHARE_FOR_RANKS * seconds
