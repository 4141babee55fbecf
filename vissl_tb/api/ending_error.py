"""Finds the exception that is ending a program, when its log is closed without being told of one.

That is so in `finally: hook.close()`, and when the log is only closed at the process's exit.
"""

import re
import sys
import threading

# Programs end a loop with these, and then close in the `except` block.
_NO_FAILURE = re.compile(r"Stop|Prune|GeneratorExit")


class EndingErrorFinder:
    """Make this when logging begins. Exceptions from before that are not the reason for its end."""

    def __init__(self) -> None:
        # By type and id, since holding an exception would keep its frames' tensors alive.
        self._earlier = {(type(it), id(it)) for it in (sys.exc_info()[1], getattr(sys, "last_value", None))}

    def find(self, *, at_exit: bool) -> BaseException | None:
        error = error_in_flight()
        if error is None and at_exit and not hasattr(sys, "ps1"):  # a prompt outlives its errors
            error = getattr(sys, "last_value", None)
        return None if (type(error), id(error)) in self._earlier else error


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
