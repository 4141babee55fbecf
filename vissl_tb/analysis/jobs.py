"""Gathers the runs of one scheduler id into a job, with the evidence from which `verdicts.py` decides."""

import math
import os
import re
import socket
import stat
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from vissl_tb.analysis.runs import Role, Run, is_logs_folder
from vissl_tb.analysis.verdicts import Process, Verdict, asks_the_scheduler, verdict_of
from vissl_tb.cluster.slurm import JobQuery, SlurmRecord, Standing, records_of
from vissl_tb.common.file_names import ARCHIVE_PREFIX, ASIDE_PREFIX, SUBMITTED_NAME
from vissl_tb.common.processes import process_status
from vissl_tb.common.secrets import masked
from vissl_tb.log.format.entries import DIVERGED_AFTER_POINTS, is_loss
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempts import AttemptInfo, Liveness, ending_of
from vissl_tb.log.read.overview import LogOverview

# A NaN in these is no divergence. Under a loss scaler, gradients that are not finite are routine.
_NOT_METRICS = ("Speed/", "System/", "Gradient_norms/", "Training/Gradient_norm")
_FRUITLESS_ATTEMPTS = 3
_PROOF_OF_PROGRESS_SEC, _PROOF_OF_PROGRESS_TIMES = 3600, 10
_STALLED_AFTER_SEC, _STALLED_AFTER_PAUSES = 600, 5  # as for a hook
_STDERR_BYTES, _STDERR_LINES = 4000, 15
_STDERR_OF_RANK = "_{}_log.err"  # how submitit's name ends
_FIRST_EXIT = re.compile(
    r"^srun: error: (?P<host>\S+): task (?P<rank>\d{1,9}): (?P<ending>.*)\n.*Terminating StepId.*",
    re.MULTILINE,
)
_ENDED_BY_SLURM = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED|: (Terminated|Exited with exit code 14[03])\n")
_DEEPEST_SUB_RUN = 6
_TRAINING_FOLDERS = ("train", "training")
_OTHER_PHASES = {"val", "valid", "validation", "eval", "evaluation", "test"}


