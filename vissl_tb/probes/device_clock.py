"""Times work on the device that trains. The CPU runs ahead of a GPU, so its own clock would not do."""

import time
from typing import Any

import torch
from torch import nn

from vissl_tb.device.cuda import gpu

Mark = Any  # the host's time as a float, or an event in a GPU's stream


class DeviceClock:
    """Makes marks in time: events in the GPU's stream, or readings of the CPU's clock if there is no GPU."""

    def __init__(self, model: nn.Module | None, optimizer: Any) -> None:
        # One parameter, which shows where the model is. It may be moved to a GPU after `on_start`.
        self._parameter = _first_parameter(model, optimizer) if gpu.is_built else None
        self._device: torch.device | None = None

    @property
    def device(self) -> torch.device | None:
        """Return the model's GPU, or else the one that the program has used, if any."""
        if self._device is None and gpu.is_built:
            on_gpu = (
                isinstance(self._parameter, torch.Tensor) and self._parameter.device.type == gpu.device_type
            )
            self._device = self._parameter.device if on_gpu else gpu.current_device()  # type: ignore[union-attr]
        return self._device

    def mark(self) -> Mark:
        if not gpu.is_built or (device := self.device) is None:
            return time.perf_counter()
        return gpu.timed_event(device)

    def close(self) -> None:
        self._parameter = None


def has_passed(mark: Mark) -> bool:
    """Return whether the device has reached this mark, without waiting for it."""
    return type(mark) is float or bool(mark.query())


def seconds_between(first: Mark, second: Mark) -> float | None:
    """Return the time between two passed marks, or None if the program began to use a GPU in between."""
    if type(first) is float:
        return second - first if type(second) is float else None
    return float(first.elapsed_time(second)) / 1000


def _first_parameter(model: nn.Module | None, optimizer: Any) -> Any:
    if model is not None:
        return next(model.parameters(), None)
    if optimizer is not None and optimizer.param_groups:
        return next(iter(optimizer.param_groups[0].get("params", ())), None)
    return None
