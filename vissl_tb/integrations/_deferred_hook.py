"""Starts a hook late, for frameworks that tell only late, or never, from which step they resume."""

import inspect
import multiprocessing.util
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from vissl_tb.api.framework_hook import FrameworkHook
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.device.cuda import UnreadableTensor
from vissl_tb.device.transfer import copy_to_host


class DeferredHook:
    """Holds logging calls until the hook can be started, and then makes them.

    If a trainer drives it (`is_driven`), the trainer's callback starts it. Otherwise the first call does:
    after the last step that a loaded state covers, or with no state wherever the log infers.
    """

    def __init__(self, hook: FrameworkHook) -> None:
        self.hook = hook
        self.is_driven = False
        self.is_started = False
        self.start_step: int | None = None
        self.counts = Counter[str]()  # of the steps on an adapter's other axes
        self._held: list[Callable[[], object]] = []
        self._next_step: int | None = None

    @property
    def writer(self) -> Any:
        """Return the hook's writer, or before the start a stand-in that holds its calls."""
        return self.hook.writer if self.is_started else _HoldingWriter(self)

    def start(self, start_step: int | None, **training: Any) -> None:
        if not self.is_started:
            self.hook.on_start(start_step, **training)
            self.start_step = start_step
            self._release()

    def call(self, step: int | None, call: Callable[[], object]) -> None:
        """Make a call that logs at `step`, or hold it if the hook cannot be started yet."""
        if not self.is_started and not self.is_driven:
            if self._next_step is not None:
                self.start(self._next_step)
            elif step is not None:
                self.hook.start_and_infer()
                self.start_step = None
                self._release()
        if self.is_started:
            call()
            return
        self._held.append(call)
        if len(self._held) == 1:  # Fabric never finalizes a logger
            multiprocessing.util.Finalize(None, _close_if_holding, [weakref.ref(self)], exitpriority=1)

    def log(self, step: int | None, metrics: Mapping[str, Any]) -> None:
        """Log rank 0's own metrics. Those with no step are not held, or they would pile up."""
        metrics = metrics if self.is_started else _snapshot(metrics)
        self.call(step, partial(self.hook.log, step or 0, metrics, reduce=None))
        if not self.is_driven:
            self.release_held()

    def log_hparams(self, mapping: Mapping[Any, Any], metrics: Iterable[str] = ()) -> None:
        self.hook.log_hparams(mapping, metrics)
        if mapping:  # the hook holds them itself, but must be started even if nothing follows
            self.call(None, lambda: None)

    def state_dict(self) -> dict[str, str]:
        """Flush, and return the hook's state together with the step at which to resume."""
        state = self.hook.state_dict()
        end = self.hook.log_end if self.is_started else None
        return {**state, "next_step": str(max(self._next_step or 0, 0 if end is None else end + 1))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_started:
            self.close()
        self.hook.load_state_dict(state)
        self._next_step = int(state["next_step"])

    def release_held(self) -> None:
        """Start the hook without superseding anything, if calls are waiting for it."""
        if self._held:
            self.start(None)

    def close(self, error: BaseException | None = None) -> None:
        self.release_held()
        self.hook.__exit__(None, error, None)
        if self.is_started and self.hook.log_end is not None and not self.is_driven:
            self._next_step = self.hook.log_end + 1  # so that more calls go on from here
        self.is_started = self.is_driven = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_started": False, "_held": []}

    def _release(self) -> None:
        self.is_started = True
        held, self._held = self._held, []
        reporter = WarningReporter()
        for call in held:
            # Its caller is long gone, so raising would blame an unrelated call and lose the later ones.
            with reporter.warn_on_error("a logging call from before the start"):
                call()


def _snapshot(value: Any) -> Any:
    """Copy the arguments of a held call, since the program may reuse its tensors. They also leave the GPU."""
    if isinstance(value, torch.Tensor):
        with suppress(UnreadableTensor):  # the call itself will warn
            return copy_to_host(value).clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _snapshot(child) for key, child in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def _close_if_holding(reference: "weakref.ref[DeferredHook]") -> None:
    if (deferred := reference()) is not None and deferred._held:
        deferred.close()


class _HoldingWriter:
    """Has the methods of a `SummaryWriter`, and passes each call to a `DeferredHook`."""

    def __init__(self, owner: DeferredHook) -> None:
        self.log_dir = str(owner.hook.log_dir)
        self._owner = owner

    def get_logdir(self) -> str:
        return self.log_dir

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or not hasattr(SummaryWriter, name):
            raise AttributeError(name)
        signature, owner = inspect.signature(getattr(SummaryWriter, name)), self._owner

        def call(*args: Any, **kwargs: Any) -> None:
            step = signature.bind(None, *args, **kwargs).arguments.get("global_step")
            if not owner.is_started and name != "add_graph":  # its input must stay on the model's device
                args, kwargs = _snapshot(args), _snapshot(kwargs)
            owner.call(step, lambda: getattr(owner.hook.writer, name)(*args, **kwargs))
            if name in ("flush", "close") and not owner.is_driven:
                owner.release_held()

        return call