@dataclass(eq=False)
class Job:
    """The `main` run comes first in `runs`. An evaluator with a run of its own is a job too."""

    runs: list[Run]
    slurm: list[SlurmRecord] = field(default_factory=list)  # oldest first
    resumed_by: "Job | None" = None  # the later job that went on from this one
    has_next_trial: bool = False  # its search went on, so the end of its process says nothing about it
    first_trial: Run | None = None  # of the search that this trial has ended; that holds the launch's record

    @property
    def main(self) -> Run:
        return self.runs[0]

    @property
    def name(self) -> str:
        return self.main.name

    @cached_property
    def run(self) -> Run:
        """Return the run of the job's latest training, which may be a later fold's."""
        trainings = [
            (
                attempt.process_started_at or attempt.started,
                not attempt.closed_cleanly,
                run is self.main,
                place,
            )
            for place, run in enumerate(self.runs)
            if (attempt := run.deciding)
            and run.role is Role.SUB_RUN
            and not (attempt.is_sub_run or attempt.foreign)
            if attempt.first_step != attempt.last_step or (attempt.was_cut_short and attempt.is_training)
        ]
        if trainings and (own := self.main.deciding) is not None and self.main.submission is None:
            trainings.append((own.process_started_at or own.started, not own.closed_cleanly, True, 0))
            return self.runs[max(trainings)[-1]]
        return self.main

    @property
    def attempt(self) -> AttemptInfo | None:
        """Return the attempt whose end is the job's, or None if the job has not opened its log."""
        return self.run.deciding if self.main.submission is None else None

    @cached_property
    def living(self) -> list[AttemptInfo]:
        return [attempt for run in self.runs if run.is_counted for attempt in run.living]

    @property
    def began(self) -> float:
        submission, attempts = self.main.submission, self.main.overview.attempts
        return attempts[0].started if attempts else submission.submitted_at if submission else 0.0

    @cached_property
    def last_seen(self) -> float:
        writes = [it.last_write for run in self.runs if run.is_counted for it in run.overview.attempts[-3:]]
        return self.main.submission.submitted_at if self.main.submission else max(writes, default=0.0)

    @property
    def ids(self) -> set[str]:
        """Return the ids by which a scheduler or a person may know it."""
        attempts, submission = self.main.overview.attempts, self.main.launch
        own = {it for attempt in attempts for it in (attempt.job_id, attempt.array_task)}
        return {self.main.log.absolute().name, *own, submission.job_id if submission else ""} - {""}

    @cached_property
    def process(self) -> Process:
        run, attempt = self.run, self.attempt
        if self.main.submission is not None:
            return self._process_before_start()
        if attempt is None or run.overview.attempts[-1].foreign:
            return Process.UNKNOWN
        if self.has_next_trial and attempt.closed_cleanly and attempt.max_steps is None:
            return Process.COMPLETED
        if any(run.alerts_of(it, "failure") for it in run.living):
            return Process.RAISED
        if self.living:
            return Process.STALLED if self._is_stalled() else Process.ALIVE
        cause = attempt.cause or attempt.exit_cause or ""
        if attempt.ended == "signalled" or cause.startswith("SIG"):
            is_raised = run.alerts_of(attempt, "failure")
            return (
                Process.RAISED
                if is_raised
                else Process.INTERRUPTED
                if cause == "SIGINT"
                else Process.SIGNALLED
            )
        if cause or run.alerts_of(attempt, "failure"):
            return Process.RAISED
        launch, outcome = self._launched.launch, self._launched.outcome
        if outcome == "error":  # a command has failed, though not in the process that logged
            return Process.RAISED
        has_succeeded = outcome == "success"
        if not (attempt.ended or has_succeeded):
            return Process.KILLED
        if attempt.is_early_stop or attempt.has_reached_max_steps(run.overview.end):
            return Process.COMPLETED
        if outcome == "signalled":
            return Process.SIGNALLED
        if launch and launch.result and not (has_succeeded or attempt.has_process_finished):
            return Process.ALIVE if self._is_running_here() else Process.CLOSED
        if attempt.at_exit and not has_succeeded:
            return Process.EXITED
        return Process.RETURNED if attempt.max_steps is None else Process.FELL_SHORT

    @property
    def verdict(self) -> Verdict:
        attempt, standing = self.attempt, Standing.NOT_ASKED
        if self.slurm:
            standing = self.slurm[-1].standing(
                attempt.started if attempt else None, self.last_seen, self.slurm_step
            )
        return verdict_of(self.process, standing, has_diverged=bool(self.diverged_tags))

    @property
    def state(self) -> str:
        return self.verdict.state

    @property
    def needs_attention(self) -> bool:
        """Return whether `runs --check` fails for this job."""
        is_cancelled = any(record.was_cancelled_by_owner for record in self.slurm[-1:])
        is_looping = self.no_progress is not None and not is_cancelled
        return self.resumed_by is None and (self.verdict.needs_attention or is_looping)

    @cached_property
    def diverged_tags(self) -> list[str]:
        return _diverged_tags(self.run.overview) if self.main.submission is None else []

    @cached_property
    def no_progress(self) -> AlertNote | None:
        return _no_progress_alert(self.run)

    @property
    def eta_hours(self) -> float | None:
        latest = self.run.overview.latest.get("Speed/ETA_hours")
        return latest[1] if latest and self.living and self.state in ("running", "diverged") else None

    @property
    def outlasts_time_limit(self) -> bool:
        ends_at = self.attempt.provenance.ends_at if self.attempt else None
        return None not in (ends_at, self.eta_hours) and time.time() + 3600 * (self.eta_hours or 0) > (
            ends_at or 0
        )

    @property
    def slurm_step(self) -> str:
        return self.attempt.slurm_step if self.attempt else ""

    @property
    def query(self) -> JobQuery | None:
        """Return how to ask SLURM about the job, if it is one of SLURM's."""
        source = self.main.submission or self.attempt
        if source is None or source.scheduler != "slurm":
            return None
        user_id = source.user_id
        with suppress(OSError):
            user_id = self.main.log.stat().st_uid if user_id is None else user_id
        first_seen = self.last_seen if self.main.submission else self.began
        return JobQuery(source.job_id, source.cluster, user_id or 0, first_seen, self.last_seen)

    def slurm_record_of(self, attempt: AttemptInfo) -> SlurmRecord | None:
        """Return SLURM's record of how the job's start that this attempt ran in has ended, if it has."""
        if self.attempt is None or attempt.job_id != self.attempt.job_id:
            return None
        ended = [it for it in self.slurm if it.has_ended or it.state == "REQUEUED"]
        fitting = [
            it
            for it in ended
            if it.started and it.ended and it.started - 2 <= attempt.started <= it.ended + 2
        ]
        is_latest = attempt is self.attempt and ended and ended[-1] is self.slurm[-1]
        return fitting[-1] if fitting else ended[-1] if is_latest else None

    def endings(self, run: Run) -> list[str]:
        """Return how each attempt of one of its runs ended."""
        living = {it.process for it in self.living}
        return [ending_of(it, alive=it.process in living) for it in run.overview.attempts]

    @cached_property
    def stderr_tail(self) -> list[str]:
        """Return the last lines of the job's stderr, or of the rank whose exit has ended a launched job."""
        if (submission := self.main.submission) is not None:
            path, job_id, source = submission.stderr, submission.job_id, self.main.log / SUBMITTED_NAME
        elif (attempt := self.attempt) is not None:
            path, job_id, source = (
                attempt.provenance.stderr,
                attempt.array_task or attempt.job_id,
                self.run.log,
            )
        else:
            return []
        tail = _tail_of(path, job_id, source)
        first = first_exit_in(tail)
        if first is None or first["rank"] == "0" or not path.endswith(_STDERR_OF_RANK.format(0)):
            return tail
        path = path.removesuffix(_STDERR_OF_RANK.format(0)) + _STDERR_OF_RANK.format(first["rank"])
        return [*_tail_of(path, job_id, source), *first[0].splitlines()]

    def _is_stalled(self) -> bool:
        if self.run.liveness is Liveness.FROZEN or any(it.time_spent.is_stalled for it in self.living):
            return True
        # A hook watches itself. Of a script with none, we know only when it has logged.
        quiet_sec = time.time() - max(it.last_point_at or it.started for it in self.living)
        limit = max(_STALLED_AFTER_SEC, *(_STALLED_AFTER_PAUSES * it.longest_pause_sec for it in self.living))
        return quiet_sec > limit and all(it.is_plain for it in self.living)

    def _process_before_start(self) -> Process:
        if outcome := self.main.outcome:
            return Process.RETURNED if outcome == "success" else Process.DIED_UNOPENED
        return Process.DIED_UNOPENED if self._is_running_here() is False else Process.UNSTARTED

    @property
    def _launched(self) -> Run:
        return self.first_trial or self.main

    def _is_running_here(self) -> bool | None:
        """Return whether a job that was launched on this machine still runs, or None for any other job."""
        launch = self._launched.launch
        if launch is None or launch.scheduler or launch.host != socket.gethostname():
            return None
        if not re.fullmatch(r"\d{1,9}", launch.job_id):  # that is its controller's process id
            return None
        controller = process_status(int(launch.job_id))
        return controller is not None and not controller.has_ended


