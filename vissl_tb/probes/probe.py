"""Defines a probe, which measures some built-in tags at each step, and its clock on the training's device."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

from vissl_tb.common.records import Sink
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.config.options import Options
from vissl_tb.device.cuda import TIMED_EVENTS, gpu
from vissl_tb.device.values import Number
from vissl_tb.health.status import TrainingStatus
from vissl_tb.merge.exchange import Exchange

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


@dataclass(frozen=True)
class TrainingSetup:
    """The arguments of `on_start`."""

    start_step: int | None
    model: nn.Module | None = None
    optimizer: Any = None
    max_steps: int | None = None


@dataclass(frozen=True)
class ProbeContext:
    """What a probe works with.

    `local_sink` takes what rank 0 measures by itself. `merge_sink` takes each rank's `RankScalars`.
    """

    options: Options
    training: TrainingSetup
    is_primary: bool
    local_sink: Sink
    merge_sink: Sink
    reporter: WarningReporter
    clock: DeviceClock
    status: TrainingStatus
    exchange: Exchange | None = None

    @property
    def is_reporting(self) -> bool:
        """Return whether this rank's values reach the log, directly or through rank 0."""
        return self.is_primary or self.exchange is not None


@dataclass(slots=True)
class Step:
    """One call of `on_step`, with this rank's amounts.

    On rank 0, a probe may put floats into `scalars`, by tag. That is cheaper than a record of its own.
    """

    number: int
    wall_time: float
    images: Number | None
    tokens: Number | None
    flops: Number | None
    is_written: bool  # by `log_frequency`, or as the last step
    scalars: dict[str, float]
    is_new: bool = True  # False for a step's further calls
    rates: list[Any] | None = None  # as the optimizer has used them
    backward: "Backward | None" = None  # if its gradients were measured before


@dataclass(frozen=True)
class Backward:
    """One call of `on_backward`, and what an adapter knows about the gradients at that moment."""

    number: int
    loss_scale: torch.Tensor | None = None  # the gradients are still multiplied by this
    why_no_norms: str = ""  # if they may not be the unscaled and unclipped ones
    has_learning_rates: bool = True  # False if the framework sets this step's only later


class Probe:
    """The base of all probes. It runs on the training thread, and must not wait for a GPU, a disk or a rank.

    Set `every` to have `on_step` called at its multiples. It stays 0 if the probe has nothing to do here.
    """

    every = 0
    follows_written_steps = False  # it is called at the steps that `on_step` writes, whatever `every` is
    counts_calls = False  # it is also called for a step's further calls
    measures_gradients = False

    def __init__(self, context: ProbeContext) -> None:
        self.context = context

    def on_backward(self, backward: Backward) -> None:
        """Measure what clipping or the optimizer would change. It is optional, and comes before `on_step`."""

    def on_step(self, step: Step) -> None:
        """Measure, and put the results into a sink."""

    def on_epoch_end(self, step: int) -> None:
        """Called after an epoch's last step, but only under a framework adapter."""

    def first_pending_step(self, step: int) -> int | None:
        """Return the earliest step whose measurement is not ready yet, or None.

        GPU timings arrive a few steps late, and rank 0 must not finish such a step without them.
        """
        return None

    def emit_ready(self) -> bool:
        """Put the measurements that have become ready, and return whether none is left."""
        return True

    def close(self) -> None:
        """Let go of hooks and tensors."""
