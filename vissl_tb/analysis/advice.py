"""Says in one sentence what has happened to a job, and what to do next."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vissl_tb.analysis.jobs import JobReport
from vissl_tb.analysis.states import diverged_tags
from vissl_tb.cluster.slurm_records import FORGOTTEN
from vissl_tb.common.file_names import SUBMITTED_NAME
from vissl_tb.common.secrets import masked
from vissl_tb.log.format.notes import AlertNote

_VERBS = {
    "finished": "has finished",
    "failed": "has failed",
    "diverged": "has diverged",
    "exited": "has exited without closing its log",
    "killed": "was killed",
    "signalled": "was signalled, and has stopped",
    "stopped": "was stopped",
    "unknown": "is in an unknown state",
}
_BY_STATE = {
    "running": "Nothing. It is running.",
    "queued": "Nothing. It has not started yet, or will start again by itself.",
    "finished": "Nothing. It has finished.",
    "stopped": "If it should go on, submit it again.",
    "signalled": "If it was not requeued, submit it again. It resumes from its last checkpoint.",
    "exited": "Check its exit code and its stderr. For a firm verdict, close the log in the script.",
    "stalled": "Look at the stack of the rank that the alert names. If it does not go on, requeue the job.",
    "diverged": "Go back to a checkpoint from before the first NaN, with a lower rate or with clipping.",
    "failed": "Fix the error, and submit the job again.",
    "killed": "Look at the end of its stderr for the cause, such as a lack of memory. Then submit it again.",
    "unknown": "For a verdict, start the script with `vissl-tb run`.",
}
_BY_SLURM_STATE = {
    "OUT_OF_MEMORY": "Ask for more memory, or use fewer loader workers. Then submit it again.",
    "TIMEOUT": "Submit it again with a longer time limit, or let a PreemptionGuard requeue it in time.",
    "NODE_FAIL": "Submit it again. `vissl-tb runs --hosts` shows whether that node keeps failing.",
    "PREEMPTED": "Submit it again, and with --requeue, so that it comes back by itself.",
}
_NO_PROGRESS = (
    "Cancel it, as it keeps starting from the same step. Fix the error if there is one. Otherwise save "
    "sooner and more often, and check that the script loads what it saves."
)
_TWIN_ALERTS = {"failed": "failure", "stalled": "stall", "diverged": "non_finite"}
_STDERR_BYTES, _STDERR_LINES = 4000, 15


class Cause(NamedTuple):
    """Why a job is in its state, and the alert that says so, if there is one."""

    text: str
    alert: AlertNote | None


def verdict_of(job: JobReport) -> str:
    """Complete the words "The job", as with "has failed, at step 41/150"."""
    verb = _VERBS.get(job.state, f"is {job.state}")
    if job.submission is not None:
        return f"{verb} before it opened its log" if job.state in ("failed", "stopped") else verb
    return verb if job.progress.startswith("-") else f"{verb}, at step {job.progress}"


def cause_of(job: JobReport, *, reads_stderr: bool = True) -> Cause:
    """Return what is known of why the job is in its state. The text may be empty."""
    state, parts, alert = job.state, [], None
    if job.submission is None and job.deciding is not None and state in _TWIN_ALERTS:
        alerts = job.alerts_of(job.deciding, _TWIN_ALERTS[state])
        if state == "failed" and not alerts:  # a hang that ran into a timeout has only this
            alerts = job.alerts_of(job.deciding, "stall")
        alert = alerts[-1] if alerts else None
    if alert is not None:
        parts.append(alert.message)
    elif state == "diverged":
        parts.append(f"{diverged_tags(job.overview)[0]!r} is not finite")
    elif state == "failed" and job.submission is not None:
        parts += stderr_tail(job)[-1:] if reads_stderr else []
    elif state == "failed" and job.deciding is not None and job.deciding.cause:
        parts.append(f"it ended with {job.deciding.cause}")
    if job.slurm and not job.slurm[-1].is_active and job.slurm[-1].state != FORGOTTEN:
        parts.append(f"SLURM says that {job.slurm[-1].describe()}")
    return Cause("; ".join(parts), alert)


def next_step(job: JobReport) -> str:
    """Return what its owner should do about a job."""
    if job.resumed_by:
        return f"Nothing. The job {job.resumed_by} has gone on from it."
    if any(record.was_cancelled_by_owner for record in job.slurm[-1:]):
        return "Nothing. Its owner has cancelled it."
    if job.no_progress is not None:
        return _NO_PROGRESS
    has_ended_early = job.state in ("killed", "failed", "signalled", "exited")
    if has_ended_early and job.slurm and job.slurm[-1].state in _BY_SLURM_STATE:
        return _BY_SLURM_STATE[job.slurm[-1].state]
    return _BY_STATE[job.state]


def stderr_tail(job: JobReport) -> list[str]:
    """Return the last lines of the job's stderr, or none if that is not a readable file of the job's own."""
    if job.submission is not None:
        path, job_id, source = job.submission.stderr, job.submission.job_id, job.log / SUBMITTED_NAME
    elif job.deciding is not None:
        path, job_id, source = job.deciding.provenance.stderr, job.deciding.job_id, job.log
    else:
        return []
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
