"""The model of a job that `runs`, `why`, `watch`, the report and the tab share, and how it is loaded."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from vissl_tb.analysis.damage import warn_of_damage
from vissl_tb.analysis.folders import belongs_to_a_job, common_folder, job_folders_under, run_name
from vissl_tb.analysis.job_facts import JobFacts
from vissl_tb.analysis.metrics import Hparams, hparams_of, metric_value
from vissl_tb.analysis.states import NEEDS_ATTENTION, no_progress_alert, state_of
from vissl_tb.cluster.slurm_records import records_of
from vissl_tb.common.file_names import ARCHIVE_PREFIX, ASIDE_PREFIX, COPIED_EVENT_FILE, LOGS_FOLDER
from vissl_tb.common.reporting import logger
from vissl_tb.common.text import json_number, utc
from vissl_tb.log.folder_records import FolderRecords
from vissl_tb.log.format.notes import AlertNote, masked_alert
from vissl_tb.log.read.attempt_info import AttemptInfo
from vissl_tb.log.read.goodput import TimeAccount, account_time, ending_of
from vissl_tb.log.read.index import Index, load_index
from vissl_tb.log.read.liveness import Liveness, LivenessChecker
from vissl_tb.log.submission import read_submission

_MOST_LIVING = 16  # only this many of the latest attempts are asked whether they live
_CLOCK_SKEW_SEC = 600
_DEEPEST_SUB_RUN = 4
_UNDER_LOG_ROOT = re.compile(r"-[0-9a-f]{10}$")  # see `log_directory`


@dataclass
class JobReport(JobFacts):
    """A job's facts, what follows from them, and how it relates to other jobs."""

    is_copy: bool = False  # made by `compact` or as an archive, which keep no attempts
    owner: "JobReport | None" = None  # for a sub-run: the job that it is a part of
    hparam_runs: list["JobReport"] = field(
        default_factory=list
    )  # the folders that torch's `add_hparams` made
    is_listed: bool = True  # False if it was loaded only because another job's state depends on it
    resumed_by: str = ""  # the name of a later job that went on from this one's checkpoint
    _metrics: dict[str, float | None] = field(default_factory=dict)

    @property
    def state(self) -> str:
        return state_of(self) if self.owner is None else self.owner.state

    @cached_property
    def no_progress(self) -> AlertNote | None:
        return no_progress_alert(self)

    @property
    def alerts(self) -> list[AlertNote]:
        if self.owner is None and self.no_progress is not None:
            return [*self.overview.alerts, self.no_progress]
        return self.overview.alerts

    @property
    def needs_attention(self) -> bool:
        """Return whether `runs --check` fails for this job."""
        if self.owner is not None and self.owner.is_listed:
            return False
        if self.resumed_by or any(record.was_cancelled_by_owner for record in self.slurm[-1:]):
            return False
        return self.state in NEEDS_ATTENTION or self.no_progress is not None

    @property
    def is_a_job(self) -> bool:
        """Return False for a sub-run or an archive, which a count or a mean over jobs must leave out."""
        return self.owner is None and not self.log.name.startswith(ARCHIVE_PREFIX)

    @cached_property
    def sub_runs(self) -> set[str]:
        return {*self.overview.sub_runs, *(record.run for record in FolderRecords(self.log).read())}

    @cached_property
    def history(self) -> TimeAccount:
        account = account_time(self.overview.attempts)
        return account._replace(steps_redone=None, goodput=None) if self.is_copy else account

    @cached_property
    def hparams(self) -> Hparams:
        return hparams_of(self.log, self.overview) or (
            self.hparam_runs[0].hparams if self.hparam_runs else {}
        )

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

    @property
    def eta_hours(self) -> float | None:
        latest = self.overview.latest.get("Speed/ETA_hours")
        return latest[1] if latest and self.living and self.state in ("running", "diverged") else None

    @property
    def tags(self) -> list[str]:
        return [tag for run in (self, *self.hparam_runs) for tag in run.overview.latest]

    def endings(self) -> list[str]:
        """Return how each attempt ended."""
        living = {it.process for it in (self.owner or self).living}
        return [ending_of(it, alive=it.process in living) for it in self.overview.attempts]

    def metric(self, name: str) -> float | None:
        """Return a tag's latest value, or with `TAG:min` or `TAG:max` its best, or None."""
        if name not in self._metrics:
            values = (
                metric_value(run.log, run.overview, name) for run in (self, *reversed(self.hparam_runs))
            )
            self._metrics[name] = next((value for value in values if value is not None), None)
        return self._metrics[name]

    def as_json(self, metrics: Sequence[str] = ()) -> dict[str, Any]:
        """Return the job as `runs --json` prints it. These keys are public."""
        attempts, history = self.overview.attempts, self.history
        rows = zip(attempts, history.steps_lost, self.endings(), strict=True)
        return {
            "run": self.name,
            "log_dir": str(self.log.resolve()),
            "state": self.state,
            "parent": self.parent and dict(zip(("run", "step"), self.parent, strict=True)),
            "last_step": self.last_step,
            "max_steps": self.max_steps,
            "last_write": utc(attempts[-1].last_write) if attempts else None,
            "eta_hours": self.eta_hours,
            "world_size": None if self.deciding is None else self.deciding.world_size,
            "gpu_hours": history.gpu_hours,
            "restarts": history.restarts,
            "steps_redone": history.steps_redone,
            "goodput": history.goodput,
            "seconds": vars(history.seconds),
            "hparams": {key: json_number(value) for key, value in self.hparams.items()},
            "metrics": {name: json_number(self.metric(name)) for name in metrics},
            "alerts": [
                {name: getattr(alert, name) for name in ("kind", "step", "ranks", "hosts", "message")}
                for alert in self.alerts
            ],
            "attempts": [_attempt_as_json(*row) for row in rows],
        }


