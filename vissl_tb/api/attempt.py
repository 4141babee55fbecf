"""One attempt in one process: it opens the log, and closes it. The rank is decided here, once."""

import multiprocessing.util
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vissl_tb.cluster.guard import latest_signal
from vissl_tb.cluster.jobs import scheduler_job
from vissl_tb.cluster.log_paths import parent_of_branch
from vissl_tb.cluster.process_group import process_group
from vissl_tb.cluster.ranks import Ranks, detect_ranks
from vissl_tb.cluster.signals import defer_sigterm, signal_behind
from vissl_tb.common.records import NullSink, Sink
from vissl_tb.common.reporting import InputError, WarningReporter
from vissl_tb.common.worker import FlushLevel
from vissl_tb.config.options import Options
from vissl_tb.health.missing_rank_zero import MissingRankZeroWarning
from vissl_tb.health.observers.start_step import StartStepCheck
from vissl_tb.log.format.notes import StartNote, StopNote
from vissl_tb.log.read.liveness import this_process
from vissl_tb.log.write.event_log import EventLog, LogObserver
from vissl_tb.log.write.run_writer import RunSettings

_OPEN_WAIT_SEC = 0.05  # on a healthy disk, the log exists and has warned by the time `on_start` returns
_has_started: set[int] = set()  # process ids, since a fork inherits this
_WAIT_AFTER_ERROR_SEC = 2.0  # the others may be stuck in a collective until this process exits


@dataclass(frozen=True)
class LogTarget:
    """How an attempt meets its log."""

    directory: Path
    start_step: int | None
    covered: int | None = None  # a step that the loaded checkpoint says is in this log
    is_guess: bool = False
    suffix: str = ""


class WritingAttempt:
    """All that a writer needs. `log` is None but on the primary rank. It closes at exit at the latest."""

    def __init__(self, options: Options, target: LogTarget) -> None:
        directory = target.directory
        self.options = options
        self.directory = directory
        self.reporter = WarningReporter(strict=options.strict)
        self.closed = False
        self.known_tags: set[str] = set()  # which its writers have checked; none once it is closed
        self.last_step: int | None = None  # the last that was run, which may not be one that was logged
        self.log: EventLog | None = None
        self.ranks = Ranks() if options.standalone else detect_ranks()
        if self.ranks.rank == 0:
            settings = RunSettings(
                target.start_step if options.ordered else None,
                self._start_note(),
                append=options.append,
                sync_every_sec=60 * options.flush_every_n_min,
                ordered=options.ordered,
                is_guess=target.is_guess,
                suffix=target.suffix,
            )
            self.log = EventLog(directory, settings, self._observers(target), self.reporter)
            self.log.start()
            self.log.request_flush(FlushLevel.WRITTEN, _OPEN_WAIT_SEC).wait()
        self.local_sink: Sink = self.log or NullSink()
        is_unheard = self.log is None and process_group() is None
        self._lone_check = (
            MissingRankZeroWarning(directory, self.ranks.rank, self.reporter) if is_unheard else None
        )
        # Unlike `atexit`, this also runs when a child of `multiprocessing` ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def flush(self, level: FlushLevel = FlushLevel.SYNCED) -> None:
        if not self.closed:
            deadline = time.monotonic() + self.options.timeout_sec
            if level is FlushLevel.SYNCED:
                self._settle()
            if self.log is not None:
                self.log.flush(level, max(0.0, deadline - time.monotonic()))

    def close(self, error: BaseException | None = None) -> None:
        # torchrun ends all ranks within 0.1 s of one's death, which is too soon to record whose it was.
        with nullcontext() if error is None else defer_sigterm():
            self._close(error)

    def _close(self, error: BaseException | None) -> None:
        if self.closed:
            return
        self.closed = True
        self.known_tags.clear()
        self._at_exit.cancel()
        timeout = self.options.timeout_sec
        deadline = time.monotonic() + timeout
        signal = latest_signal() or signal_behind(error)
        if isinstance(error, SystemExit) and (signal or not error.code):
            error = None
        wait = timeout if error is None else min(timeout, _WAIT_AFTER_ERROR_SEC)
        if self.log is not None:
            self.log.abandon_devices_in(wait / 2)
        self._leave(error, wait)
        if self._lone_check is not None:
            self._lone_check.look_now()
        if self.log is not None:
            cause = signal or ("" if error is None else type(error).__name__)
            stop = StopNote("signalled" if signal else "closed", cause, self.last_step)
            self.log.close(stop, max(0.0, deadline - time.monotonic()))

    def _start_note(self) -> StartNote:
        options = self.options
        if options.csv and not options.ordered:
            self.reporter.warn("csv", "a log with ORDERED false has no CSV mirror; use `vissl-tb export`")
        start = replace(this_process(), csv=options.csv and options.ordered, world_size=self.ranks.world_size)
        start.parent = parent_of_branch(options)
        start.startup_began_at = (
            None if start.pid in _has_started else start.process_started_at
        )  # a process starts up only once
        _has_started.add(start.pid)
        with suppress(InputError):
            job = scheduler_job()
            start.scheduler, start.job_id = job.scheduler, job.id
        return start

    def _observers(self, target: LogTarget) -> list[LogObserver]:
        if target.start_step is None or target.is_guess:
            return []
        return [StartStepCheck(target.start_step, target.covered, self.options.log_frequency, self.reporter)]

    def _settle(self) -> None:
        """Wait for what is on its way to the log."""

    def _leave(self, error: BaseException | None, wait: float) -> None:
        """End what feeds the log."""

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))
