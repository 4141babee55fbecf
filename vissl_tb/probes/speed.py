"""The built-in scalars: speed, learning rates and memory."""

import time
from functools import cache
from typing import Any

import torch

from vissl_tb.core.values import Number, Tags, Values, read_values

TOKEN_RATE = ("Speed/tokens_per_sec",)

_MEMORY = (
    "Memory/Peak_GPU_Memory_allocated_MiB",
    "Memory/Peak_GPU_Memory_reserved_MiB",
    "Memory/Current_GPU_Memory_reserved_MiB",
)
_MIB = 1 << 20


class ProgressMeter:
    """Rates are since the last reading, and the time left is at this attempt's pace."""

    def __init__(self, optimizer: Any = None, max_steps: int | None = None) -> None:
        self._optimizer = optimizer
        self._max_steps = max_steps
        self._started = self._read_at = time.perf_counter()
        self._steps = self._steps_read = 0
        self._images: Number | None = None
        self._tokens: Number | None = None

    def count(self, images: Number | None, tokens: Number | None) -> None:
        self._steps += 1
        # Adding to a float makes a new tensor, of floats, so the caller may change its own.
        if images is not None:
            self._images = images + (0.0 if self._images is None else self._images)
        if tokens is not None:
            self._tokens = tokens + (0.0 if self._tokens is None else self._tokens)

    def read(self, step: int, with_own: bool) -> tuple[Tags, Values, Values | None]:
        """This rank's own tags and values, if they are wanted, and its share of `TOKEN_RATE`."""
        now = time.perf_counter()
        seconds = now - self._read_at or 1e-9
        tags, values = self._read_own(step, now, seconds) if with_own else ((), ())
        token_rate = None if self._tokens is None else read_values(TOKEN_RATE, [self._tokens / seconds])
        self._read_at, self._steps_read, self._images, self._tokens = now, self._steps, None, None
        return tags, values, token_rate

    def _read_own(self, step: int, now: float, seconds: float) -> tuple[Tags, Values]:
        tags: Tags = ("Speed/Batch_processing_time_ms",)
        values: list[Any] = [1000 * seconds / (self._steps - self._steps_read or 1)]
        if self._images is not None:
            tags += ("Speed/img_per_sec_per_gpu",)
            values.append(self._images / seconds)
        if self._max_steps is not None:
            tags += ("Speed/ETA_hours",)
            values.append(max(0, self._max_steps - step - 1) * (now - self._started) / self._steps / 3600)
        if self._optimizer is not None:
            for index, group in enumerate(self._optimizer.param_groups):
                if group.get("lr") is not None:
                    tags += _rate_tag(index)
                    values.append(group["lr"])
        # The allocator's own counters take no sync.
        if torch.cuda.is_initialized() and (stats := torch.cuda.memory_stats_as_nested_dict()):
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            tags += _MEMORY
            values += [allocated["peak"] / _MIB, reserved["peak"] / _MIB, reserved["current"] / _MIB]
        return tags, read_values(tags, values)


@cache
def _rate_tag(group: int) -> Tags:
    return (f"Training/Learning_rate_{group}" if group else "Training/Learning_rate",)
