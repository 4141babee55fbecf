"""Installs and restores signal handlers. No other module does, so this table is complete.

When                              Signals                 What happens
In a rank that `launch` started   USR2                    The job requeues itself, unless it has a guard
In a rank that runs a command     TERM, INT, USR1, USR2   They are noted, and the rank waits for the command
Inside a `PreemptionGuard`        TERM, USR1, USR2, ...   They are noted, and `should_stop` reports them
In workers started under either   The same                They are ignored, but for a TERM from the parent
In a Lightning fit with no guard  Its requeue signal      It is put off until the step's end
While closing after an error      TERM                    It is put off until the log is closed
In a command that runs a job      TERM, HUP               They act like Ctrl-C, so the job is ended too
"""

import functools
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import WeakSet

Handler = Callable[[int, FrameType | None], object]
SavedHandlers = dict[signal.Signals, Any]

_lasting_filters: list["ChildSignalFilter"] = []  # `multiprocessing` holds them only weakly
_filters: "WeakSet[ChildSignalFilter]" = WeakSet()
_ever_blocked: set[signal.Signals] = set()


def install_handler(numbers: Iterable[signal.Signals], handler: Handler | signal.Handlers) -> SavedHandlers:
    """Handle these signals from now on, and return the earlier handlers for `restore_handlers`."""
    return {number: signal.signal(number, handler) for number in numbers}


def restore_handlers(saved: SavedHandlers) -> None:
    for number, handler in saved.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: it was set from C


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """Ignore SIGINT in the block. Processes that are started in it go on ignoring it."""
    saved = install_handler([signal.SIGINT], signal.SIG_IGN)
    try:
        yield
    finally:
        restore_handlers(saved)


@contextmanager
def defer_sigterm() -> Iterator[None]:
    """If SIGTERM would end the process at once, let it do so only at the end of the block."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    received = []
    saved = install_handler([signal.SIGTERM], lambda number, frame: received.append(number))
    try:
        yield
    finally:
        restore_handlers(saved)
        if received:
            signal.raise_signal(signal.SIGTERM)


def treat_term_as_ctrl_c() -> None:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, so that a command also ends the job that it runs."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)


def time_limit_warning() -> signal.Signals:
    """Return the signal that submitit has SLURM send before a job's time limit."""
    return signal.Signals["SIG" + (os.environ.get("SUBMITIT_PREEMPT_SIGNAL") or "USR2").removeprefix("SIG")]


def set_up_launched_rank(on_time_limit_warning: Handler) -> None:
    """Replace submitit's handlers in a rank that `launch` has started."""
    signal.signal(time_limit_warning(), on_time_limit_warning)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it was inherited as ignored
    _lasting_filters.append(ChildSignalFilter([signal.SIGTERM]))  # for workers forked before any guard


def outlive_child(pass_on: Callable[[int], None]) -> set[int]:
    """Survive the signals that are meant for a launched command. Return a set that gets their numbers."""
    received: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        received.add(number)
        pass_on(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, note)
    return received


def signal_behind(error: BaseException | None) -> str | None:
    """Return the name of the signal that raised this exception, or None if none did."""
    if isinstance(error, KeyboardInterrupt):
        return "SIGINT"
    # Lightning answers SIGTERM with a `SystemExit` that has no code, as if all were well.
    return "SIGTERM" if isinstance(error, SystemExit) and type(error).__name__ == "SIGTERMException" else None


class ChildSignalFilter:
    """Makes the children of `multiprocessing` ignore `signals`, except for SIGTERM from their parent.

    A scheduler signals every process of a job. If a data loader's worker died of that, the loader would
    raise before the trainer could save. Empty `signals` to turn the filter off.
    """

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        self.signals = tuple(signals)
        multiprocessing.util.register_after_fork(self, ChildSignalFilter._enter_child)
        # Under `spawn` and `forkserver`, each child unpickles this dict of its parent's.
        multiprocessing.current_process()._config["vissl_tb"] = _FilterInChild()  # type: ignore[attr-defined]
        _filters.add(self)
        _start_children_with_signals_blocked()

    def _enter_child(self) -> None:
        # Not SIG_IGN, which a program that the child starts would inherit.
        install_handler(set(self.signals) - {signal.SIGTERM}, lambda number, frame: None)
        if signal.SIGTERM not in self.signals:
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
            # It must be blocked, since a data loader's worker replaces any handler with a deadly one.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_pass_on_term_from_parent, name="vissl_tb signals", daemon=True).start()
            _unblock_term_in_descendants()


def _filtered_signals() -> set[signal.Signals]:
    return {number for it in _filters for number in it.signals}


class _FilterInChild:
    """Is unpickled as a call of `_enter_started_child`."""

    def __reduce__(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        return _enter_started_child, (_filtered_signals(), _ever_blocked)


def _enter_started_child(filtered: set[signal.Signals], blocked: set[signal.Signals]) -> None:
    if filtered:
        _lasting_filters.append(child_filter := ChildSignalFilter(filtered))
        child_filter._enter_child()
    stays_blocked = filtered & {signal.SIGTERM} if hasattr(signal, "sigwaitinfo") else set()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked - stays_blocked)


@functools.cache
def _start_children_with_signals_blocked() -> None:
    """Protect a new interpreter while it imports, and the fork server, whose workers would follow it."""
    start = multiprocessing.util.spawnv_passfds

    def start_blocked(*args: Any) -> int:
        _ever_blocked.update(filtered := _filtered_signals())
        before = signal.pthread_sigmask(signal.SIG_BLOCK, filtered)
        try:
            return start(*args)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    multiprocessing.util.spawnv_passfds = start_blocked  # type: ignore[assignment]


def unprotected_workers() -> list[int]:
    """Return the ids of running worker processes that were started with no filter."""
    if _lasting_filters:
        return []
    return [child.pid or 0 for child in multiprocessing.active_children() if child.daemon]


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _pass_on_term_from_parent() -> None:
    while True:
        sender, parent = signal.sigwaitinfo({signal.SIGTERM}).si_pid, multiprocessing.parent_process()
        if sender not in (os.getppid(), os.getpid(), parent and parent.pid):
            continue
        if _is_loader_worker():
            os._exit(0)  # as torch's own handler does, so that the loader reports no error
        with _term_unblocked():
            signal.raise_signal(signal.SIGTERM)  # it dies of this, unless it has a handler of its own


@contextmanager
def _term_unblocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _unblock_term_in_descendants() -> None:
    """Let the programs that this child starts be terminated. They would inherit its blocked SIGTERM."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        if _is_loader_worker() and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, frame: None)  # for the instant that follows
        with _term_unblocked():
            start(*args, **kwargs)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM}))


def restore_default_dispositions() -> None:
    """Stop ignoring the signals that Python ignores at its start, which an `exec` would pass on."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
