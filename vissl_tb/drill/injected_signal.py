"""Makes a job send itself a real signal at a chosen step. `drill` and `demo` interrupt their jobs this way.

The library knows nothing of this. The `sitecustomize` in `injection/boot/` calls `install` once the job
has imported the hook or a writer.
"""

import functools
import inspect
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from vissl_tb.injection import SIGNAL_VARIABLE, boot_variables

_LAST_WRITE_SEC = 0.1  # a toy script saves in no time, and would outrun the writer thread as no real one does
_KILL_WAIT_SEC = 30  # from SIGTERM to SIGKILL; this is SLURM's default


class InjectedSignal(NamedTuple):
    """The process that writes a log under `folder` signals itself when it first logs at or after `step`.

    With `tag`, a writer's other tags do not count, since they may be on other axes. The process makes the
    file `marker` first, so that this happens only once.
    """

    step: int
    signal_number: int
    folder: str
    marker: str
    tag: str | None = None

    def as_environment(self) -> dict[str, str]:
        """Return the variables to start the job with."""
        return {SIGNAL_VARIABLE: json.dumps(self), **boot_variables()}

    def send_if_due(self, step: int, log: Path, tag: str | None = None) -> None:
        if None not in (tag, self.tag) and tag != self.tag:
            return
        if step < self.step or not log.resolve().is_relative_to(self.folder) or os.path.exists(self.marker):
            return
        Path(self.marker).touch()
        time.sleep(_LAST_WRITE_SEC)
        if self.signal_number == signal.SIGTERM:  # as in a preemption, SIGKILL follows
            if getattr(signal.getsignal(signal.SIGTERM), "__name__", "") == "bypass":
                signal.raise_signal(signal.SIGKILL)  # submitit's handler does nothing, so waiting is no use
            timer = threading.Timer(_KILL_WAIT_SEC, os.kill, (os.getpid(), signal.SIGKILL))
            timer.daemon = True
            timer.start()
        signal.raise_signal(self.signal_number)


def install(module: ModuleType) -> None:
    """Wrap the logging methods of one of our modules, so that they send the signal when it is due."""
    injected = InjectedSignal(*json.loads(os.environ[SIGNAL_VARIABLE]))
    if module.__name__.endswith(".hook"):
        hook = module.TensorboardHook
        hook.on_step = _wrap(hook.on_step, "step", injected)
        hook.log = _wrap(hook.log, "step", injected)
    elif module.__name__.endswith(".writer"):
        module.LogWriter.add_scalar = _wrap(module.LogWriter.add_scalar, "global_step", injected)
    else:
        _wrap_event_file_writer(module.EventFileWriter, injected)


def _wrap_event_file_writer(writer_class: Any, injected: InjectedSignal) -> None:
    add_event = writer_class.add_event

    def add_and_signal(self: Any, event: Any) -> None:
        add_event(self, event)
        self.known_tags.clear()  # so that every call comes this way
        for value in event.summary.value:
            injected.send_if_due(event.step, self.attempt().log.directory, value.tag)

    writer_class.add_event = add_and_signal


def _wrap(method: Callable[..., None], step_argument: str, injected: InjectedSignal) -> Callable[..., None]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def log_and_signal(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if self._attempt is not None and self._attempt.log is not None:
            arguments = signature.bind(self, *args, **kwargs).arguments
            injected.send_if_due(
                arguments.get(step_argument) or 0, self._attempt.log.directory, arguments.get("tag")
            )

    return log_and_signal
