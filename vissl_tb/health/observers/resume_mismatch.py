"""The alert `replay`: a resumed attempt gets other values than the attempt before it did."""

import math
from collections.abc import Iterable

from vissl_tb.common.records import Record
from vissl_tb.common.text import printable
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.entries import LEARNING_RATE_TAG, Points
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_TOLERANCE = 0.01


class ResumeMismatchCheck(LogObserver):
    """Compares the first metrics and learning rates after a resume with the points that they supersede."""

    def __init__(self, status: TrainingStatus) -> None:
        self._status = status
        self._superseded: dict[str, float] | None = None

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        start_step, end = run.overview.attempts[-1].start_step, run.previous_end
        self.reads_points = bool(start_step and end is not None and end >= start_step)
        return ()

    def on_points(self, run: RunWriter, points: Points) -> None:
        if self._status.first_logged is None:
            return
        step, tags = self._status.first_logged
        if points.step != step:  # stop once these tags have moved past that step
            self.reads_points = points.step < step or set(tags).isdisjoint(points.tags)
            return
        if run.has_other_hparams:  # then other values are to be expected
            return
        if self._superseded is None:
            self._superseded = run.file.previous_step_ranges.points_at(run.directory, step)
        for tag, value in zip(points.tags, points.values, strict=True):
            old = self._superseded.get(tag, math.nan)
            if (tag in tags or tag.startswith(LEARNING_RATE_TAG)) and abs(value - old) > _TOLERANCE * abs(
                old
            ):
                self.reads_points = False
                message = (
                    f"{tag!r} is {value:.6g} at step {step}, but was {old:.6g} before the resume: some "
                    "state, such as the optimizer's, the schedule's or the sampler's, was not saved"
                )
                run.reporter.warn("replay", printable(message))
                run.add_note(AlertNote("replay", step, message=message))
                return
