"""Times work on the device that trains. The CPU runs ahead of a GPU, so its own clock would not do."""

import time
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

from vissl_tb.device.cuda import TIMED_EVENTS, gpu

Mark = Any  # the host's time as a float, an event in a GPU's stream, or None for unknown


class DeviceClock:
    """Makes marks in time: events in the GPU's stream, or readings of the CPU's clock if there is no GPU."""

    def __init__(self, model: nn.Module | None, optimizer: Any) -> None:
        # One parameter, which shows where the model is. It may be moved to a GPU after `on_start`.
        self._parameter = _first_parameter(model, optimizer) if gpu.is_built else None
        self._device: torch.device | None = None
        self._is_closed = False

    @property
    def device(self) -> torch.device | None:
        """Return the model's GPU, or else the one that the program has used, if any."""
        if self._device is None and gpu.is_built and not self._is_closed:
            on_gpu = (
                isinstance(self._parameter, torch.Tensor)
                and self._parameter.device.type == gpu.device_type
                and not is_fake(self._parameter)
            )
            self._device = self._parameter.device if on_gpu else gpu.current_device()  # type: ignore[union-attr]
        return self._device

    def mark(self) -> Mark:
        """Return the present time, or None if the device's time cannot be had."""
        if not gpu.is_built or (device := self.device) is None:
            return time.perf_counter()
        if not TIMED_EVENTS.is_on or gpu.is_capturing():
            return None
        try:
            return gpu.timed_event(device)
        except Exception as error:
            TIMED_EVENTS.turn_off(error)
            return None

    def close(self) -> None:
        self._parameter, self._device, self._is_closed = None, None, True


def has_passed(mark: Mark) -> bool:
    """Return whether there is no more waiting for this mark. This itself never waits."""
    if mark is None or type(mark) is float or not TIMED_EVENTS.is_on:
        return True
    try:
        return bool(mark.query())
    except Exception as error:
        TIMED_EVENTS.turn_off(error)
        return True


def seconds_between(first: Mark, second: Mark) -> float | None:
    """Return the time between two passed marks, or None if they are not both on one working clock."""
    if type(first) is float:
        return second - first if type(second) is float else None
    if first is None or second is None or not TIMED_EVENTS.is_on:
        return None
    try:
        return float(first.elapsed_time(second)) / 1000
    except Exception as error:
        TIMED_EVENTS.turn_off(error)
        return None


def _first_parameter(model: nn.Module | None, optimizer: Any) -> Any:
    if model is not None:
        return next(model.parameters(), None)
    if optimizer is not None and optimizer.param_groups:
        return next(iter(optimizer.param_groups[0].get("params", ())), None)
    return None
