"""What a probe is, and what it is given."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from vissl_tb.common.records import Sink, Tags
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.config.options import Options
from vissl_tb.device.values import Number
from vissl_tb.health.status import TrainingStatus
from vissl_tb.merge.exchange import Exchange
from vissl_tb.probes.device_clock import DeviceClock


@dataclass(frozen=True)
class TrainingSetup:
    """What `on_start` was told."""

    start_step: int | None
    model: nn.Module | None = None
    optimizer: Any = None
    max_steps: int | None = None


@dataclass(frozen=True)
class ProbeContext:
    """`own` takes what the primary rank measures alone, and `merged` every rank's `RankScalars`."""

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
        """Whether this rank's shares go anywhere."""
        return self.is_primary or self.exchange is not None


@dataclass(slots=True)
class Step:
    """One call of `on_step`. The amounts are this rank's.

    On the primary rank, a probe may add floats to `tags` and `values`, which spares it a record.
    """

    number: int
    wall_time: float
    images: Number | None
    tokens: Number | None
    flops: Number | None
    tags: Tags = ()
    values: tuple[float, ...] = ()


class Probe:
    """Measures one thing, on the training thread. It must not wait for a device, a disk or a rank.

    `on_step` is called at the multiples of `every`, which is 0 for a probe that has nothing to do here.
    """

    every = 0

    def __init__(self, context: ProbeContext) -> None:
        self.context = context

    def on_step(self, step: Step) -> None:
        pass

    def on_epoch_end(self, step: int) -> None:
        """Only frameworks know about epochs."""

    def first_pending_step(self, step: int) -> int | None:
        """After this step: the first one for which it may still put a share, in the lane `LATE`."""
        return None

    def emit_ready(self) -> bool:
        """Put what has become known since, and say whether that was all. A flush asks until it is."""
        return True

    def close(self) -> None:
        pass
