"""The plain facts about one job: what its log says, whether its writer lives, and what SLURM knows."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vissl_tb.cluster.slurm_records import SlurmRecord
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempt_info import AttemptInfo, numbers_of
from vissl_tb.log.read.liveness import Liveness
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.submission import Submission


@dataclass
class JobFacts:
    """All that `state_of` goes by."""

    name: str
    log: Path
    overview: LogOverview
    liveness: Liveness = Liveness.DEAD
    living: list[AttemptInfo] = field(default_factory=list)  # the attempts whose process is alive
    submission: Submission | None = None  # only while the job has not opened its log
    slurm: list[SlurmRecord] = field(default_factory=list)  # oldest first

    @cached_property
    def deciding(self) -> AttemptInfo | None:
        """Return the attempt whose end is the job's: the last that trained or meant to, and no evaluation."""
        attempts, training = self.overview.attempts, self.overview.training
        for attempt in reversed(attempts):
            if training is None or (attempt.process == training.process and attempt.means_to_train):
                return attempt
            # One that was killed before its first step may have been an evaluation of a finished run.
            has_failed_early = attempt.was_cut_short and (attempt.cause or not training.closed_cleanly)
            if attempt is training or has_failed_early:
                return attempt
        return None

    @property
    def slurm_id(self) -> str:
        """Return the id under which SLURM knows the job, or ""."""
        source = self.submission or self.deciding
        return source.job_id if source is not None and source.scheduler == "slurm" else ""

    def number_of(self, attempt: AttemptInfo) -> int:
        attempts = self.overview.attempts
        return next(
            numbers[-1] for numbers, it in zip(numbers_of(attempts), attempts, strict=True) if it is attempt
        )

    def alerts_of(self, attempt: AttemptInfo, kind: str) -> list[AlertNote]:
        number = self.number_of(attempt)
        return [alert for alert in self.overview.alerts if (alert.attempt, alert.kind) == (number, kind)]

    def slurm_record_of(self, attempt: AttemptInfo) -> SlurmRecord | None:
        """Return SLURM's record of how the job's start that this attempt ran in has ended, if it has."""
        if attempt.job_id != self.slurm_id:
            return None
        ended = [it for it in self.slurm if not (it.is_waiting or it.is_active)]
        fitting = [
            it
            for it in ended
            if it.started and it.ended and it.started - 2 <= attempt.started <= it.ended + 2
        ]
        is_latest = attempt is self.deciding and ended and ended[-1] is self.slurm[-1]
        return fitting[-1] if fitting else ended[-1] if is_latest else None
