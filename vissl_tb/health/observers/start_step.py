"""Warns of a `start_step` that does not fit the log: it hides saved points, or leaves a gap."""

from collections.abc import Iterable
from dataclasses import dataclass

from vissl_tb.common.records import Record
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter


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
