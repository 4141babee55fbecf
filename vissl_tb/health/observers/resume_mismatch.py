"""The alert `replay`."""

import math
from collections.abc import Iterable

from vissl_tb.common.records import Record
from vissl_tb.health.context import HealthContext
from vissl_tb.log.format.entries import Points
from vissl_tb.log.write.event_log import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_TOLERANCE = 0.01


class ResumeMismatchCheck(LogObserver):
    """Compares the first step that a resumed attempt logs with what it supersedes."""

    def __init__(self) -> None:
        self.context: HealthContext | None = None
        self._superseded: dict[str, float] | None = None

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        start_step = run.overview.attempts[-1].start_step
        self.reads_points = bool(
            start_step and run.previous_end is not None and run.previous_end >= start_step
        )
        return ()

    def on_points(self, run: RunWriter, points: Points) -> None:
        context = self.context
        if context is None or context.status.first_logged is None:
            return
        step, tags = context.status.first_logged
        if points.step != step:
            self.reads_points = points.step < step or set(tags).isdisjoint(points.tags)
            return
        if self._superseded is None:
            self._superseded = run.previous_step_ranges.points_at(run.directory, step)
        for tag, value in zip(points.tags, points.values, strict=True):
            old = self._superseded.get(tag, math.nan) if tag in tags else math.nan
            if abs(value - old) > _TOLERANCE * abs(old) and not run.has_other_hparams:
                self.reads_points = False
                message = (
                    f"{tag!r} is {value:.6g} at step {step}, but was {old:.6g} before the resume: some "
                    "state, such as the optimizer's, the sampler's or a generator's, was not saved"
                )
                context.alert("replay", step, (), message)
                return
