"""Writes the `Memory/` tags. They come from the CUDA allocator's own counters, which need no sync."""

from vissl_tb.common.records import RankScalars, Reduction
from vissl_tb.device.cuda import gpu
from vissl_tb.probes.probe import Probe, ProbeContext, Step

_MEMORY_TAGS = (
    "Memory/Peak_GPU_Memory_allocated_MiB",
    "Memory/Peak_GPU_Memory_reserved_MiB",
    "Memory/Current_GPU_Memory_reserved_MiB",
)
_RETRIES = ("Memory/Allocator_retries",)
_MIB = 1 << 20


class Memory(Probe):
    """Reports this rank's GPU memory. The log gets the fullest rank's sizes, and the sum of all retries."""

    follows_written_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        if gpu.is_built and context.is_reporting:
            self.every = context.options.log_frequency

    def on_step(self, step: Step) -> None:
        if (device := self.context.clock.device) is None:
            return
        status = self.context.status
        status.gpu_uuid = status.gpu_uuid or gpu.uuid(device)  # for the monitor, which must not call CUDA
        if stats := gpu.memory_stats(device):
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            sizes = (allocated["peak"] / _MIB, reserved["peak"] / _MIB, reserved["current"] / _MIB)
            put, retries = self.context.merge_sink.put, (float(stats["num_alloc_retries"]),)
            put(RankScalars(step.number, step.wall_time, _MEMORY_TAGS, sizes, reduction=Reduction.MAX))
            put(RankScalars(step.number, step.wall_time, _RETRIES, retries, reduction=Reduction.SUM))
