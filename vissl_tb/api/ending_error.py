"""Finds the exception that is ending a program, when its log is closed without being told of one.

That is so in `finally: hook.close()`, and when the log is only closed at the process's exit.
"""

import dis
import functools
import os
import re
import sys
import threading
from types import FrameType
from typing import NoReturn

# Programs end a loop with these, and then close in the `except` block.
_NO_FAILURE = re.compile(r"Stop|Prune|GeneratorExit")


class EndingErrorFinder:
    """Make this when logging begins. Exceptions from before that are not the reason for its end."""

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
