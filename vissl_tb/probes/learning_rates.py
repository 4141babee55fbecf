"""Writes the learning rate of each of the optimizer's parameter groups, as the optimizer has used it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from vissl_tb.common.records import Scalars
from vissl_tb.device.compiling import is_compiling
from vissl_tb.device.cuda import gpu
from vissl_tb.device.values import read_values
from vissl_tb.log.format.entries import LEARNING_RATE_TAG
from vissl_tb.probes.probe import Probe, ProbeContext, Step


class LearningRates(Probe):
    follows_written_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._optimizer = context.training.optimizer
        self.every = int(context.is_primary and self._optimizer is not None)

    def on_step(self, step: Step) -> None:
        for index, rate in enumerate(step.rates or rates_of(self._optimizer)):
            tag = rate_tag(index)
            if type(rate) is float:
                step.scalars[tag] = rate
            elif rate is not None:
                values = read_values((tag,), (rate,))
                self.context.local_sink.put(Scalars(step.number, step.wall_time, (tag,), values))


def rate_tag(group: int) -> str:
    return f"{LEARNING_RATE_TAG}_{group}" if group else LEARNING_RATE_TAG


def rates_of(optimizer: Any) -> list[Any]:
    """Return each group's rate. A tensor is copied, since a schedule changes it in place."""
    rates = []
    for group in optimizer.param_groups:  # a comprehension would be one more call at every step
        rate = group.get("lr")
        rates.append(
            rate if type(rate) is float or not isinstance(rate, torch.Tensor) else rate.detach().clone()
        )
    return rates


def has_final_gradients(optimizer: Any, closure: object) -> bool:
    """Return whether a step will use the gradients as they are. A fused optimizer unscales them by itself."""
    is_unscaled = getattr(optimizer, "grad_scale", None) is None
    return is_unscaled and closure is None and _first_gradient(optimizer) is not None


def _first_gradient(optimizer: Any) -> torch.Tensor | None:
    gradients = (it.grad for group in optimizer.param_groups for it in group["params"])
    return next((gradient for gradient in gradients if gradient is not None), None)


class OptimizerWatch:
    """Calls a function before each of the optimizer's steps, unless the loop calls `on_step` before those.

    Then the optimizer's first step gets the very gradients that the first `on_step` has seen. If a loss
    scaler has skipped a step, it gets new ones.
    """

    def __init__(self, optimizer: Any, before_step: Callable[[Any, object], None]) -> None:
        self.is_settled = False
        self._optimizer, self._before_step = optimizer, before_step
        self._seen: weakref.ref[torch.Tensor] | None = None
        self._handle = optimizer.register_step_pre_hook(self._pre_hook)

    def on_step(self) -> None:
        gradient = _first_gradient(self._optimizer)
        self._seen = None if gradient is None else weakref.ref(gradient)

    def close(self) -> None:
        self._handle.remove()

    def _pre_hook(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_compiling() or (gpu.is_built and gpu.is_capturing()):
            return
        if not self.is_settled:
            self.is_settled, seen = True, self._seen and self._seen()
            if seen is not None and seen is _first_gradient(optimizer):
                self._before_step = lambda optimizer, closure: None
        self._before_step(optimizer, args[1] if len(args) > 1 else kwargs.get("closure"))