def _attempt_as_json(attempt: AttemptInfo, steps_lost: int, ending: str) -> dict[str, Any]:
    return {
        "started": utc(attempt.started),
        "host": attempt.host,
        "start_step": attempt.start_step,
        "last_step": attempt.last_step,
        "steps_lost": steps_lost,
        "ended": "closed" if ending == "exited" else ending,
        "cause": attempt.cause,
    }


def job_reports(
    *folders: Path,
    asks_about_all: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[JobReport]:
    """Report on every job and sub-run under these folders.

    `on_progress` gets the number of logs read, and of all. See `relate` for `asks_about_all`.
    """
    base, checker, jobs = common_folder(folders), LivenessChecker(), []
    logs = {log.absolute(): log for folder in folders for log in job_folders_under(folder)}
    for done, log in enumerate(logs.values()):
        on_progress(done, len(logs))
        try:
            jobs.append(load_job(log, run_name(log, base), checker))
        except OSError as error:
            logger.warning("vissl_tb: skipping %s: %s", log, error)
    relate(jobs + _relatives_outside(folders, jobs, checker), asks_about_all=asks_about_all)
    return jobs


def load_job(log: Path, name: str, checker: LivenessChecker) -> JobReport:
    """Read one folder. Its state is final only after `relate`."""
    index = load_index(log, warn_of_damage)
    index.overview.alerts = list(map(masked_alert, index.overview.alerts))
    job = JobReport(name, log, index.overview, is_copy=index.end.file == COPIED_EVENT_FILE)
    _find_living(job, index, checker)
    submission = read_submission(log)
    if (
        submission
        and not job.living
        and all(it.started < submission.submitted_at for it in index.overview.attempts)
    ):
        job.submission = submission
    return job


def relate(jobs: Sequence[JobReport], *, asks_about_all: bool = False) -> None:
    """Tell sub-runs their jobs, ask SLURM about those that have ended, and find which were resumed."""
    _find_owners(jobs)
    own = [job for job in jobs if job.owner is None]
    asked = [
        job for job in own if job.slurm_id and (asks_about_all or job.state not in ("running", "finished"))
    ]
    records = records_of([job.slurm_id for job in asked])
    for job in asked:
        first = job.submission.submitted_at if job.submission else job.overview.attempts[0].started
        # Job ids come round again, and another cluster may share the folder.
        job.slurm = [
            it for it in records.get(job.slurm_id, []) if (it.ended or first) > first - _CLOCK_SKEW_SEC
        ]
    by_folder = defaultdict(list)
    for job in own:
        by_folder[job.log.absolute().parent].append(job)
    for folder, neighbours in by_folder.items():
        if is_logs_folder(folder):
            _find_resumed(neighbours)


def is_logs_folder(folder: Path) -> bool:
    """Return whether a folder holds the jobs of one checkpoint folder, which are named by their ids."""
    return folder.name == LOGS_FOLDER or bool(_UNDER_LOG_ROOT.search(folder.name))


def _find_living(job: JobReport, index: Index, checker: LivenessChecker) -> None:
    """Check the deciding attempt and later ones, and its siblings. An evaluation may have come and gone."""
    attempts, deciding = job.overview.attempts, job.deciding
    if deciding is None:
        return
    for attempt in [deciding, *(it for it in attempts[-_MOST_LIVING:] if it is not deciding)]:
        is_sibling = (attempt.job_id, attempt.restart) == (
            deciding.job_id,
            deciding.restart,
        ) and attempt.rank != deciding.rank
        if (
            attempt.ended
            or attempt.foreign
            or not (attempt is deciding or attempt is attempts[-1] or is_sibling)
        ):
            continue
        liveness = checker.liveness(attempt, job.log / index.end.file)
        if liveness is not Liveness.DEAD:
            job.living.append(attempt)
            job.liveness = liveness if job.liveness is not Liveness.ALIVE else job.liveness


def _find_owners(jobs: Sequence[JobReport]) -> None:
    by_folder = {job.log.absolute(): job for job in jobs}
    with_hparams = defaultdict(list)
    for folder, job in by_folder.items():
        outer = next((it for it in folder.parents[:_DEEPEST_SUB_RUN] if it in by_folder), None)
        if outer is None:
            continue
        while (candidate := by_folder[outer]).owner is not None:
            outer = candidate.owner.log.absolute()
        if str(folder.relative_to(outer)) in candidate.sub_runs or folder.name.startswith(ASIDE_PREFIX):
            job.owner = candidate
        is_plain = job.owner is not None or all(attempt.foreign for attempt in job.overview.attempts)
        if job.overview.hparams_json and is_plain and not job.is_copy and folder.parent == outer:
            with_hparams[outer].append(job)
    for outer, runs in with_hparams.items():
        # Each attempt of a script makes such a folder. If they differ, they are the trials of a search.
        if len({run.overview.hparams_json for run in runs}) == 1:
            by_folder[outer].hparam_runs = runs
            for run in runs:
                run.owner = by_folder[outer]


def _find_resumed(jobs: list[JobReport]) -> None:
    """Mark each job of one checkpoint folder that a later one has gone on from."""
    began = [(job.overview.attempts[0].started, job) for job in jobs if job.overview.training]
    began.sort(key=lambda pair: pair[0])
    resumers = [(at, job) for at, job in began if _first_step(job)]
    for job in jobs:
        if job.living or job.state == "queued":
            continue
        attempts = [] if job.submission else job.overview.attempts
        ended = (
            job.submission.submitted_at
            if job.submission
            else max((it.last_write for it in attempts), default=0)
        )
        # Any later job takes the place of one that never ran a step.
        later = resumers if any(it.last_step is not None for it in attempts) else began
        place = bisect_right(later, ended, key=lambda pair: pair[0])
        job.resumed_by = next((it.name for _, it in later[place : place + 2] if it is not job), "")


def _first_step(job: JobReport) -> int | None:
    """Return the step from which a job began, or None if that was a fresh start."""
    first = next(attempt for attempt in job.overview.attempts if attempt.is_training)
    if (first.began_at_step or 0) <= (job.overview.stride if first.means_to_train else 1):
        return None  # steps may count from 1, and a script's first point comes a stride after its start
    return first.began_at_step


def _relatives_outside(
    folders: Sequence[Path], jobs: list[JobReport], checker: LivenessChecker
) -> list[JobReport]:
    """Load the logs that a job's state depends on, where a folder names just that job or sub-run."""
    known = {job.log.absolute(): job for job in jobs}
    found = {}
    for folder in (it.absolute() for it in folders if it.absolute() in known):
        with suppress(OSError):
            others = [folder.parent]
            if is_logs_folder(folder.parent) and known[folder].needs_attention:
                others = list(folder.parent.iterdir())
            for other in others:
                if other not in known and other.is_dir() and any(map(belongs_to_a_job, os.listdir(other))):
                    found[other] = load_job(other, other.name, checker)
                    found[other].is_listed = False
    return list(found.values())
