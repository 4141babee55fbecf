"""The `Memory/` tags, from the allocator's own counters, which take no sync."""

import torch

from vissl_tb.core.records import Scalars
from vissl_tb.probes.probe import Context, Probe, Step

_TAGS = (
    "Memory/Peak_GPU_Memory_allocated_MiB",
    "Memory/Peak_GPU_Memory_reserved_MiB",
    "Memory/Current_GPU_Memory_reserved_MiB",
)
_MIB = 1 << 20


class Memory(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.every = context.options.log_frequency * context.is_primary

    def on_step(self, step: Step) -> None:
        if torch.cuda.is_initialized() and (stats := torch.cuda.memory_stats_as_nested_dict()):
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            values = [allocated["peak"] / _MIB, reserved["peak"] / _MIB, reserved["current"] / _MIB]
            self.context.own.put(Scalars(step.number, step.wall_time, _TAGS, values))