def ask_scheduler(jobs: Sequence[Job], *, about_all: bool = False, max_age_sec: float = 0.0) -> None:
    """Give the jobs SLURM's records, if their verdicts depend on those or `about_all` is set."""
    asked = [job for job in jobs if about_all or (asks_the_scheduler(job.process) and job.resumed_by is None)]
    queries = {job: query for job in asked if (query := job.query) is not None}
    answers = records_of(set(queries.values()), max_age_sec)
    for job, query in queries.items():
        job.slurm = answers.get(query, [])


def first_exit_in(stderr: Sequence[str]) -> "re.Match[str] | None":
    """Find the `rank` whose exit has made srun end the others, with its `host` and its `ending`."""
    text = "\n".join(stderr)
    first = next(reversed([*_FIRST_EXIT.finditer(text)]), None)
    return None if first is None or _ENDED_BY_SLURM.search(text, 0, first.end()) else first


def _tail_of(path: str, job_id: str, source: Path) -> list[str]:
    """Return a file's last lines, or none if it is not a readable output of the job."""
    with suppress(OSError, ValueError):
        if _is_own_output(Path(path), job_id, source):
            with open(path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _STDERR_BYTES))
                lines = masked(file.read(_STDERR_BYTES).decode(errors="replace")).splitlines()
            return [line for line in lines if line.strip()][-_STDERR_LINES:]
    return []


