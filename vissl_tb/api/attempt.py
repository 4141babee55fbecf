"""An attempt: one process's time as the writer of a log, from `on_start` until `close` or a kill.

A job that is preempted twice has three attempts. Hooks and writers both log through this class.
"""

import dis
import functools
import multiprocessing.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import NoReturn
from weakref import WeakValueDictionary

from vissl_tb.api.script_folders import ScriptFolder
from vissl_tb.cluster import slurm
from vissl_tb.cluster.guard import latest_signal
from vissl_tb.cluster.jobs import restart_of_this_job, scheduler_job
from vissl_tb.cluster.log_paths import parent_of_branch
from vissl_tb.cluster.ranks import Ranks, detect_ranks, own_rank, process_group
from vissl_tb.cluster.signals import defer_sigterm, signal_behind
from vissl_tb.common.records import (
    Embedding,
    Encoded,
    Histograms,
    HparamsRecord,
    NullSink,
    Record,
    Scalars,
    Sink,
)
from vissl_tb.common.reporting import InputError, WarningReporter
from vissl_tb.common.worker import FlushLevel, in_background
from vissl_tb.config.options import Options
from vissl_tb.health.failures import own_failure_alert
from vissl_tb.health.provenance import Provenance
from vissl_tb.health.resume_checks import StartStepCheck
from vissl_tb.log.format.notes import StartNote, StopNote, ThreadNote
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.attempts import this_process
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.resume import NewSteps
from vissl_tb.log.write.closed_runs import tell_of_exit
from vissl_tb.log.write.event_log import EventLog, Locator
from vissl_tb.log.write.ownership import AnotherRanksLogError, RunSettings, SumSettings
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.step_reducer import NoteRecord

# Programs end a loop with these, and then close in the `except` block.
_NO_FAILURE = re.compile(r"Stop|Prune|GeneratorExit")
_PATIENCE_SEC = 60
_LAST_PATIENCE_SEC = 1.0  # at a checkpoint, or at the close
_TRAINING_LAUNCHERS = {"RANK", "LOCAL_RANK", "HOROVOD_RANK"}
_OPEN_WAIT_SEC = 0.05  # on a healthy disk, the log exists and has warned by the time `on_start` returns
_WAIT_AFTER_ERROR_SEC = 2.0  # the other ranks may be stuck in a collective until this process exits
_pids_with_an_attempt: set[int] = set()  # not a flag, because a forked child would inherit that
_pids_that_tell_of_exit: set[int] = set()
_first_threads: dict[int, int] = {}  # by process: the first one that has logged with a plain writer


class EndingErrorFinder:
    """Finds the exception that is ending a program, when its log is closed without being told of it.

    That is so in `finally: hook.close()`, and at the process's exit. Make this when logging begins, since
    exceptions from before that are not the reason for its end.
    """

    def __init__(self) -> None:
        # By type and id, since holding an exception would keep its frames' tensors alive.
        self._earlier = {(type(it), id(it)) for it in (sys.exc_info()[1], getattr(sys, "last_value", None))}
        self._exit = _exit_watch(os.getpid())

    def find(self, *, at_exit: bool) -> BaseException | None:
        error = error_in_flight()
        if error is None and at_exit and not hasattr(sys, "ps1"):  # a prompt outlives its errors
            error = getattr(sys, "last_value", None)
        error = None if (type(error), id(error)) in self._earlier else error
        return error or (SystemExit(self._exit.code) if at_exit and self._exit.code else None)

    @property
    def knows_exit_code(self) -> bool:
        return self._exit.code is not None


