"""The `Speed/` tags."""

import time
from typing import Any

from vissl_tb.core.records import Reduction, Scalars, Share, Tags
from vissl_tb.core.values import Number, read_values
from vissl_tb.probes.probe import Context, Probe, Step

_TOKEN_RATE = ("Speed/tokens_per_sec",)


class Speed(Probe):
    """Rates are since the last reading, and the time left is at this attempt's pace."""

    every = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._started = self._read_at = time.perf_counter()
        self._steps = self._steps_read = 0
        self._images: Number | None = None
        self._tokens: Number | None = None

    def on_step(self, step: Step) -> None:
        self._steps += 1
        # Adding to a float makes a new tensor, of floats, so the caller may change its own.
        if step.images is not None:
            self._images = step.images + (0.0 if self._images is None else self._images)
        if step.tokens is not None:
            self._tokens = step.tokens + (0.0 if self._tokens is None else self._tokens)
        if step.number % self.context.options.log_frequency:
            return
        now = time.perf_counter()
        seconds = now - self._read_at or 1e-9
        if self.context.is_primary:
            self._log_own(step, now, seconds)
        if self._tokens is not None:
            rate = read_values(_TOKEN_RATE, [self._tokens / seconds])
            self.context.merged.put(
                Share(step.number, step.wall_time, _TOKEN_RATE, rate, reduction=Reduction.SUM)
            )
        self._read_at, self._steps_read, self._images, self._tokens = now, self._steps, None, None

    def _log_own(self, step: Step, now: float, seconds: float) -> None:
        tags: Tags = ("Speed/Batch_processing_time_ms",)
        values: list[Any] = [1000 * seconds / (self._steps - self._steps_read or 1)]
        if self._images is not None:
            tags += ("Speed/img_per_sec_per_gpu",)
            values.append(self._images / seconds)
        if (max_steps := self.context.training.max_steps) is not None:
            tags += ("Speed/ETA_hours",)
            values.append(max(0, max_steps - step.number - 1) * (now - self._started) / self._steps / 3600)
        self.context.own.put(Scalars(step.number, step.wall_time, tags, read_values(tags, values)))
