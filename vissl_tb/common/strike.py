"""The real signal that `drill` and `demo` have a job send itself at a chosen step."""

import functools
import inspect
import json
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

STRIKE_VARIABLE = "VISSL_TB_STRIKE"
_KILL_WAIT_SEC = 30  # SLURM's default


class Strike(NamedTuple):
    """The process that writes a log under `folder` signals itself when it first logs at or after `step`.

    It makes the file `marker`, so that this happens once. No other program is touched.
    """

    step: int
    signal_number: int
    folder: str
    marker: str

    def as_environment(self) -> dict[str, str]:
        return {STRIKE_VARIABLE: json.dumps(self)}

    def after_logging(self, step: int, log: Path) -> None:
        if step < self.step or not log.resolve().is_relative_to(self.folder) or os.path.exists(self.marker):
            return
        Path(self.marker).touch()
        if self.signal_number == signal.SIGTERM:  # as in a preemption, KILL follows
            if getattr(signal.getsignal(signal.SIGTERM), "__name__", "") == "bypass":
                signal.raise_signal(signal.SIGKILL)  # submitit's handler does nothing, so why wait
            timer = threading.Timer(_KILL_WAIT_SEC, os.kill, (os.getpid(), signal.SIGKILL))
            timer.daemon = True
            timer.start()
        signal.raise_signal(self.signal_number)


def arm(owner: type, log_of: Callable[[Any], Path | None], **step_arguments: str) -> None:
    """If a drill has started this program, these methods of `owner` may strike. Else nothing changes."""
    if STRIKE_VARIABLE in os.environ:
        strike = Strike(*json.loads(os.environ[STRIKE_VARIABLE]))
        for name, argument in step_arguments.items():
            setattr(owner, name, _striking(getattr(owner, name), argument, strike, log_of))


def _striking(
    method: Callable[..., None], argument: str, strike: Strike, log_of: Callable[[Any], Path | None]
) -> Callable[..., None]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def striking(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if (log := log_of(self)) is not None:
            strike.after_logging(signature.bind(self, *args, **kwargs).arguments.get(argument) or 0, log)

    return striking
