"""Works out what is news about a job, given what has been told of it before."""

import time

from vissl_tb.analysis.advice import cause_of, verdict_of
from vissl_tb.analysis.jobs import JobReport
from vissl_tb.analysis.states import NEEDS_ATTENTION
from vissl_tb.common.text import short_hash
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempt_info import numbers_of
from vissl_tb.log.read.liveness import DEAD_AFTER_SEC
from vissl_tb.watch.memory import JobMemory, WatchEvent


def news_of(job: JobReport, told: JobMemory, grace_sec: float, *, is_first_look: bool) -> list[WatchEvent]:
    """Return the events to tell of a job now, and note in `told` that they have been."""
    events = []
    state, attempt = job.state, 0 if job.deciding is None else job.number_of(job.deciding)
    is_bad = job.needs_attention and state in NEEDS_ATTENTION
    # A job that diverged stays so through its restarts, and that is no news.
    state_key = (
        state if state == "diverged" else f"{state} {job.submission.job_id if job.submission else attempt}"
    )
    is_waiting = is_bad and state_key != told.state and _is_in_grace(job, told, grace_sec)
    if not is_waiting:
        told.suspect_since = None
    has_new_state = (is_bad or state == "finished") and state_key != told.state and not is_waiting
    if has_new_state:
        told.state = state_key
        if is_bad or not is_first_look:
            events.append(_state_event(job))
    elif state == "running":
        told.state = ""
    # An alert and the state that it causes are one piece of news.
    twin = cause_of(job).alert if is_bad else None
    known, told.alerts = set(told.alerts), []
    for alert in job.overview.alerts:
        key = short_hash(repr((alert.attempt, alert.kind, alert.wall_time, alert.message)))
        is_twin = alert is twin and (has_new_state or alert.kind != "stall")
        if key not in known and not is_first_look:
            if (is_twin and is_waiting) or _may_be_a_crash_loop(job, alert):
                continue
            is_of_told_loop = alert.kind == "failure" and alert.attempt <= told.no_progress_until
            if not (is_twin or is_of_told_loop or _is_part_of_an_ending(job, alert)):
                events.append(_alert_event(job, alert))
        told.alerts.append(key)
    loop = job.no_progress if job.needs_attention else None
    if loop is not None and loop.attempt != told.no_progress_from:
        told.no_progress_from = loop.attempt
        events.append(_alert_event(job, loop))
    if loop is not None:
        told.no_progress_until = attempt
    return events


def is_settled(job: JobReport, told: JobMemory) -> bool:
    """Return whether nothing more can be told of a job until its files change."""
    is_with_slurm = any(record.is_waiting or record.is_active for record in job.slurm[-1:])
    is_undecided = job.submission is not None and job.state in ("queued", "unknown")
    return not (job.living or is_with_slurm or is_undecided or told.suspect_since is not None)


def _is_in_grace(job: JobReport, told: JobMemory, grace_sec: float) -> bool:
    """Return whether to wait, as a preempted job looks killed or failed until it is back in the queue."""
    may_be_requeued = job.state == "failed" and any(record.is_active for record in job.slurm[-1:])
    if job.state != "killed" and not may_be_requeued:
        return False
    now = time.time()
    last_write = job.deciding.last_write if job.deciding else now
    told.suspect_since = told.suspect_since or now
    return now - min(told.suspect_since, last_write + DEAD_AFTER_SEC) < grace_sec


def _may_be_a_crash_loop(job: JobReport, alert: AlertNote) -> bool:
    """Return whether SLURM has restarted the job after this failure, and it has not got further since.

    Then either `no_progress` will tell of it, in one message, or it is told once the job has got further.
    """
    attempts, last = job.overview.attempts, job.deciding
    if alert.kind != "failure" or not job.slurm_id or last is None or last.closed_cleanly:
        return False
    numbered = zip(numbers_of(attempts), attempts, strict=True)
    failed = next((attempt for numbers, attempt in numbered if alert.attempt in numbers), last)
    was_requeued = job.state == "queued" or failed.restart.partition(".")[0] != last.restart.partition(".")[0]
    return was_requeued and (last.start_step or 0) <= (failed.start_step or 0)


def _is_part_of_an_ending(job: JobReport, alert: AlertNote) -> bool:
    """Return whether a failure is only what a preemption or a `scancel` has caused."""
    if alert.kind != "failure":
        return False
    attempts = job.overview.attempts
    failed = [
        it for numbers, it in zip(numbers_of(attempts), attempts, strict=True) if alert.attempt in numbers
    ]
    records = filter(None, map(job.slurm_record_of, failed))
    return any(it.ended == "signalled" for it in failed) or any(
        record.state == "PREEMPTED" or record.was_cancelled_by_owner for record in records
    )


def _state_event(job: JobReport) -> WatchEvent:
    cause = cause_of(job)
    message = f"The job {verdict_of(job)}" + (f": {cause.text}" if cause.text else ".")
    event = WatchEvent(job.name, job.state, job.last_step, message=message, log=str(job.log))
    if cause.alert is not None:
        event.ranks, event.hosts = cause.alert.ranks, cause.alert.hosts
    elif job.state != "finished" and job.deciding is not None and job.submission is None:
        event.hosts = [job.deciding.host]
    return event


def _alert_event(job: JobReport, alert: AlertNote) -> WatchEvent:
    return WatchEvent(job.name, alert.kind, alert.step, alert.ranks, alert.hosts, alert.message, str(job.log))
