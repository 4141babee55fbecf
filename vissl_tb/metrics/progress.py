"""The built-in scalars: learning rates, speed and memory."""

import time
from typing import Any

import torch

from vissl_tb.metrics.values import Number

TOKEN_RATE = "Speed/tokens_per_sec"

_MIB = 1 << 20


class Speedometer:
    """Rates since the last reading, and the time left at this attempt's pace."""

    def __init__(self, max_steps: int | None) -> None:
        self._max_steps = max_steps
        self._started = self._read_at = time.perf_counter()
        self._steps = self._steps_read = 0
        self._images: Number | None = None
        self._tokens: Number | None = None

    def count(self, images: Number | None, tokens: Number | None) -> None:
        self._steps += 1
        if images is not None:
            self._images = _added(self._images, images)
        if tokens is not None:
            self._tokens = _added(self._tokens, tokens)

    def read(self, step: int) -> dict[str, Number]:
        now = time.perf_counter()
        seconds = max(now - self._read_at, 1e-9)
        rates: dict[str, Number] = {
            "Speed/Batch_processing_time_ms": 1000 * seconds / max(1, self._steps - self._steps_read)
        }
        if self._images is not None:
            rates["Speed/img_per_sec_per_gpu"] = self._images / seconds
        if self._tokens is not None:
            rates[TOKEN_RATE] = self._tokens / seconds
        if self._max_steps is not None:
            steps_left = max(0, self._max_steps - step - 1)
            rates["Speed/ETA_hours"] = steps_left * (now - self._started) / self._steps / 3600
        self._read_at, self._steps_read, self._images, self._tokens = now, self._steps, None, None
        return rates


def _added(total: Number | None, amount: Number) -> Number:
    return (0.0 if total is None else total) + (amount if isinstance(amount, float) else amount.float())


def learning_rates(optimizer: Any) -> dict[str, Any]:
    return {
        f"Training/Learning_rate_{index}" if index else "Training/Learning_rate": group["lr"]
        for index, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }


def gpu_memory() -> dict[str, float]:
    """From the allocator's own counters, which takes no sync."""
    stats = torch.cuda.memory_stats_as_nested_dict() if torch.cuda.is_initialized() else None
    if not stats:
        return {}
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    return {
        "Memory/Peak_GPU_Memory_allocated_MiB": allocated["peak"] / _MIB,
        "Memory/Peak_GPU_Memory_reserved_MiB": reserved["peak"] / _MIB,
        "Memory/Current_GPU_Memory_reserved_MiB": reserved["current"] / _MIB,
    }
