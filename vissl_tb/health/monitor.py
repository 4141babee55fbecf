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

from vissl_tb.common.problems import Problems
from vissl_tb.common.typed_json import as_json, restored
from vissl_tb.config.options import Options
from vissl_tb.health.activity import Pulse
from vissl_tb.health.checks.failure import Failures, failure_report
from vissl_tb.health.checks.non_finite import NonFinite, new_reports
from vissl_tb.health.checks.stall import Stalls
from vissl_tb.health.checks.system import Sampler, SystemTags
from vissl_tb.health.checks.time_spent import Account
from vissl_tb.health.context import Desk, Report, Watch
from vissl_tb.health.status import Vitals
from vissl_tb.merge.exchange import Exchange

WATCHES: tuple[type[Watch], ...] = (Failures, NonFinite, Stalls, SystemTags, Account)
_TICK_SEC, _HURRIED_TICK_SEC = 1.0, 0.05
_LOCK_WAIT_SEC = 1.0


class Monitor:
    """It has a `desk` on rank 0, and otherwise reports through the `exchange`."""

    def __init__(
        self,
        vitals: Vitals,
        desk: Desk | None,
        exchange: Exchange | None,
        options: Options,
        problems: Problems,
    ) -> None:
        self._vitals, self._desk, self._exchange, self._problems = vitals, desk, exchange, problems
        self._watches = [] if desk is None else [kind(desk) for kind in WATCHES]
        self._pulse, self._sampler = Pulse(vitals.thread_id), Sampler(vitals)
        self._non_finite: set[str] = set()
        self._answered = 0
        self._pid = os.getpid()
        self._lock = threading.RLock()  # for the watches, which the merge's thread feeds too
        self._hurry: SimpleQueue[threading.Event | None] = SimpleQueue()  # None ends the thread
        periods = [(options.stall_after_sec or math.inf) / 20, (options.log_system_every_sec or math.inf) / 2]
        self._tick_sec = max(_HURRIED_TICK_SEC, min(_TICK_SEC, *periods))  # each wake-up costs training time
        if (asker := desk or exchange) is not None:
            asker.on_question = lambda: self._hurry.put(threading.Event())
        threading.Thread(target=self._run, name="vissl_tb monitor", daemon=True).start()

    def receive(self, rank: int, fields: dict[str, Any]) -> None:
        if (report := restored(fields, Report)) is not None and self._desk is not None:
            self._desk.take_answer(rank, report)
            self._each(lambda watch: watch.on_report(rank, report))

    def leave(self, error: BaseException | None) -> None:
        """Report what is left. After a failure, rank 0 stays until it knows whose it was."""
        if os.getpid() != self._pid:
            return
        self._vitals.signs += 1
        if self._vitals.suspects:  # read on the monitor's thread, since some devices make the reader wait
            self._hurry.put(done := threading.Event())
            done.wait(_LOCK_WAIT_SEC)
        if error is not None:
            self._report(failure_report(error, self._vitals.step))
        deadline = time.monotonic() + (
            0 if self._desk is None else self._desk.answer_sec + _LOCK_WAIT_SEC / 2
        )
        while any(watch.is_busy() for watch in self._watches) and time.monotonic() < deadline:
            time.sleep(_HURRIED_TICK_SEC)
            self._hurry.put(threading.Event())

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._hurry.put(None)
            self._each(lambda watch: watch.on_close())
            self._watches = []

    def _run(self) -> None:
        for ticks in itertools.count():
            is_asking = self._desk is not None and self._desk.is_asking
            with suppress(Empty):
                if (
                    done := self._hurry.get(timeout=_HURRIED_TICK_SEC if is_asking else self._tick_sec)
                ) is None:
                    return
                self._report_non_finite()
                done.set()
            if not ticks:
                self._sampler.prime()
            with self._problems.shield("the health monitor"):
                self._tick()

    def _tick(self) -> None:
        desk = self._desk
        self._pulse.take((self._vitals.signs, desk and desk.log.offered_bytes))
        self._report_non_finite()
        if desk is not None:
            desk.quiet_sec, desk.longest_gap_sec = self._pulse.quiet_sec, self._pulse.longest_gap_sec
            self._each(lambda watch: watch.on_tick())
        number, kind = asker.question if (asker := desk or self._exchange) is not None else (0, "")
        if number != self._answered:
            self._answered, answer = number, Report(kind, self._vitals.step, number)
            if kind == "system":
                answer.numbers = self._sampler.sample()
            else:
                answer.numbers, answer.details = {"quiet_sec": self._pulse.quiet_sec}, self._pulse.stack()
            self._report(answer)

    def _report_non_finite(self) -> None:
        with suppress(RuntimeError):  # the device has failed
            for report in new_reports(self._vitals, self._non_finite):
                self._report(report)

    def _report(self, report: Report) -> None:
        if self._desk is not None:
            self.receive(self._desk.rank, as_json(report))
        elif self._exchange is not None:
            self._exchange.reports.append(as_json(report))

    def _each(self, call: Callable[[Watch], None]) -> None:
        if self._lock.acquire(timeout=_LOCK_WAIT_SEC):
            try:
                for watch in self._watches:
                    with self._problems.shield(f"the watch {type(watch).__name__}"):
                        call(watch)
            finally:
                self._lock.release()
