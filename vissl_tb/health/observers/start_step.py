"""Warns of a `start_step` that does not fit the log: it hides saved points, starts over, or leaves a gap."""

from collections.abc import Iterable
from dataclasses import dataclass

from vissl_tb.common.records import Record
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.entries import Points
from vissl_tb.log.write.event_log import LogObserver
from vissl_tb.log.write.run_writer import RunWriter


@dataclass
class StartStepCheck(LogObserver):
    """Compares `start_step` with the log's end and with the loaded checkpoint, when the log opens."""

    start_step: int
    covered: int | None  # a step that the loaded checkpoint says is in this log
    stride: int  # how many steps may pass without a point
    reporter: WarningReporter

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        start, end, covered = self.start_step, run.previous_end, self.covered
        self._longest_gap = max(run.overview.stride, self.stride)
        self.reads_points = end is not None and end > start + self._longest_gap
        if (
            run.overview.attempts[0].parent and not run.overview.has_copied_history
        ):  # its history is yet to come
            return ()
        if covered is not None and start <= covered:
            self.reporter.warn(
                "hides",
                f"start_step={start} hides points up to step {covered}, which the loaded checkpoint "
                "covers. start_step is the first step that this attempt will log. To go back and "
                "keep both curves, set BRANCH.",
            )
        if start == 0 and end is not None and end >= 0:
            remedy = "`vissl-tb compact` can bring them back."
            if run.archived_as:
                remedy = f"They are kept as {run.archived_as}."
            message = (
                f"starting at step 0 supersedes the {end + 1} steps that {run.directory} holds. {remedy}"
            )
            self.reporter.warn("restart", message)
        skips = end is not None and start > end + self._longest_gap
        if skips or (covered is not None and (end is None or end < min(covered, start - 1))):
            ends = "is empty" if end is None else f"ends at step {end}"
            self.reporter.warn(
                "gap",
                f"{run.directory} {ends}, so start_step={start} leaves a gap. "
                "If an earlier job logged those steps, set FOLLOW_CHECKPOINT.",
            )
        return ()

    def on_points(self, run: RunWriter, points: Points) -> None:
        """Warn if the first point is far beyond `start_step`, over steps that the log had."""
        if points.step < self.start_step:
            return
        self.reads_points = False
        if points.step > self.start_step + 2 * self._longest_gap:
            self.reporter.warn(
                "far start",
                f"start_step={self.start_step} has superseded {run.directory} from there on, but the first "
                f"step logged is {points.step}, so the steps between are hidden. start_step and purge_step "
                "must be the first step that this attempt logs, and not an epoch or 0. "
                "`vissl-tb export --attempt` still has the hidden points.",
            )
