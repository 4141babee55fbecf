"""What the training thread leaves for the monitor to read. It takes no lock and starts nothing."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from vissl_tb.common.records import Tags


class UncheckedMetrics(NamedTuple):
    """Metrics that are not all finite, or that have yet to arrive."""

    step: int
    tags: Tags
    values: Sequence[float]
    weight: Sequence[float]


class TrainingStatus:
    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.call_count = 0  # of life
        self.step: int | None = None
        self.step_size = 1
        self.gpu_uuid: str | None = None
        self.unchecked: deque[UncheckedMetrics] = deque(maxlen=10_000)
        self.first_logged: tuple[int, Tags] | None = None  # by `on_step`
        self.checkpoint_sec = 0.0
        self.saving_since: float | None = None
        self._stepped_at = 0.0
        self._step_sec = 0.0

    def stepped(self, step: int, now: float) -> None:
        self.call_count += 1
        if self.saving_since is not None:  # the time since then holds one step too
            self.end_saving(now - self._step_sec)
        elif self.step is not None:
            self._step_sec, self.step_size = now - self._stepped_at, step - self.step
        self.step, self._stepped_at = step, now

    def inspect(self, step: int, tags: Tags, values: Sequence[float], weight: Sequence[float]) -> None:
        if not math.isfinite(sum(values)):  # those on their way are NaN until they arrive
            self.unchecked.append(UncheckedMetrics(step, tags, values, weight))

    def begin_saving(self) -> None:
        self.saving_since = self.saving_since or time.time()

    def end_saving(self, at: float) -> None:
        since, self.saving_since = self.saving_since, None
        self.checkpoint_sec += 0.0 if since is None else max(0.0, at - since)