class _ExitWatch:
    """Finds the process's exit code, which Python does not tell an exit handler.

    It is 0 if the main script has run to its end, and otherwise what `sys.exit` was last given.
    """

    def __init__(self) -> None:
        self._given: int | None = None
        self._outermost: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
        while self._outermost is not None and self._outermost.f_back is not None:
            self._outermost = self._outermost.f_back
        stock_exit = sys.exit

        @functools.wraps(stock_exit)
        def note_and_exit(code: object = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._given = code if isinstance(code, int) else int(code is not None)
            stock_exit(code)  # type: ignore[arg-type]

        sys.exit = note_and_exit

    @property
    def code(self) -> int | None:
        if (
            not is_exiting() or self._outermost is None
        ):  # a child of `multiprocessing` has its error in flight
            return 0
        last_operation = dis.opname[self._outermost.f_code.co_code[self._outermost.f_lasti]]
        return 0 if last_operation.startswith("RETURN") else self._given


@functools.cache
def _exit_watch(pid: int) -> _ExitWatch:
    return _ExitWatch()


def error_in_flight() -> BaseException | None:
    """Return the exception that the caller's `finally` or `except` block runs for, if it is a failure."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit) and error.code and isinstance(error.__context__, Exception):
        error = error.__context__  # torch's `spawn` turns each error into an exit
    return None if _NO_FAILURE.search(type(error).__name__) else error


def is_exiting() -> bool:
    """Return whether the caller is an exit handler. tensorboardX closes its writers in one."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def may_be_a_lone_task() -> bool:
    return process_group() is None and _TRAINING_LAUNCHERS.isdisjoint(os.environ)


class LoneTask:
    """The `Locator` of a task that is not rank 0 and has no process group, and so may be a run of its own.

    It gives the folder unless a lower rank comes to it. Until that is known, the points wait in memory.
    """

    def __init__(self, directory: Path, rank: int) -> None:
        self._directory, self._rank = directory, rank
        self._deadline = time.monotonic() + _PATIENCE_SEC

    def locate(self, new: Mapping[str, NewSteps], *, is_final: bool) -> Path | None:
        if is_final:  # a higher rank waits longer, so that the lowest gets a folder that several share
            self._deadline = min(self._deadline, time.monotonic() + _LAST_PATIENCE_SEC * min(self._rank, 3))
        while True:
            has_log = self._directory.is_dir() and event_files(self._directory)
            ranks = [it.rank for it in load_index(self._directory).overview.attempts] if has_log else []
            if process_group() is not None or min(ranks, default=self._rank) < self._rank:
                raise AnotherRanksLogError
            if ranks[-1:] == [self._rank] or time.monotonic() > self._deadline:
                return self._directory
            if not is_final:
                return None
            time.sleep(0.05)

    def link(self, directory: Path, files: list[Path]) -> None:
        """Do nothing, because the log is where the program has asked for it."""


@dataclass(frozen=True)
class LogTarget:
    """Says which log an attempt opens, and from which step it supersedes earlier points."""

    directory: Path
    start_step: int | None  # None supersedes nothing, unless `infers_start`
    covered: int | None = None  # a step that the loaded checkpoint says is in this log
    infers_start: bool = False  # find out from the first points what a resume has abandoned
    suffix: str = ""  # for the name of a new event file
    checkpoints_log: Path | None = None  # that of the job which saved the loaded checkpoint, if it is another
    means_to_train: bool = False  # although it has no `start_step`
    is_shared: bool = False  # plain writers share it, and begin a new one if another attempt ends it
    is_told_of_saves: bool = False  # a hook is, so its points may wait for up to a second
    counts_from_one: bool = False  # its first training step is 1
    resumed_from: str = ""  # the id of the job that saved the loaded checkpoint
    parent: str = ""  # of a branch in a new job: the relative path of the log that it branches off
    joins_scalars: bool = True
    script_folder: ScriptFolder | None = None  # under `run --checkpoint-dir`, it finds the run


@dataclass
class Ending:
    """Says why an attempt ends, and how long that may take."""

    error: BaseException | None
    signal: str | None
    deadline: float  # on `time.monotonic`, for getting the log onto the disk
    patience_sec: float  # for devices and other ranks; it is short after an error
    at_exit: bool = False  # as in the `StopNote`
    is_early_stop: bool = False
    last_step: int | None = None  # a hook's attempt fills it in

    @property
    def cause(self) -> str:
        if isinstance(self.error, SystemExit) and isinstance(self.error.code, int):
            return self.signal or f"exit code {self.error.code}"
        return self.signal or ("" if self.error is None else type(self.error).__name__)


class Attempt:
    """Opens the log on the primary rank, and flushes and closes it. It closes at exit at the latest.

    Only the thread that starts or closes the attempt writes its fields.
    """

    def __init__(
        self,
        options: Options,
        target: LogTarget,
        max_steps: int | None = None,
        observers: Sequence[LogObserver] = (),
        sums: SumSettings | None = None,
    ) -> None:
        self.options = options
        self.directory = target.directory
        self.reporter = WarningReporter(strict=options.strict)
        self.closed = self.is_early_stop = False
        self.is_shared = target.is_shared
        self.clock: int | None = None  # the step of the last `on_step`, or the one before the start
        self._tags_of_threads: set[str] = set()
        self.known_tags: set[str] = set()  # tags that `add_scalar` has checked; empty it to be told of calls
        self.on_call: Callable[[], None] = lambda: None  # a writer calls this on its slow path
        self._began, self._error_finder = time.monotonic(), EndingErrorFinder()
        self.ranks = Ranks() if options.standalone else detect_ranks()
        self.target = target
        self.log: EventLog | None = None  # only the primary rank has one
        self.local_sink: Sink = NullSink()  # takes values that need no merge across ranks
        locator: Locator | None = target.script_folder
        self.may_be_lone_task = bool(self.ranks.rank) and may_be_a_lone_task()
        if self.may_be_lone_task:
            locator, self.ranks = LoneTask(self.directory, self.ranks.rank), Ranks()
        if self.ranks.rank == 0:
            self.local_sink = self.log = self._open_log(target, max_steps, observers, sums, locator)
        # Unlike `atexit`, this also runs when a child of `multiprocessing` ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)
        if self.log is not None and os.getpid() not in _pids_that_tell_of_exit:
            _pids_that_tell_of_exit.add(os.getpid())
            arguments = (self._error_finder, self._began, options.timeout_sec)
            multiprocessing.util.Finalize(None, _tell_of_exit, arguments, exitpriority=-1)

    def put(self, record: Scalars | Histograms | Encoded | Embedding | HparamsRecord) -> None:
        """Queue a record of a writer, whose step may be on any axis."""
        record.clock = self.clock
        if (
            self.is_shared
            and _first_threads.setdefault(os.getpid(), threading.get_ident()) != threading.get_ident()
        ):
            self._note_thread(record)
        self.local_sink.put(record)

    def _note_thread(self, record: Record) -> None:
        values = record.event.summary.value if isinstance(record, Encoded) else ()
        tags = {*getattr(record, "tags", ()), *(value.tag for value in values)} - self._tags_of_threads
        if tags and not getattr(record, "sub_run", ""):
            self._tags_of_threads |= tags
            self.local_sink.put(NoteRecord(ThreadNote(threading.current_thread().name, sorted(tags))))

    def flush(self, level: FlushLevel = FlushLevel.SYNCED) -> None:
        """Bring everything that was logged to `level`, waiting at most `timeout_sec` in all."""
        if not self.closed:
            deadline = time.monotonic() + self.options.timeout_sec
            self._before_flush(level, deadline)
            if self.log is not None:
                self.log.flush(level, max(0.0, deadline - time.monotonic()))

    def _before_flush(self, level: FlushLevel, deadline: float) -> None:
        """Wait for what is still on its way to the log."""

    def _before_close(self, ending: Ending) -> None:
        """End all that feeds the log."""

    def close(self, error: BaseException | None = None, *, at_exit: bool = False) -> None:
        """End the attempt, because of `error` if one is given. The log closes even after a Ctrl-C."""
        if self.closed:
            return
        at_exit = at_exit or is_exiting()
        error = error or self._error_finder.find(at_exit=at_exit)
        with ExitStack() as finally_:
            if error is not None:
                # torchrun ends all ranks within 0.1 s of one's death, too soon to record whose it was.
                finally_.enter_context(defer_sigterm())
            ending = _ending_by(error, self._began, self.options.timeout_sec)
            ending.at_exit = at_exit and not self._error_finder.knows_exit_code
            ending.is_early_stop = self.is_early_stop
            if self.log is not None:
                finally_.callback(self._close_log, self.log, ending)
            finally_.callback(self._before_close, ending)
            self.closed = True
            self.known_tags.clear()
            self._at_exit.cancel()
            if self.log is not None:
                self.log.abandon_devices_in(ending.patience_sec / 2)

    def _close_log(self, log: EventLog, ending: Ending) -> None:
        ended = "signalled" if ending.signal else "closed"
        stop = StopNote(ended, ending.cause, ending.last_step, ending.at_exit, ending.is_early_stop)
        # Under a hook the health monitor raises this alert, since it can tell which rank was first.
        if not self.target.is_told_of_saves and isinstance(ending.error, Exception) and not ending.signal:
            log.put_note(own_failure_alert(ending.error, log.end))
        log.close(stop, max(0.0, ending.deadline - time.monotonic()))

    def _open_log(
        self,
        target: LogTarget,
        max_steps: int | None,
        observers: Sequence[LogObserver],
        sums: SumSettings | None,
        locator: Locator | None,
    ) -> EventLog:
        options, present = self.options, open_attempt_in(target.directory)
        if present is not None and present.is_shared and target.start_step is not None:
            present.close()  # its writers join this one at their next call
        settings = RunSettings(
            target.start_step if options.ordered else None,
            self._start_note(target, max_steps),
            append=options.append,
            sync_every_sec=60 * options.flush_every_n_min,
            ordered=options.ordered,
            infers_start=target.infers_start,
            suffix=target.suffix,
            sums=sums,
            is_prompt=options.ordered and not target.is_told_of_saves,  # each unordered write makes a file
            is_shared=target.is_shared,
            joins_scalars=target.joins_scalars,
            origin=target.script_folder.path if target.script_folder else None,
        )
        if target.start_step is not None:
            check = StartStepCheck(target.start_step, target.covered, options.log_frequency, self.reporter)
            observers = [check, *observers]
        observers = [Provenance(), *observers]
        folder = target.script_folder
        log = EventLog(
            folder.log if folder else target.directory, settings, observers, self.reporter, locator
        )
        log.start()
        if options.ordered and (present is None or target.start_step is not None):
            self.local_sink = self.log = log  # another thread may join it from here on
            _attempts[os.getpid(), target.directory] = self
        log.request_flush(FlushLevel.WRITTEN, _OPEN_WAIT_SEC).wait()
        return log

    def _start_note(self, target: LogTarget, max_steps: int | None) -> StartNote:
        options, note = self.options, this_process()
        note.means_to_train = target.means_to_train or target.infers_start
        if options.csv and not options.ordered:
            self.reporter.warn("csv", "a log with ORDERED false has no CSV mirror; use `vissl-tb export`")
        note.csv = options.csv and options.ordered
        note.world_size, note.max_steps = self.ranks.world_size, max_steps
        note.counts_from_one, note.resumed_from = target.counts_from_one, target.resumed_from
        note.named_step, note.tells_saves = target.start_step, target.is_told_of_saves
        note.is_plain, note.user_id = not target.is_told_of_saves, os.getuid()
        note.tells_exit = options.append  # or the note would cost a file of its own
        note.parent = target.parent or parent_of_branch(options)
        if note.pid not in _pids_with_an_attempt:  # only a process's first attempt pays for its start-up
            note.startup_began_at = note.process_started_at
            _pids_with_an_attempt.add(note.pid)
        with suppress(InputError):
            job = scheduler_job()
            note.scheduler, note.job_id = job.scheduler, job.id
            note.restart = restart_of_this_job()
            note.rank = own_rank()
            if target.is_shared:  # a plain writer merges no ranks, but the job may have several
                note.world_size = detect_ranks().world_size
        if note.scheduler == "slurm":
            vars(note).update(slurm.facts_of_this_job())
        return note

    def _close_at_exit(self) -> None:
        self.close(at_exit=True)


def _ending_by(error: BaseException | None, began: float, timeout: float) -> Ending:
    signal = latest_signal(began) or signal_behind(error)
    if isinstance(error, SystemExit) and (signal or not error.code):
        error = None
    patience_sec = timeout if error is None else min(timeout, _WAIT_AFTER_ERROR_SEC)
    return Ending(error, signal, time.monotonic() + timeout, patience_sec)


def _tell_of_exit(error_finder: EndingErrorFinder, began: float, timeout: float) -> None:
    """Record how the process ends, in the logs that it has closed before."""
    ending = _ending_by(error_finder.find(at_exit=True), began, timeout)
    wait([in_background(partial(tell_of_exit, ending.cause))], ending.patience_sec)


_attempts: WeakValueDictionary[tuple[int, Path], Attempt] = WeakValueDictionary()
_joining_locks: "dict[int, threading.RLock]" = {}  # by process, as a forked child may inherit a held one


def joining_lock() -> "threading.RLock":
    """Return the lock under which plain writers join an attempt, begin one or end one."""
    return _joining_locks.setdefault(os.getpid(), threading.RLock())


def open_attempt_in(directory: Path) -> Attempt | None:
    """Return this process's open attempt in a folder.

    Writers join it, as TensorBoard follows only one file.
    """
    attempt = _attempts.get((os.getpid(), directory))
    return None if attempt is None or attempt.closed else attempt
