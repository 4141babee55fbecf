"""Keeping a scheduler's signals from a trainer's children: a data loader fails if its worker dies."""

import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterable


class ChildShield:
    """While it has `signals`, a forked child of `multiprocessing` ignores them, but TERM from its parent."""

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        self.signals = tuple(signals)
        multiprocessing.util.register_after_fork(self, ChildShield._enter_child)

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
