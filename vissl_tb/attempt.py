"""One attempt in one process: it wires the probes, the merge and the log. The rank is decided here, once."""

import multiprocessing.util
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from vissl_tb.cluster.guard import latest_signal
from vissl_tb.cluster.ranks import detect_ranks
from vissl_tb.config.options import Options
from vissl_tb.core.problems import Problems
from vissl_tb.core.sinks import Nowhere, Sink
from vissl_tb.core.worker import Goal
from vissl_tb.health.job_tags import JobTags
from vissl_tb.health.start_check import StartCheck
from vissl_tb.log.event_log import EventLog, Observer
from vissl_tb.log.notes import Stop
from vissl_tb.log.run import RunSettings
from vissl_tb.log.storage.ownership import this_process
from vissl_tb.merge.joining import open_exchange
from vissl_tb.probes.clock import Clock
from vissl_tb.probes.panel import Panel
from vissl_tb.probes.probe import Context, Training

_OPEN_WAIT_SEC = 0.05  # on a healthy disk, the log exists and has warned by the time `on_start` returns
_SHARE_FOR_RANKS = 0.9  # of a timeout; the rest is for the disk
_SHARE_FOR_DEVICE = 0.4
_WAIT_AFTER_ERROR_SEC = 2.0  # the others may be stuck in a collective until this process exits


class WritingAttempt:
    """All that a writer needs. `log` is None but on the primary rank. It closes at exit at the latest."""

    def __init__(
        self, options: Options, directory: Path, start_step: int | None, covered: int | None = None
    ) -> None:
        """`covered` is a step that the loaded checkpoint says is in this log."""
        self.options = options
        self.directory = directory
        self.problems = Problems(strict=options.strict)
        self.closed = False
        self.last_step: int | None = None  # the last that was run, which may not be one that was logged
        self.log: EventLog | None = None
        if options.standalone or detect_ranks().rank == 0:
            start = replace(this_process(), csv=options.csv)
            settings = RunSettings(start_step, start, options.append, 60 * options.flush_every_n_min)
            self.log = EventLog(directory, settings, self._observers(start_step, covered), self.problems)
            self.log.start()
            self.log.ask(Goal.WRITTEN, _OPEN_WAIT_SEC).wait()
        self.own: Sink = self.log or Nowhere()
        # Unlike `atexit`, this also runs when a child of `multiprocessing` ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def flush(self, goal: Goal = Goal.SYNCED) -> None:
        if not self.closed:
            deadline = time.monotonic() + self.options.timeout_sec
            if goal is Goal.SYNCED:
                self._settle()
            if self.log is not None:
                self.log.flush(goal, max(0.0, deadline - time.monotonic()))

    def close(self, error: BaseException | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        self._at_exit.cancel()
        timeout = self.options.timeout_sec
        deadline = time.monotonic() + timeout
        signal = latest_signal() or ("SIGINT" if isinstance(error, KeyboardInterrupt) else None)
        if isinstance(error, SystemExit) and (signal or not error.code):
            error = None
        wait = timeout if error is None else min(timeout, _WAIT_AFTER_ERROR_SEC)
        if self.log is not None:
            self.log.abandon_devices_in(wait / 2)
        self._leave(error, wait)
        if self.log is not None:
            cause = signal or ("" if error is None else type(error).__name__)
            stop = Stop("signalled" if signal else "closed", cause, self.last_step)
            self.log.close(stop, max(0.0, deadline - time.monotonic()))

    def _observers(self, start_step: int | None, covered: int | None) -> list[Observer]:
        stride = self.options.log_frequency
        return [] if start_step is None else [StartCheck(start_step, covered, stride, self.problems)]

    def _settle(self) -> None:
        """Wait for what is on its way to the log."""

    def _leave(self, error: BaseException | None, wait: float) -> None:
        """End what feeds the log."""

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))


class TrainingAttempt(WritingAttempt):
    """A hook's attempt, which also has probes, and merges with the other ranks'."""

    def __init__(self, options: Options, directory: Path, training: Training, covered: int | None) -> None:
        super().__init__(options, directory, training.start_step, covered)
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
            exchange=self.exchange,
        )
        self.panel = Panel(context)
        if self.exchange is not None:
            self.exchange.start()

    def _observers(self, start_step: int | None, covered: int | None) -> list[Observer]:
        return [*super()._observers(start_step, covered), *([] if start_step is None else [JobTags()])]

    def on_epoch_end(self, step: int) -> None:
        self.panel.on_epoch_end(step)
        self._catch_up(0)

    def _settle(self) -> None:
        left = self._catch_up(self.options.timeout_sec)
        if self.exchange is not None:
            self.exchange.flush(self._for_ranks(left))

    def _leave(self, error: BaseException | None, wait: float) -> None:
        if self.exchange is not None:
            self.exchange.abandon_devices_in(wait / 2)
        left = self._catch_up(wait)
        self.panel.close()
        if self.exchange is not None:
            self.exchange.close(self._for_ranks(left), failed=error is not None)

    def _catch_up(self, seconds: float) -> float:
        """Gives the probes a part of these seconds, and returns what is left."""
        deadline = time.monotonic() + seconds
        if os.getpid() == self._pid:  # a forked child must not touch the device
            self.panel.catch_up(_SHARE_FOR_DEVICE * seconds)
        if self.exchange is not None and self.last_step is not None:
            self.exchange.probed(self.panel.probed(self.last_step))
        return deadline - time.monotonic()

    def _for_ranks(self, seconds: float) -> float:
        return seconds if self.log is None else _SHARE_FOR_RANKS * seconds
