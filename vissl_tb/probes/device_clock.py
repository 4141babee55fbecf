"""Time as the training's device sees it. The host runs ahead of a GPU, so its clock does not time a step."""

import time
from typing import Any

import torch
from torch import nn

from vissl_tb.device.cuda import gpu

Mark = Any  # the host's time as a float, or an event in a GPU's stream


class DeviceClock:
    def __init__(self, model: nn.Module | None, optimizer: Any) -> None:
        groups = optimizer.param_groups[:1] if optimizer is not None else []
        parameters = (
            model.parameters() if model is not None else (it for g in groups for it in g.get("params", ()))
        )
        self._witness = next(parameters, None) if gpu.is_built else None
        self._device: torch.device | None = None

    @property
    def device(self) -> torch.device | None:
        """The model's GPU, or else the one that the program has used, if any."""
        if self._device is None and gpu.is_built:
            on_gpu = isinstance(self._witness, torch.Tensor) and self._witness.device.type == gpu.device_type
            self._device = self._witness.device if on_gpu else gpu.current_device()  # type: ignore[union-attr]
        return self._device

    def mark(self) -> Mark:
        if not gpu.is_built or (device := self.device) is None:
            return time.perf_counter()
        return gpu.timed_event(device)

    def close(self) -> None:
        self._witness = None


def has_passed(mark: Mark) -> bool:
    return type(mark) is float or bool(mark.query())


def seconds_between(first: Mark, second: Mark) -> float | None:
    """Both have passed. None if the program began to use its GPU in between."""
    if type(first) is float:
        return second - first if type(second) is float else None
    return float(first.elapsed_time(second)) / 1000
