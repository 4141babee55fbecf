"""Writes the `Speed/` and `Memory/` tags of whole steps: their time, throughput, ETA, MFU and GPU memory."""

import re
import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vissl_tb.common.records import CompletionRule, RankScalars, Reduction, Scalars, Tags
from vissl_tb.device.cuda import gpu
from vissl_tb.device.values import Number, read_values
from vissl_tb.probes.probe import Mark, Probe, ProbeContext, Step, has_passed, seconds_between

_MEMORY_TAGS = (
    "Memory/Peak_GPU_Memory_allocated_MiB",
    "Memory/Peak_GPU_Memory_reserved_MiB",
    "Memory/Current_GPU_Memory_reserved_MiB",
)
_RETRIES = ("Memory/Allocator_retries",)
_MIB = 1 << 20


@dataclass(slots=True)
class _Interval:
    """The steps from one logged step to the next, and the sums of their amounts."""

    begin: Mark
    end: Mark = None
    last: Step | None = None
    steps: int = 0
    images: Number | None = None
    tokens: Number | None = None
    flops: Number | None = None


class Speed(Probe):
    """Times each interval on the device. On a GPU, its tags are put in a later call, once it has ended."""

    counts_calls = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.every = int(context.is_reporting)
        self._max_steps = context.training.max_steps
        self._open = _Interval(context.clock.mark())
        self._ended: deque[_Interval] = deque()
        self._timed_steps, self._timed_seconds = 0, 0.0  # in the program's own steps, which may be tokens
        start_step = context.training.start_step
        self._timed_until = None if start_step is None else start_step - 1

    def on_step(self, step: Step) -> None:
        interval = self._open
        interval.steps += step.is_new
        # Adding to a float makes a new tensor, of floats, so the caller may change its own.
        if step.images is not None:
            interval.images = step.images + (0.0 if interval.images is None else interval.images)
        if step.tokens is not None:
            interval.tokens = step.tokens + (0.0 if interval.tokens is None else interval.tokens)
        if step.flops is not None:
            interval.flops = step.flops + (0.0 if interval.flops is None else interval.flops)
        if step.is_written:
            end = self.context.clock.mark() if gpu.is_built else time.perf_counter()
            if type(end) is type(interval.begin) is float:  # the host's clock has passed already
                self._put(interval, step, end - interval.begin or 1e-9, is_current=True)
                interval.begin, interval.steps = end, 0
                interval.images = interval.tokens = interval.flops = None
                return
            interval.end, interval.last = end, step
            self._ended.append(interval)
            self._open = _Interval(end)
        if self._ended:
            self.emit_ready()

    def short_step_tags(self, *, has_images: bool) -> Tags:
        """Return the tags of `on_short_step`, or none if the open interval has other amounts."""
        interval = self._open
        has_fitting_images = interval.images is None or (has_images and type(interval.images) is float)
        is_plain = has_fitting_images and interval.tokens is interval.flops is None
        return self._primary_tags(has_images) if is_plain and type(interval.begin) is float else ()

    def on_short_step(self, step: int, images: float | None, is_written: bool) -> tuple[Any, ...]:
        """Do what `on_step` does for a new step on the CPU, but return the values."""
        interval = self._open
        interval.steps += 1
        if images is not None:
            interval.images = images + (interval.images or 0.0)
        if not is_written:
            return ()
        end = time.perf_counter()
        values = self._primary_values(interval, step, end - interval.begin or 1e-9)
        interval.begin, interval.steps, interval.images = end, 0, None
        return values

    def first_pending_step(self, step: int) -> int | None:
        return self._ended[0].last.number if self._ended and self._ended[0].last else None

    def emit_ready(self) -> bool:
        ended = self._ended
        while ended and has_passed(ended[0].end) and has_passed(ended[0].begin):
            interval = ended.popleft()
            if (
                seconds := seconds_between(interval.begin, interval.end)
            ) is not None and interval.last is not None:
                self._put(interval, interval.last, seconds or 1e-9, is_current=False)
        return not ended

    def close(self) -> None:
        # A CUDA event must not wait for the garbage collector: a forked worker that freed it would abort.
        self._ended.clear()
        self._open = _Interval(None)

    def _put(self, interval: _Interval, step: Step, seconds: float, *, is_current: bool) -> None:
        """Put an interval's tags. `is_current` says that `step` is the call that is running now."""
        if self.context.is_primary:
            tags = self._primary_tags(interval.images is not None)
            values = self._primary_values(interval, step.number, seconds)
            if is_current and (interval.images is None or type(interval.images) is float):
                step.scalars.update(zip(tags, values, strict=True))
            else:
                self.context.local_sink.put(
                    Scalars(step.number, step.wall_time, tags, read_values(tags, values))
                )
        if interval.tokens is not None:
            self._put_for_merge(step, {"Speed/tokens_per_sec": interval.tokens / seconds}, Reduction.SUM)
        if interval.flops is not None:
            rates = {"Speed/TFLOPS_per_gpu": (tflops := interval.flops / seconds / 1e12)}
            self._put_for_merge(
                step, {**rates, "Speed/MFU": tflops / self._peak} if self._peak else rates, Reduction.MEAN
            )

    def _primary_tags(self, has_images: bool) -> Tags:
        """Return the tags that rank 0 writes by itself: the step's time, its throughput and the ETA."""
        throughput, eta = (
            ("Speed/img_per_sec_per_gpu",) * has_images,
            ("Speed/ETA_hours",) * (self._max_steps is not None),
        )
        return ("Speed/Batch_processing_time_ms", *throughput, *eta)

    def _primary_values(self, interval: _Interval, step: int, seconds: float) -> tuple[Any, ...]:
        passed = 0 if self._timed_until is None else step - self._timed_until
        self._timed_steps += passed if passed > interval.steps else interval.steps
        self._timed_seconds += seconds
        self._timed_until = step
        values: tuple[Any, ...] = (1000 * seconds / interval.steps,)
        if interval.images is not None:
            values += (interval.images / seconds,)
        if (max_steps := self._max_steps) is not None:
            left = max_steps - step - 1 if max_steps > step else 0
            values += (left * self._timed_seconds / self._timed_steps / 3600,)
        return values

    def _put_for_merge(self, step: Step, rates: dict[str, Number], reduction: Reduction) -> None:
        values = read_values(tags := tuple(rates), tuple(rates.values()))
        self.context.merge_sink.put(
            RankScalars(
                step.number, step.wall_time, tags, values, reduction=reduction, rule=CompletionRule.LATE
            )
        )

    @cached_property
    def _peak(self) -> float | None:
        given, device = self.context.options.peak_tflops, self.context.clock.device
        if given is not None or device is None:
            return given
        if (peak := peak_tflops(name := gpu.name(device))) is None and self.context.is_primary:
            self.context.reporter.warn(
                "peak", f"no Speed/MFU, as the peak of {name} is unknown; set PEAK_TFLOPS"
            )
        return peak


# Dense bf16 TFLOPS from the vendors' datasheets, which is half of their figure for sparse matrices.
_PEAKS = {  # the first match counts
    r"MIG": None,  # a slice of a GPU has its name, but not its peak
    r"A100": 312.0,
    r"H[12]00\b.*\bNVL": 835.0,
    r"H100\b.*\bPCIe": 756.0,
    r"H[12]00": 989.0,
    r"GB200": 2500.0,
    r"B200": 2250.0,
    r"MI250X": 191.5,  # for each die, which is what a rank has
    r"MI300X": 1300.0,
    r"MI355X": 2500.0,
}


def peak_tflops(device_name: str) -> float | None:
    return next((peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device_name)), None)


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
