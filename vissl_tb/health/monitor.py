"""Each rank's thread for health. It reports and answers questions, and on rank 0 it runs the watches."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.typed_json import from_json, to_json
from vissl_tb.config.options import Options
from vissl_tb.health.activity import ActivityTracker
from vissl_tb.health.checks.failure import FailureCheck, failure_report
from vissl_tb.health.checks.non_finite import NonFiniteCheck, new_reports
from vissl_tb.health.checks.stall import StallCheck
from vissl_tb.health.checks.system import SystemSampler, SystemTags
from vissl_tb.health.checks.time_spent import TimeRecorder
from vissl_tb.health.context import HealthCheck, HealthContext, RankReport
from vissl_tb.health.status import TrainingStatus
from vissl_tb.merge.exchange import Exchange

CHECKS: tuple[type[HealthCheck], ...] = (FailureCheck, NonFiniteCheck, StallCheck, SystemTags, TimeRecorder)
_TICK_SEC, _HURRIED_TICK_SEC = 1.0, 0.05
_LOCK_WAIT_SEC = 1.0


class HealthMonitor:
    """It has a `desk` on rank 0, and otherwise reports through the `exchange`."""

    def __init__(
        self,
        status: TrainingStatus,
        context: HealthContext | None,
        exchange: Exchange | None,
        options: Options,
        reporter: WarningReporter,
    ) -> None:
        self._status, self._context, self._exchange, self._reporter = status, context, exchange, reporter
        self._checks = [] if context is None else [kind(context) for kind in CHECKS]
        self._activity, self._sampler = ActivityTracker(status.thread_id), SystemSampler(status)
        self._non_finite: set[str] = set()
        self._answered = 0
        self._pid = os.getpid()
        self._lock = threading.RLock()  # for the watches, which the merge's thread feeds too
        self._hurry: SimpleQueue[threading.Event | None] = SimpleQueue()  # None ends the thread
        periods = [(options.stall_after_sec or math.inf) / 20, (options.log_system_every_sec or math.inf) / 2]
        self._tick_sec = max(_HURRIED_TICK_SEC, min(_TICK_SEC, *periods))  # each wake-up costs training time
        if (asker := context or exchange) is not None:
            asker.on_question = lambda: self._hurry.put(threading.Event())
        threading.Thread(target=self._run, name="vissl_tb monitor", daemon=True).start()

    def receive(self, rank: int, fields: dict[str, Any]) -> None:
        if (report := from_json(fields, RankReport)) is not None and self._context is not None:
            self._context.take_answer(rank, report)
            self._each(lambda check: check.on_report(rank, report))

    def leave(self, error: BaseException | None) -> None:
        """Report what is left. After a failure, rank 0 stays until it knows whose it was."""
        if os.getpid() != self._pid:
            return
        self._status.call_count += 1
        if self._status.unchecked:  # read on the monitor's thread, since some devices make the reader wait
            self._hurry.put(done := threading.Event())
            done.wait(_LOCK_WAIT_SEC)
        if error is not None:
            self._report(failure_report(error, self._status.step))
        deadline = time.monotonic() + (
            0 if self._context is None else self._context.answer_sec + _LOCK_WAIT_SEC / 2
        )
        while any(check.is_busy() for check in self._checks) and time.monotonic() < deadline:
            time.sleep(_HURRIED_TICK_SEC)
            self._hurry.put(threading.Event())

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._hurry.put(None)
            self._each(lambda check: check.on_close())
            self._checks = []

    def _run(self) -> None:
        for ticks in itertools.count():
            is_asking = self._context is not None and self._context.is_asking
            with suppress(Empty):
                if (
                    done := self._hurry.get(timeout=_HURRIED_TICK_SEC if is_asking else self._tick_sec)
                ) is None:
                    return
                self._report_non_finite()
                done.set()
            if not ticks:
                self._sampler.prime()
            with self._reporter.warn_on_error("the health monitor"):
                self._tick()

    def _tick(self) -> None:
        context = self._context
        self._activity.take((self._status.call_count, context and context.log.offered_bytes))
        self._report_non_finite()
        if context is not None:
            context.quiet_sec, context.longest_gap_sec = (
                self._activity.quiet_sec,
                self._activity.longest_gap_sec,
            )
            self._each(lambda check: check.on_tick())
        number, kind = asker.question if (asker := context or self._exchange) is not None else (0, "")
        if number != self._answered:
            self._answered, answer = number, RankReport(kind, self._status.step, number)
            if kind == "system":
                answer.numbers = self._sampler.sample()
            else:
                answer.numbers, answer.details = (
                    {"quiet_sec": self._activity.quiet_sec},
                    self._activity.stack(),
                )
            self._report(answer)

    def _report_non_finite(self) -> None:
        with suppress(RuntimeError):  # the device has failed
            for report in new_reports(self._status, self._non_finite):
                self._report(report)

    def _report(self, report: RankReport) -> None:
        if self._context is not None:
            self.receive(self._context.rank, to_json(report))
        elif self._exchange is not None:
            self._exchange.reports.append(to_json(report))

    def _each(self, call: Callable[[HealthCheck], None]) -> None:
        if self._lock.acquire(timeout=_LOCK_WAIT_SEC):
            try:
                for check in self._checks:
                    with self._reporter.warn_on_error(f"the watch {type(check).__name__}"):
                        call(check)
            finally:
                self._lock.release()
