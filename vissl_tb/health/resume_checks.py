"""Warns of a `start_step` that does not fit the log, and raises `replay` if a resume gets other values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from vissl_tb.common.records import Record
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import printable
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.entries import LEARNING_RATE_TAG, Points
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_TOLERANCE = 0.01


@dataclass
class StartStepCheck(LogObserver):
    """Compares `start_step` with the log's end and with the loaded checkpoint."""

    start_step: int
    covered: int | None  # a step that the loaded checkpoint says is in this log
    stride: int  # how many steps may pass without a point
    reporter: WarningReporter
    _has_begun: bool = False

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        start, end, covered = self.start_step, run.previous_end, self.covered
        if (
            run.overview.attempts[0].parent and not run.overview.has_copied_history
        ):  # its history is yet to come
            return ()
        skips = end is not None and start > end + max(run.overview.stride, self.stride)
        if skips or (covered is not None and (end is None or end < min(covered, start - 1))):
            ends = "is empty" if end is None else f"ends at step {end}"
            self.reporter.warn(
                "gap",
                f"{run.directory} {ends}, so start_step={start} leaves a gap. "
                "If an earlier job logged those steps, set FOLLOW_CHECKPOINT.",
            )
        return ()

    def on_batch(self, run: RunWriter) -> Iterable[Record]:
        if self._has_begun or run.awaits_start:
            return ()
        self._has_begun, start = True, run.overview.attempts[-1].start_step or 0
        if start > self.start_step:
            self.reporter.warn(
                "far start",
                f"start_step={self.start_step} is far below the first step that was logged, so the resume is "
                f"at step {start}. start_step and purge_step should be the first step that this attempt "
                "logs, and not an epoch or 0.",
            )
        elif self.covered is not None and start <= self.covered and not run.overview.attempts[0].parent:
            self.reporter.warn(
                "hides",
                f"start_step={start} hides points up to step {self.covered}, which the loaded checkpoint "
                "covers. start_step is the first step that this attempt will log. To go back and "
                "keep both curves, set BRANCH.",
            )
        return ()

    on_close = on_batch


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
