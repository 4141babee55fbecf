"""Running an entry point so that it gets a real signal at a chosen step, for `drill` and `demo`."""

import functools
import inspect
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_KILL_WAIT_SEC = 30  # SLURM's default


@dataclass(frozen=True)
class Strike:
    """Rank 0 signals itself when it first logs at or after `step`, and leaves `marker` to say so."""

    step: int
    signal_number: int
    marker: Path

    def arm(self) -> None:
        from vissl_tb.hook import TensorboardHook
        from vissl_tb.writer import LogWriter

        if os.environ["RANK"] == "0" and not self.marker.exists():
            self._watch(TensorboardHook, "on_step", "step")
            self._watch(TensorboardHook, "log", "step")
            self._watch(LogWriter, "add_scalar", "global_step")

    def _watch(self, owner: type, name: str, step_argument: str) -> None:
        method = getattr(owner, name)
        signature = inspect.signature(method)

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> None:
            method(*args, **kwargs)
            step = signature.bind(*args, **kwargs).arguments.get(step_argument) or 0
            if step >= self.step and not self.marker.exists():
                self.marker.touch()
                self._strike()

        setattr(owner, name, watched)

    def _strike(self) -> None:
        if self.signal_number == signal.SIGTERM:  # as in a preemption, KILL follows
            if getattr(signal.getsignal(signal.SIGTERM), "__name__", "") == "bypass":
                signal.raise_signal(signal.SIGKILL)  # submitit's handler does nothing, so why wait
            timer = threading.Timer(_KILL_WAIT_SEC, os.kill, (os.getpid(), signal.SIGKILL))
            timer.daemon = True
            timer.start()
        signal.raise_signal(self.signal_number)


@dataclass(frozen=True)
class Interrupted:
    """An entry point that gets the strike."""

    function: Callable[[Any], Any]
    strike: Strike

    def __call__(self, cfg: Any) -> Any:
        self.strike.arm()
        return self.function(cfg)
