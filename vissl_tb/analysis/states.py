"""Decides a job's state. `runs`, `why`, `watch`, the report and the tab all go by `state_of`."""

import math
import os
import socket
from contextlib import suppress
from itertools import pairwise

from vissl_tb.analysis.job_facts import JobFacts
from vissl_tb.cluster.slurm_records import FORGOTTEN, SlurmRecord
from vissl_tb.common.metric_names import DIVERGED_AFTER_POINTS, is_loss
from vissl_tb.common.processes import process_status
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempt_info import AttemptInfo
from vissl_tb.log.read.liveness import Liveness
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.submission import Submission

NEEDS_ATTENTION = ("stalled", "diverged", "failed", "killed")
# A NaN in these is no divergence. Under a loss scaler, gradients that are not finite are routine.
_NOT_METRICS = ("Speed/", "System/", "Gradient_norms/", "Training/Gradient_norm")
_FRUITLESS_ATTEMPTS = 3
_PROOF_OF_PROGRESS_SEC, _PROOF_OF_PROGRESS_TIMES = 3600, 10


def state_of(job: JobFacts) -> str:
    """Return the job's state in one word. `docs/health.md` defines each."""
    record = job.slurm[-1] if job.slurm else None
    if job.submission is not None:
        return _state_before_start(job.submission, record)
    attempt = job.deciding
    if attempt is None or job.overview.attempts[-1].foreign:
        return "unknown"
    if job.living:
        if any(_has_failed(job, it) for it in job.living):
            return "failed"
        if job.liveness is Liveness.FROZEN or any(it.time_spent.is_stalled for it in job.living):
            return "stalled"
        return "diverged" if diverged_tags(job.overview) else "running"
    state = _how_it_ended(job, attempt)
    if record is not None and state != "finished":
        state = _as_slurm_knows_it(state, attempt, record)
    is_cancelled = record is not None and record.was_cancelled_by_owner
    if state in ("finished", "stopped", "exited", "signalled") and not is_cancelled:
        return "diverged" if diverged_tags(job.overview) else state
    return state


def diverged_tags(overview: LogOverview) -> list[str]:
    """Return the losses whose latest point is not finite, and other tags that have stopped being finite."""
    found = []
    for tag, latest in overview.latest.items():
        summary = overview.summaries.get(tag)
        if latest is not None:
            is_finite = math.isfinite(latest[1])
        else:  # a rewind took its newest point
            is_finite = summary is None or not summary.non_finite_run
        metric, _, statistic = tag.rpartition("/")
        is_aggregate = (
            statistic in ("mean", "min", "max") and metric in overview.latest
        )  # one spike spoils it
        if is_finite or is_aggregate or tag.startswith(_NOT_METRICS):
            continue
        has_stopped = summary and summary.has_been_finite and summary.non_finite_run >= DIVERGED_AFTER_POINTS
        if is_loss(tag) or has_stopped:
            found.append(tag)
    return found


def no_progress_alert(job: JobFacts) -> AlertNote | None:
    """Return an alert if the latest attempts have all ended without getting the start step any further."""
    last = job.deciding
    if last is None or last.foreign or last.closed_cleanly:
        return None
    attempts = [
        it for it in job.overview.attempts if it.rank == last.rank and (it.is_training or it.was_cut_short)
    ]
    # Whether an attempt has got further shows only in the next one's start, unless it ran no step.
    fruitless = [last] if last.was_cut_short and last.last_step is None and last not in job.living else []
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
    failures = [alert for attempt in fruitless for alert in job.alerts_of(attempt, "failure")]
    if failures:
        message += f"; in the latest, {failures[0].message}"
    return AlertNote("no_progress", start, message=message, attempt=job.number_of(fruitless[-1]))


def _has_outlasted(attempt: AttemptInfo, earlier: list[AttemptInfo]) -> bool:
    """Return whether an attempt has run so much longer than the earlier ones that their trouble is over."""
    longest = max(it.last_write - it.started for it in earlier)
    return attempt.last_write - attempt.started > max(
        _PROOF_OF_PROGRESS_SEC, _PROOF_OF_PROGRESS_TIMES * longest
    )


def _has_failed(job: JobFacts, attempt: AttemptInfo) -> bool:
    return bool(job.alerts_of(attempt, "failure")) or (attempt.ended == "closed" and bool(attempt.cause))


def _how_it_ended(job: JobFacts, attempt: AttemptInfo) -> str:
    """Return the state of a job whose writer is gone, by its log alone."""
    if _has_failed(job, attempt):
        return "failed"
    if attempt.ended != "closed":
        return "signalled" if attempt.ended else "killed"
    if attempt.has_reached_max_steps(job.overview.end):
        return "finished"
    if attempt.at_exit:
        return "exited"
    return "finished" if attempt.max_steps is None else "stopped"


def _as_slurm_knows_it(state: str, attempt: AttemptInfo, record: SlurmRecord) -> str:
    has_restarted = (record.started or 0) > attempt.started
    if record.is_waiting or (record.is_active and has_restarted):  # then it has not yet opened its log
        return "queued"
    if record.was_cancelled_by_owner:
        return "stopped"
    if state == "exited" and record.state in ("FAILED", "OUT_OF_MEMORY"):
        return "failed"
    if state == "signalled" and record.state == "FAILED" and has_restarted:
        return "failed"  # it was requeued, and died before it opened its log
    return "exited" if state == "killed" and record.state == "COMPLETED" else state


def _state_before_start(submission: Submission, record: SlurmRecord | None) -> str:
    if record is not None and (record.is_waiting or record.is_active):
        return "queued"
    if record is not None and record.was_cancelled_by_owner:
        return "stopped"
    with suppress(OSError), open(submission.result, "rb") as file:
        return "exited" if b"success" in file.read(32) else "failed"  # a pickle, which is not ours to load
    has_begun = os.path.exists(submission.stderr)
    if record is not None:
        return "stopped" if record.state == FORGOTTEN and not has_begun else "failed"
    if submission.scheduler or submission.host != socket.gethostname() or not submission.job_id.isdecimal():
        return "unknown" if has_begun else "queued"
    controller = process_status(int(submission.job_id))  # a local job's id is its controller's process id
    return "failed" if controller is None or controller.has_ended else "queued"
