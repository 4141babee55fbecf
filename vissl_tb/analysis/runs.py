"""A run: one folder of event files, as its index describes it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path

from vissl_tb.analysis.damage import warn_of_damage
from vissl_tb.analysis.hparams import Hparams, hparams_of
from vissl_tb.common.file_names import COPIED_EVENT_FILE, LAUNCHED_NAME
from vissl_tb.log.format.notes import AlertNote, masked_alert
from vissl_tb.log.layout import FolderRecords, Submission, read_submission
from vissl_tb.log.read.attempts import (
    AttemptInfo,
    Liveness,
    LivenessChecker,
    TimeAccount,
    account_time,
    numbers_of,
)
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import Index, load_index
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import INCOMPLETE, Damage

_MOST_LIVING = 16  # only this many of the latest attempts are asked whether they live


class Role(str, Enum):
    """What a run is to its job. The values are public."""

    MAIN = "main"
    SUB_RUN = "sub_run"
    NAMED = "named"  # another process writes it, such as an evaluator
    HPARAMS = "hparams"  # `add_hparams` has made it
    BRANCH = "branch"
    ARCHIVE = "archive"
    ASIDE = "aside"


@dataclass(eq=False)
class Run:
    """The facts about one folder. `experiments.py` gives it its `role`."""

    name: str
    log: Path
    overview: LogOverview
    is_copy: bool = False  # made by `compact` or as an archive
    is_damaged: bool = False
    role: Role = Role.MAIN
    liveness: Liveness = Liveness.DEAD
    living: list[AttemptInfo] = field(default_factory=list)  # the attempts whose process is alive
    submission: Submission | None = None  # only while the job has not opened its log

    @cached_property
    def launch(self) -> Submission | None:
        """Return what `launch` has recorded of the job, if that has started it."""
        return self.submission or read_submission(self.log, LAUNCHED_NAME)

    @cached_property
    def outcome(self) -> str:
        """Return "success" or "error" once submitit has the result of a launched job."""
        with suppress(OSError, ValueError):
            if self.launch is not None and os.path.isfile(self.launch.result):
                with open(self.launch.result, "rb") as file:  # a pickle, which is not ours to load
                    is_current = os.fstat(file.fileno()).st_mtime > self._last_start
                    return "" if not is_current else "success" if b"success" in file.read(32) else "error"
        return ""

    @property
    def _last_start(self) -> float:
        return self.deciding.started if self.deciding and self.submission is None else 0.0

    @property
    def is_counted(self) -> bool:
        return self.role not in (Role.ARCHIVE, Role.ASIDE)

    @cached_property
    def deciding(self) -> AttemptInfo | None:
        """Return the attempt whose end is the run's: the last that trained or meant to, and no evaluation."""
        attempts, training = self.overview.attempts, self.overview.training
        for attempt in reversed(attempts):
            if training is None or (attempt.process == training.process and attempt.means_to_train):
                return attempt
            # One that was killed before its first step may have been an evaluation of a finished run.
            has_failed_early = attempt.was_cut_short and (attempt.cause or not training.closed_cleanly)
            if attempt is training or has_failed_early:
                return attempt
        return None

    @cached_property
    def sub_runs(self) -> set[str]:
        """Return the paths of the sub-runs that the log has on record."""
        return {*self.overview.sub_runs, *(record.run for record in FolderRecords(self.log).read())}

    @cached_property
    def history(self) -> History:
        return History.of(self.log, self.overview)

    @cached_property
    def time_account(self) -> TimeAccount:
        account = account_time(self.overview.attempts)
        return account._replace(steps_redone=None, goodput=None) if self.is_copy else account

    @cached_property
    def hparams(self) -> Hparams:
        return hparams_of(self.log, self.overview)

    @property
    def parent(self) -> tuple[str, int | None] | None:
        """For a branch, return the name of the run that it branched off, and the step."""
        first = next((attempt for attempt in self.overview.attempts[:1] if attempt.parent), None)
        return None if first is None else (os.path.normpath(Path(self.name, first.parent)), first.start_step)

    @property
    def is_unordered(self) -> bool:
        return self.overview.has_copied_history and all(attempt.foreign for attempt in self.overview.attempts)

    @property
    def last_step(self) -> int | None:
        # Other writers resume without a rewind, so the log's end may be a step that they abandoned.
        attempts = self.overview.attempts
        is_foreign = attempts and attempts[-1].foreign and not self.is_unordered
        step = attempts[-1].last_step if is_foreign else self.overview.end
        return None if step == -1 else step

    @property
    def max_steps(self) -> int | None:
        return None if self.overview.training is None else self.overview.training.max_steps

    @property
    def progress(self) -> str:
        """Return the last step as text, such as `41/150`. A job that has done them all shows `150/150`."""
        training = self.overview.training
        step = "-" if self.last_step is None else str(self.last_step)
        if training is None or training.max_steps is None:
            return step
        total = training.max_steps - 1 if training.counts_from_one else training.max_steps
        return f"{total if training.has_reached_max_steps(self.overview.end) else step}/{total}"

    def number_of(self, attempt: AttemptInfo) -> int:
        attempts = self.overview.attempts
        return next(
            numbers[-1] for numbers, it in zip(numbers_of(attempts), attempts, strict=True) if it is attempt
        )

    def alerts_of(self, attempt: AttemptInfo, kind: str) -> list[AlertNote]:
        number = self.number_of(attempt)
        return [alert for alert in self.overview.alerts if (alert.attempt, alert.kind) == (number, kind)]


def load_run(log: Path, name: str, checker: LivenessChecker, indexes: dict[Path, Index] | None = None) -> Run:
    """Read one folder. `indexes` has those of the last look, and gets the new one."""
    damages: list[Damage] = []
    index = load_index(log, damages.append, (indexes or {}).get(log))
    for damage in damages:
        warn_of_damage(damage)
    if indexes is not None:
        indexes[log] = index
    index.overview.alerts = list(map(masked_alert, index.overview.alerts))
    run = Run(name, log, index.overview, is_copy=index.end.file == COPIED_EVENT_FILE)
    # A kill often leaves half a record at the end, which loses nothing.
    run.is_damaged = index.overview.readable_tag_count is not None or any(
        it.fault != INCOMPLETE for it in damages
    )
    for attempt in _open_attempts(run.overview.attempts, run.deciding) if not run.is_copy else ():
        liveness = checker.liveness(attempt, log / index.end.file)
        if liveness is not Liveness.DEAD:
            run.living.append(attempt)
            run.liveness = liveness if run.liveness is not Liveness.ALIVE else run.liveness
    submission = None if run.living else read_submission(log)
    if submission and all(it.started < submission.submitted_at for it in index.overview.attempts):
        run.submission = submission
    return run


def _open_attempts(attempts: Sequence[AttemptInfo], deciding: AttemptInfo | None) -> list[AttemptInfo]:
    """Return those to ask whether they live: the deciding one, its siblings, and the very last."""
    if deciding is None:
        return []
    start = deciding.job_id, deciding.restart
    siblings = [
        it for it in attempts[-_MOST_LIVING:] if (it.job_id, it.restart) == start and it.rank != deciding.rank
    ]
    chosen = {id(it): it for it in (deciding, *siblings, attempts[-1])}
    return [attempt for attempt in chosen.values() if not (attempt.ended or attempt.foreign)]
