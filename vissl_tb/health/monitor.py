"""Each rank's health thread. It reports trouble and answers queries, and on rank 0 it runs the checks."""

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
from vissl_tb.common.worker import get_within
from vissl_tb.config.options import Options
from vissl_tb.health.context import HealthCheck, HealthContext, RankReport
from vissl_tb.health.failures import (
    AlertLimiter,
    FailureCheck,
    NonFiniteCheck,
    SpellFinder,
    UserAlerts,
    failure_report,
)
from vissl_tb.health.stalls import ActivityTracker, StallCheck, TimeRecorder
from vissl_tb.health.status import TrainingStatus
from vissl_tb.health.system import SystemSampler, SystemTags
from vissl_tb.merge.exchange import Exchange

CHECKS: tuple[type[HealthCheck], ...] = (
    FailureCheck,
    NonFiniteCheck,
    StallCheck,
    SystemTags,
    TimeRecorder,
    UserAlerts,
)
_TICK_SEC, _HURRIED_TICK_SEC = 1.0, 0.05
_LOCK_WAIT_SEC = 1.0
_FROZEN_AFTER_SEC = 60.0
_LONGEST_MESSAGE = 2000


class HealthMonitor:
    """Runs the health thread. On rank 0 it has a `context`; other ranks report through the `exchange`.

    The checks are called from this thread, from the exchange's (`receive`) and from the training thread
    (`leave`, `close`), so they run under a lock. All other state is this thread's.
    """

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
        self.on_quiet: Callable[[], None] = lambda: None  # called at each tick that follows no call
        self._spell_finder, self._alert_limiter = SpellFinder(status), AlertLimiter(reporter)
        self._ticked_at = time.monotonic()
        self._answered = 0
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._hurry: SimpleQueue[threading.Event | None] = SimpleQueue()  # wakes the thread; None ends it
        periods = [(options.stall_after_sec or math.inf) / 20, (options.log_system_every_sec or math.inf) / 2]
        self._tick_sec = max(_HURRIED_TICK_SEC, min(_TICK_SEC, *periods))  # each wake-up costs training time
        if (asker := context or exchange) is not None:
            asker.on_question = lambda: self._hurry.put(threading.Event())
        if context is None:
            self._report(RankReport("process", numbers={"pid": float(self._pid)}))
        threading.Thread(target=self._run, name="vissl_tb monitor", daemon=True).start()

    def receive(self, rank: int, fields: dict[str, Any]) -> None:
        """Pass a rank's report to the checks."""
        if (report := from_json(fields, RankReport)) is not None and self._context is not None:
            self._context.take_answer(rank, report)
            self._each(lambda check: check.on_report(rank, report))

    def alert(self, message: str) -> None:
        """Pass on the program's own alert."""
        text = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
        if self._alert_limiter.admits(text):
            self._report(RankReport("user", self._status.step, summary=text))

    def leave(self, error: BaseException | None) -> None:
        """Send the last reports. After a failure, rank 0 waits until it knows which rank was the cause."""
        if os.getpid() != self._pid:
            return
        if error is not None:  # first, while the other ranks are as the error has found them
            self._report(failure_report(error, self._status.step))
        self._status.call_count += 1
        if self._status.unchecked:  # read them on the monitor's thread, since some devices make a reader wait
            self._hurry.put(done := threading.Event())
            done.wait(_LOCK_WAIT_SEC)
        if self._context is None:
            return
        deadline = time.monotonic() + self._context.answer_sec + _LOCK_WAIT_SEC / 2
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
                done = get_within(self._hurry, _HURRIED_TICK_SEC if is_asking else self._tick_sec)
                if done is None:
                    return
                self._report_non_finite()
                done.set()
            if not ticks:
                self._sampler.prime()
            with self._reporter.warn_on_error("the health monitor"):
                self._tick()

    def _tick(self) -> None:
        context, activity = self._context, self._activity
        self._note_freeze()
        if not activity.sample(self._status.call_count):
            self.on_quiet()
        self._report_non_finite()
        if context is not None:
            context.quiet_sec, context.longest_gap_sec = activity.quiet_sec, activity.longest_gap_sec
            self._each(lambda check: check.on_tick())
        if (asker := context or self._exchange) is not None:
            self._answer(*asker.question)

    def _note_freeze(self) -> None:
        """Book the time as stalled if this thread has not run either, as under SIGSTOP or a suspend."""
        pause, self._ticked_at = time.monotonic() - self._ticked_at, time.monotonic()
        context = self._context
        if context is None or context.is_stalled:
            return
        if pause > min(context.stall_limit_sec or math.inf, _FROZEN_AFTER_SEC) + self._tick_sec:
            context.stalled_sec += pause
            self._activity.skip_pause()

    def _answer(self, number: int, kind: str) -> None:
        """Answer rank 0's latest query, unless that is done already."""
        if number == self._answered:
            return
        self._answered = number
        answer = RankReport(kind, self._status.step, number)
        if kind == "system":
            answer.numbers = self._sampler.sample()
        else:
            answer.numbers, answer.details = {"quiet_sec": self._activity.quiet_sec}, self._activity.stack()
        self._report(answer)

    def _report_non_finite(self) -> None:
        with suppress(RuntimeError):  # the device has failed
            for report in self._spell_finder.new_reports():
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
                    with self._reporter.warn_on_error(f"the health check {type(check).__name__}"):
                        call(check)
            finally:
                self._lock.release()
