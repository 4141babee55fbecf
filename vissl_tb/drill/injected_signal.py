"""Makes a job send itself a real signal at a chosen step. `drill` and `demo` interrupt their jobs this way.

The library knows nothing of this. The job gets `inject/` on its `PYTHONPATH`, and the `sitecustomize`
there calls `install` once the job has imported the hook or the writer.
"""

import functools
import inspect
import json
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

VARIABLE = "VISSL_TB_INJECTED_SIGNAL"
_KILL_WAIT_SEC = 30  # from SIGTERM to SIGKILL; this is SLURM's default


class InjectedSignal(NamedTuple):
    """The process that writes a log under `folder` signals itself when it first logs at or after `step`.

    It makes the file `marker` first, so that this happens only once.
    """

    step: int
    signal_number: int
    folder: str
    marker: str

    def as_environment(self) -> dict[str, str]:
        """Return the variables to start the job with."""
        search_path = [str(Path(__file__).with_name("inject")), os.environ.get("PYTHONPATH")]
        return {VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(filter(None, search_path))}

    def send_if_due(self, step: int, log: Path) -> None:
        if step < self.step or not log.resolve().is_relative_to(self.folder) or os.path.exists(self.marker):
            return
        Path(self.marker).touch()
        if self.signal_number == signal.SIGTERM:  # as in a preemption, SIGKILL follows
            if getattr(signal.getsignal(signal.SIGTERM), "__name__", "") == "bypass":
                signal.raise_signal(signal.SIGKILL)  # submitit's handler does nothing, so waiting is no use
            timer = threading.Timer(_KILL_WAIT_SEC, os.kill, (os.getpid(), signal.SIGKILL))
            timer.daemon = True
            timer.start()
        signal.raise_signal(self.signal_number)


def install(module: ModuleType) -> None:
    """Wrap the logging methods in `api.hook` or `api.writer`, so that they send the signal when it is due."""
    injected = InjectedSignal(*json.loads(os.environ[VARIABLE]))
    if module.__name__.endswith(".hook"):
        hook = module.TensorboardHook
        hook.on_step = _wrap(hook.on_step, "step", injected)
        hook.log = _wrap(hook.log, "step", injected)
    else:
        module.LogWriter.add_scalar = _wrap(module.LogWriter.add_scalar, "global_step", injected)


def _wrap(method: Callable[..., None], step_argument: str, injected: InjectedSignal) -> Callable[..., None]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def log_and_signal(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if self._attempt is not None and self._attempt.log is not None:
            step = signature.bind(self, *args, **kwargs).arguments.get(step_argument) or 0
            injected.send_if_due(step, self._attempt.directory)

    return log_and_signal
