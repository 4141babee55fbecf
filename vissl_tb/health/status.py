"""The state of training that the hook leaves for the health monitor to read."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vissl_tb.common.cache import Cache, size_of_tags
from vissl_tb.common.records import Tags

_ROOM_FOR_TAG_SETS = 4 << 20


class UncheckedMetrics(NamedTuple):
    """Metrics that the monitor must look at, because their being finite may have changed."""

    step: int
    tags: Tags
    values: Sequence[float]
    weight: Sequence[float]


class TrainingStatus:
    """Plain fields with no lock, so that updating them costs the training thread almost nothing.

    Only the training thread writes them, through the hook and the probes. The monitor's thread and the event
    log's read them, and the monitor also pops from `unchecked`.
    """

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.call_count = 0  # of the training thread's calls to the hook, each of which is a sign of life
        self.step: int | None = None
        self.step_size = 1
        self.gpu_uuid: str | None = None
        self.unchecked: deque[UncheckedMetrics] = deque(maxlen=10_000)
        self.first_logged: tuple[int, Tags] | None = None  # the first step and tags that `on_step` wrote
        self.checkpoint_sec = 0.0
        self.saving_since: float | None = None
        self.section_sec: Callable[[], dict[str, float]] = dict  # returns each section's time so far
        self._finite_tags: Cache[Tags, None] = Cache(_ROOM_FOR_TAG_SETS)  # their latest values were finite
        self.latest_finite_tags: Tags = ()
        self._stepped_at = 0.0
        self._step_sec = 0.0

    def stepped(self, step: int, now: float) -> None:
        """Note that `on_step` was called."""
        self.call_count += 1
        if self.saving_since is not None:  # the time since then holds one step too
            self.end_saving(now - self._step_sec)
        elif self.step is not None and step != self.step:
            self._step_sec, self.step_size = now - self._stepped_at, step - self.step
        self.step, self._stepped_at = step, now

    def note_call(self) -> None:
        """Count a sign of life, unless another thread is calling. That may log on while training hangs."""
        if threading.get_ident() == self.thread_id:
            self.call_count += 1

    def note_work(self) -> None:
        """Count a call that shows that the program is training or evaluating, and so no longer saving."""
        if threading.get_ident() == self.thread_id:
            self.call_count += 1
            if self.saving_since is not None:
                self.end_saving(time.time())

    def has_reached(self, max_steps: int | None) -> bool:
        """Return whether the last of `max_steps` has been reported."""
        return max_steps is not None and self.step is not None and self.step + self.step_size >= max_steps

    def inspect(self, step: int, tags: Tags, values: Sequence[float], weight: Sequence[float]) -> None:
        """Queue these metrics for the monitor if they may not be finite, or are the first finite ones."""
        if not math.isfinite(sum(values)):  # those on their way are NaN until they arrive
            self._finite_tags.clear()
            self.latest_finite_tags = ()
            self.unchecked.append(UncheckedMetrics(step, tags, values, weight))
        elif tags is not self.latest_finite_tags:
            self.latest_finite_tags = tags
            if tags not in self._finite_tags:
                self._finite_tags.keep(tags, None, size_of_tags(tags))
                self.unchecked.append(UncheckedMetrics(step, tags, values, weight))

    def begin_saving(self) -> None:
        """Note that a checkpoint begins. It lasts until the next section, `log` or step."""
        self.saving_since = self.saving_since or time.time()

    def end_saving(self, at: float) -> None:
        since, self.saving_since = self.saving_since, None
        self.checkpoint_sec += 0.0 if since is None else max(0.0, at - since)
