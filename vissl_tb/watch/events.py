"""Works out what is news about a job, and remembers across restarts what has been told and what is owed."""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.story import cause_of, headline_of
from vissl_tb.analysis.verdicts import Process
from vissl_tb.cluster.slurm import is_final
from vissl_tb.common.files import replacing, state_folder
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.text import short_hash
from vissl_tb.common.typed_json import from_json, to_json
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempts import DEAD_AFTER_SEC, numbers_of

_RANKS_MAY_FAIL_FOR_SEC = 3600  # after rank 0 has closed the log; such a failure changes no event file
_CUT_SHORT = (Process.KILLED, Process.SIGNALLED, Process.CLOSED)


@dataclass
class WatchEvent:
    """One thing to tell. All fields but the last are the public JSON of `watch --command`."""

    run: str = ""
    kind: str = ""
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    message: str = ""
    log: str = ""  # the absolute folder, for the `why` command


@dataclass
class JobMemory:
    """What has been told of one job."""

    settled_as: str = ""  # the signature of its files, if nothing can happen until they change
    state: str = ""  # the state that was told last, with its attempt
    alerts: list[str] = field(default_factory=list)  # a hash of each alert in the index that was told
    no_progress_from: int | None = None  # the first attempt of the crash loop that was told
    no_progress_until: int = 0  # and its last so far
    is_damaged: bool = False
    suspect_since: float | None = None  # when it was first seen in a state that gets a grace time


@dataclass
class Memory:
    """The state file's content."""

    folders: list[str] = field(default_factory=list)  # those that have had their first look
    jobs: dict[str, JobMemory] = field(default_factory=dict)  # by the log's absolute path
    undelivered: dict[str, list[WatchEvent]] = field(default_factory=dict)  # by a hash of the receiver
    receivers: list[str] = field(default_factory=list)  # those hashes, as of the last look
    unreadable: list[str] = field(default_factory=list)  # the folders that were told to be so


class StateFile:
    """Loads and saves a `Memory`. If the file cannot be written, the watcher goes on with a warning."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self) -> Memory:
        try:
            saved = self.path.read_bytes()
        except FileNotFoundError:
            return Memory()
        with suppress(RecursionError, ValueError):
            fields = json.loads(saved or '{"jobs": {}}')
            if isinstance(fields, dict) and "jobs" in fields and (memory := from_json(fields, Memory)):
                return memory
        logger.warning("vissl_tb: %s is damaged, so this is a first look. It is kept as .old", self.path)
        os.replace(self.path, self.path.with_name(f"{self.path.name}.old"))
        return Memory()

    def save(self, memory: Memory) -> None:
        try:
            with replacing(self.path, mode=0o600) as file:
                file.write(json.dumps(memory, default=to_json).encode())
        except OSError as error:
            logger.warning("vissl_tb: cannot write %s: %s. A restart may repeat messages.", self.path, error)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second watcher with this file from telling everything twice."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self.path.with_name(f".{self.path.name}.lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another watcher is using {self.path}; give this one its own --state"
                ) from None
            except OSError:
                pass  # this file system has no locks
            yield


def default_state_path(folders: Sequence[Path]) -> Path:
    """Return a file in the user's state folder that is the same whenever these folders are watched."""
    name = short_hash("\0".join(sorted(str(folder) for folder in folders)))
    return state_folder() / f"watch-{name}.json"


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
    is_undecided = job.state in ("queued", "running", "unknown") and job.process is not Process.UNKNOWN
    has_other_ranks = job.main.launch and job.attempt and (job.attempt.world_size or 1) > 1
    is_undecided |= bool(has_other_ranks) and time.time() - job.last_seen < _RANKS_MAY_FAIL_FOR_SEC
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
    if told.suspect_since is None or told.suspect_since < job.last_seen <= now:  # it has been back since
        told.suspect_since = now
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
