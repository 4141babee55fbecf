"""Keeping a scheduler's signals from a trainer's children: a data loader fails if its worker dies."""

import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ChildSignalFilter:
    """While it has `signals`, a forked child of `multiprocessing` ignores them, but TERM from its parent."""

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        self.signals = tuple(signals)
        multiprocessing.util.register_after_fork(self, ChildSignalFilter._enter_child)

    def _enter_child(self) -> None:
        for number in set(self.signals) - {signal.SIGTERM}:
            signal.signal(number, lambda *_: None)  # a program that the child starts would inherit SIG_IGN
        if signal.SIGTERM not in self.signals:
            return
        if not hasattr(signal, "sigwaitinfo"):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        else:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_exit_when_parent_says, daemon=True).start()


def _exit_when_parent_says() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (os.getppid(), os.getpid()):
        pass
    os._exit(0)


def signal_behind(error: BaseException | None) -> str | None:
    """Lightning answers TERM with a `SystemExit` that has no code, as if all were well."""
    if isinstance(error, KeyboardInterrupt):
        return "SIGINT"
    return "SIGTERM" if isinstance(error, SystemExit) and type(error).__name__ == "SIGTERMException" else None


@contextmanager
def defer_sigterm() -> Iterator[None]:
    """If TERM would end the process at once, it does so at the end of the block."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    received = []
    signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def end_on_term() -> None:
    """As on Ctrl-C, so that what was started is ended too."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)
