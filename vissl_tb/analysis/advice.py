"""Says in one sentence what has happened to a job, and what to do next."""

import re
from typing import NamedTuple

from vissl_tb.analysis.jobs import Job
from vissl_tb.cluster.slurm import FORGOTTEN
from vissl_tb.log.format.notes import AlertNote

_VERBS = {
    "finished": "has finished",
    "failed": "has failed",
    "diverged": "has diverged",
    "exited": "has exited with a code that is not known",
    "blocked": "is held, or can never start",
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
    "signalled": "Submit it again. It resumes from its last checkpoint.",
    "exited": "Check its exit code and its stderr.",
    "blocked": "Release it with `scontrol release`, or cancel it and mend what it waits for.",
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
_SCHEDULERS_LINE = re.compile(r"(srun|slurmstepd)\b|submitit (INFO|WARNING)|\[.*error: \*\*\*")


class Cause(NamedTuple):
    """Why a job is in its state, and the alert that says so, if there is one."""

    text: str
    alert: AlertNote | None


def headline_of(job: Job) -> str:
    """Complete the words "The job", as with "has failed, at step 41/150"."""
    verb = _VERBS.get(job.state, f"is {job.state}")
    if job.main.submission is not None:
        return f"{verb} before it opened its log" if job.state in ("failed", "stopped") else verb
    return verb if job.run.progress.startswith("-") else f"{verb}, at step {job.run.progress}"


def cause_of(job: Job, *, reads_stderr: bool = True) -> Cause:
    """Return what is known of why the job is in its state. The text may be empty."""
    state, attempt, parts, alert = job.state, job.attempt, [], None
    if attempt is not None and state in _TWIN_ALERTS:
        alerts = job.run.alerts_of(attempt, _TWIN_ALERTS[state])
        if state == "failed" and not alerts:  # a hang that ran into a timeout has only this
            alerts = job.run.alerts_of(attempt, "stall")
        alert = alerts[-1] if alerts else None
    if job.diverged_tags and state in ("diverged", "failed") and (alert is None or state == "failed"):
        parts.append(f"{job.diverged_tags[0]!r} is not finite")
    if alert is not None:
        parts.append(alert.message)
    elif state == "stalled" and attempt is not None and attempt.is_plain:
        parts.append("it has logged nothing for a long time")
    elif state == "unknown" and job.needs_attention:
        parts.append("SLURM does not answer")
    elif state == "failed":
        cause = attempt and (attempt.cause or attempt.exit_cause)
        parts += [f"it ended with {cause}"] if cause else []
        parts += _error_in(job.stderr_tail) if reads_stderr else []
    for record in job.slurm[-1:]:
        if (record.has_ended and record.state != FORGOTTEN) or state == "blocked":
            parts.append(f"SLURM says that {record.describe(job.slurm_step)}")
    return Cause("; ".join(parts), alert)


def next_step(job: Job) -> str:
    """Return what its owner should do about a job. It fits the first cause."""
    if job.resumed_by is not None:
        return f"Nothing. The job {job.resumed_by.name} has gone on from it."
    if any(record.was_cancelled_by_owner for record in job.slurm[-1:]):
        return "Nothing. Its owner has cancelled it."
    if job.no_progress is not None:
        return _NO_PROGRESS
    if job.diverged_tags and job.state == "failed":
        return _BY_STATE["diverged"]
    if job.outlasts_time_limit:
        return "It will not finish before its time limit. Make sure that it saves, and is requeued."
    slurms = [record.state_for(job.slurm_step) for record in job.slurm[-1:]]
    if job.state in ("killed", "failed", "signalled", "exited") and slurms and slurms[0] in _BY_SLURM_STATE:
        return _BY_SLURM_STATE[slurms[0]]
    return (
        "Ask `squeue` yourself." if job.state == "unknown" and job.needs_attention else _BY_STATE[job.state]
    )


def _error_in(stderr: list[str]) -> list[str]:
    """Return the line that names the error, passing over what the scheduler has printed after it."""
    own = [line for line in stderr if not _SCHEDULERS_LINE.match(line)]
    return [line for line in own if re.match(r"[\w.]*(Error|Exception)\b", line)][-1:] or own[-1:]
