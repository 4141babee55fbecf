"""Works out what is news about a job, given what has been told of it before."""

import time

from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.story import cause_of, headline_of
from vissl_tb.analysis.verdicts import Process
from vissl_tb.cluster.slurm import is_final
from vissl_tb.common.text import short_hash
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempts import DEAD_AFTER_SEC, numbers_of
from vissl_tb.watch.memory import JobMemory, WatchEvent

_CUT_SHORT = (Process.KILLED, Process.SIGNALLED)


def news_of(job: Job, told: JobMemory, grace_sec: float, *, is_first_look: bool) -> list[WatchEvent]:
    """Return the events to tell of a job now, and note in `told` that they have been."""
    events = []
    state, attempt = job.state, 0 if job.attempt is None else job.run.number_of(job.attempt)
    is_bad = job.needs_attention and job.verdict.needs_attention
    has_ended_well = job.resumed_by is None and (
        state == "finished" or (state, job.process) == ("stopped", Process.FELL_SHORT)
    )
    # A job that diverged stays so through its restarts, and that is no news.
    state_key = (
        state
        if state == "diverged"
        else f"{state} {job.main.submission.job_id if job.main.submission else attempt}"
    )
    is_waiting = (is_bad or has_ended_well) and state_key != told.state and _is_in_grace(job, told, grace_sec)
    if not is_waiting:
        told.suspect_since = None
    has_new_state = (is_bad or has_ended_well) and state_key != told.state and not is_waiting
    if has_new_state:
        told.state = state_key
        if is_bad or not is_first_look:
            events.append(_state_event(job))
    elif state == "running" or (state == "queued" and told.state.startswith(("blocked", "unknown"))):
        told.state = ""
    if any(run.is_damaged for run in job.runs) and not told.is_damaged:
        told.is_damaged = True
        message = (
            "Its event file is damaged, and TensorBoard stops reading there. `vissl-tb compact` mends a copy."
        )
        events.append(WatchEvent(job.name, "damaged", message=message, log=str(job.main.log)))
    # An alert and the state that it causes are one piece of news.
    twin = cause_of(job).alert if is_bad else None
    known, told.alerts = set(told.alerts), []
    for alert in job.run.overview.alerts:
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


def is_settled(job: Job, told: JobMemory) -> bool:
    """Return whether nothing more can be told of a job until its files change."""
    is_with_slurm = bool(job.slurm) and not is_final(job.slurm)
    is_undecided = job.process is Process.UNSTARTED and job.state in ("queued", "unknown")
    return not (job.living or is_with_slurm or is_undecided or told.suspect_since is not None)


def _is_in_grace(job: Job, told: JobMemory, grace_sec: float) -> bool:
    """Return whether to wait, as a preempted job looks ended until it is back in the queue."""
    may_come_back = bool(job.slurm) and not is_final(job.slurm)
    if (
        job.state in ("stalled", "blocked")
        or job.living
        or not (may_come_back or (job.process in _CUT_SHORT and not job.slurm))
    ):
        return False
    now = time.time()
    told.suspect_since = told.suspect_since or now
    since = told.suspect_since if may_come_back else min(told.suspect_since, job.last_seen + DEAD_AFTER_SEC)
    return now - since < grace_sec


def _may_be_a_crash_loop(job: Job, alert: AlertNote) -> bool:
    """Return whether SLURM has restarted the job after this failure, and it has not got further since.

    Then either `no_progress` will tell of it, in one message, or it is told once the job has got further.
    """
    attempts, last = job.run.overview.attempts, job.attempt
    if alert.kind != "failure" or job.query is None or last is None or last.closed_cleanly:
        return False
    numbered = zip(numbers_of(attempts), attempts, strict=True)
    failed = next((attempt for numbers, attempt in numbered if alert.attempt in numbers), last)
    was_requeued = job.state == "queued" or failed.restart.partition(".")[0] != last.restart.partition(".")[0]
    return was_requeued and (last.start_step or 0) <= (failed.start_step or 0)


def _is_part_of_an_ending(job: Job, alert: AlertNote) -> bool:
    """Return whether a failure is only what a preemption or a `scancel` has caused."""
    if alert.kind != "failure":
        return False
    attempts = job.run.overview.attempts
    failed = [
        it for numbers, it in zip(numbers_of(attempts), attempts, strict=True) if alert.attempt in numbers
    ]
    records = filter(None, map(job.slurm_record_of, failed))
    return any(it.ended == "signalled" for it in failed) or any(
        record.state == "PREEMPTED" or record.was_cancelled_by_owner for record in records
    )


def _state_event(job: Job) -> WatchEvent:
    cause = cause_of(job)
    message = f"The job {headline_of(job)}" + (f": {cause.text}" if cause.text else ".")
    event = WatchEvent(job.name, job.state, job.run.last_step, message=message, log=str(job.main.log))
    if cause.alert is not None:
        event.ranks, event.hosts = cause.alert.ranks, cause.alert.hosts
    elif job.verdict.needs_attention and job.attempt is not None and job.main.submission is None:
        event.hosts = [job.attempt.host]
    return event


def _alert_event(job: Job, alert: AlertNote) -> WatchEvent:
    return WatchEvent(
        job.name, alert.kind, alert.step, alert.ranks, alert.hosts, alert.message, str(job.main.log)
    )