def _is_own_output(path: Path, job_id: str, source: Path) -> bool:
    """Return whether a file that a log names may be shown. Whoever can write the log has chosen the path.

    It must be the log's owner's, and either bear the job's id or be no more private than the log.
    """
    status, of_source = path.lstat(), source.stat()
    bears_id = job_id[:1].isdecimal() and job_id in path.name
    is_as_public = not of_source.st_mode & ~status.st_mode & (stat.S_IRGRP | stat.S_IROTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid == of_source.st_uid and (bears_id or is_as_public)


def _diverged_tags(overview: LogOverview) -> list[str]:
    """Return the losses whose latest point is not finite, and other tags that have stopped being finite."""
    found = []
    for tag, latest in overview.latest.items():
        summary = overview.summaries.get(tag)
        if latest is not None:
            is_finite = math.isfinite(latest[1])
        else:  # a rewind took its newest point
            is_finite = summary is None or not summary.non_finite_run
        metric, _, statistic = tag.rpartition("/")
        # One spike spoils an aggregate.
        is_aggregate = statistic in ("mean", "min", "max") and metric in overview.latest
        if is_finite or is_aggregate or tag.startswith(_NOT_METRICS):
            continue
        has_stopped = summary and summary.has_been_finite and summary.non_finite_run >= DIVERGED_AFTER_POINTS
        if is_loss(tag) or has_stopped:
            found.append(tag)
    return found


def _no_progress_alert(run: Run) -> AlertNote | None:
    """Return an alert if the latest attempts have all ended without getting the start step any further."""
    last = run.deciding
    if last is None or last.foreign or last.closed_cleanly:
        return None
    attempts = [
        it for it in run.overview.attempts if it.rank == last.rank and (it.is_training or it.was_cut_short)
    ]
    # Whether an attempt has got further shows only in the next one's start, unless it ran no step.
    fruitless = [last] if last.was_cut_short and last.last_step is None and last not in run.living else []
    start = last.start_step
    for attempt, _ in reversed(list(pairwise(attempts))):
        has_got_further = None not in (start, attempt.start_step) and (start or 0) > (attempt.start_step or 0)
        if has_got_further or not attempt.was_cut_short or (start is None and attempt.last_step is not None):
            break
        fruitless.append(attempt)
        start = start if attempt.start_step is None else attempt.start_step
    if len(fruitless) < _FRUITLESS_ATTEMPTS or _has_outlasted(last, fruitless):
        return None
    where = "its start" if start is None else f"step {start}"
    message = f"{len(fruitless)} attempts in a row have ended without getting the job past {where}"
    failures = [alert for attempt in fruitless for alert in run.alerts_of(attempt, "failure")]
    if failures:
        message += f"; in the latest, {failures[0].message}"
    return AlertNote("no_progress", start, message=message, attempt=run.number_of(fruitless[-1]))


def _has_outlasted(attempt: AttemptInfo, earlier: list[AttemptInfo]) -> bool:
    """Return whether an attempt has run so much longer than the earlier ones that their trouble is over."""
    longest = max(it.last_write - it.started for it in earlier)
    return attempt.last_write - attempt.started > max(
        _PROOF_OF_PROGRESS_SEC, _PROOF_OF_PROGRESS_TIMES * longest
    )


def jobs_of(runs: Sequence[Run], *, splits_trials: bool = True) -> list[Job]:
    """Set each run's role. A run that is a part of no other is the first of a job, and so may be a trial."""
    by_folder = {run.log.absolute(): run for run in runs}
    outer_of = {run: _outer(folder, by_folder) for folder, run in by_folder.items()}
    trials = _trials(outer_of) if splits_trials else set()
    jobs: dict[Run, Job] = {}
    # Outer runs come first, and Keras's `train` before its `validation`.
    for folder in sorted(by_folder, key=lambda it: (len(it.parts), it.name not in _TRAINING_FOLDERS, it)):
        run = by_folder[folder]
        outer = outer_of[run]
        run.role = _role_of(run, outer, jobs[outer].main if outer else None, is_trial=run in trials)
        if outer is None or run.role in (Role.MAIN, Role.BRANCH, Role.NAMED):
            jobs[run] = Job([run])
        else:
            jobs[run] = jobs[outer]
            jobs[run].runs.append(run)
    searches: defaultdict[Job, list[Job]] = defaultdict(list)
    for run in trials:
        if (outer := outer_of[run]) is not None and jobs[run].main is run:
            searches[jobs[outer]].append(jobs[run])
    for first, others in searches.items():
        *earlier, last = sorted([first, *others], key=lambda job: job.began)
        last.first_trial = first.main
        for job in earlier:
            job.has_next_trial = True
    return list(dict.fromkeys(jobs.values()))


def _outer(folder: Path, by_folder: dict[Path, Run]) -> Run | None:
    """Return the run that a folder is inside of, or for Keras's `validation` the `train` beside it."""
    beside = [folder.with_name(name) for name in _TRAINING_FOLDERS] if folder.name in _OTHER_PHASES else []
    parents = folder.parents[:_DEEPEST_SUB_RUN]
    for candidate in (*parents[:1], *beside, *parents[1:]):
        if candidate in by_folder:
            return by_folder[candidate]
        if is_logs_folder(candidate):
            break
    return None


def _trials(outer_of: dict[Run, Run | None]) -> set[Run]:
    """Return the trials of a search: inner runs to which one script has given other hyperparameters."""
    searches = defaultdict(list)
    for run, outer in outer_of.items():
        is_spare = run.log.name.startswith((ARCHIVE_PREFIX, ASIDE_PREFIX))
        # A hook's log is one training, whatever its writer's `add_hparams` is given.
        is_of_a_hook = outer is not None and any(it.tells_saves for it in outer.overview.attempts[:1])
        is_spare |= is_of_a_hook and any(it.is_sub_run for it in run.overview.attempts[:1])
        if outer is not None and run.overview.hparams_json and not (is_spare or run.parent):
            searches[outer, run.overview.attempts[0].process].append(run)
    for (outer, process), runs in searches.items():
        runs += (
            [outer] if outer.overview.hparams_json and outer.overview.attempts[0].process == process else []
        )
    differing = (runs for runs in searches.values() if len({it.overview.hparams_json for it in runs}) > 1)
    return {run for runs in differing for run in runs}


def _role_of(run: Run, outer: Run | None, main: Run | None, *, is_trial: bool) -> Role:
    """Go by what the logs state, then by our folder names, and for other writers by the nesting."""
    folder, first = run.log.absolute(), next(iter(run.overview.attempts), None)
    is_branch = first is not None and bool(first.parent) and not first.is_sub_run
    is_in_a_job = any(map(is_logs_folder, folder.parents[1:3]))
    if outer is None or main is None:
        return (
            Role.BRANCH
            if is_branch
            else Role.NAMED
            if is_in_a_job and not is_logs_folder(folder.parent)
            else Role.MAIN
        )
    if outer.role in (Role.ARCHIVE, Role.ASIDE):
        return outer.role
    if folder.name.startswith((ARCHIVE_PREFIX, ASIDE_PREFIX)):
        return Role.ARCHIVE if folder.name.startswith(ARCHIVE_PREFIX) else Role.ASIDE
    if first is not None and is_branch:
        return Role.BRANCH if first.parent == os.pardir or outer.role is not Role.BRANCH else Role.NAMED
    if is_trial:
        return Role.MAIN
    tags = run.overview.summaries
    is_recorded = any(os.path.relpath(folder, it.log) in it.sub_runs for it in (outer, main))
    is_same_script = first is not None and first.process in {it.process for it in outer.overview.attempts}
    is_inside = folder.parent == outer.log.absolute()
    if (
        run.overview.hparams_json
        and (is_recorded or is_inside)
        and all(it.points == 1 for it in tags.values())
    ):
        return Role.HPARAMS
    is_of_add_scalars = any(folder.name.startswith(f"{tag.replace('/', '_')}_") for tag in tags)
    if is_recorded or (first is not None and not first.foreign and is_same_script and not is_in_a_job):
        return Role.SUB_RUN
    if is_in_a_job:
        return Role.NAMED
    return Role.SUB_RUN if (is_inside and is_of_add_scalars) or folder.name in _OTHER_PHASES else Role.MAIN
