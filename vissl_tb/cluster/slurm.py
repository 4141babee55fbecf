"""Runs `scontrol`, `squeue` and `sacct`, to requeue this job and to ask what has become of jobs.

SLURM's man pages ask for narrow and rare queries. So each names its user, and a known end is kept in a file.
"""

import json
import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from vissl_tb.common.files import replacing, state_folder
from vissl_tb.common.reporting import logger
from vissl_tb.common.typed_json import from_json, to_json

PATIENCE_SEC = 300  # SLURM mostly ends the job before this has passed
_TIMEOUT_SEC = 30
_POLL_SEC = 3
_REFUSALS = "Invalid job id|presently disabled|Only batch jobs|ermission denied|configuration|No such file"
REFRESH_SEC = 60  # between two questions about a job, for a command that looks again and again
_QUERY_TIMEOUT_SEC = 5
_MOST_JOBS = 5000  # one argument may have 128 kB
_MOST_KEPT = 50_000
_CLOCK_SKEW_SEC = 600
_LONGEST_QUEUE_SEC = 30 * 86400
FORGOTTEN = "FORGOTTEN"  # our state for a job that has left the queue, where there is no accounting
NO_ANSWER = "NO_ANSWER"
# A job in any other state, even one that we have never heard of, may still run.
_CUT_OFF = {"PREEMPTED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "CANCELLED"}
ENDED = {
    *_CUT_OFF,
    "BOOT_FAIL",
    "COMPLETED",
    "FAILED",
    "LAUNCH_FAILED",
    "OUT_OF_MEMORY",
    "REVOKED",
    FORGOTTEN,
}
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "SUSPENDED",
    "STOPPED",
    "REQUEUED",
    "REQUEUE_FED",
    "EXPEDITING",
    "POWER_UP_NODE",
}
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
# No other job's end will lift these reasons to wait.
_BLOCKING = re.compile(
    r"JobHeld|held|NeverSatisfied|BadConstraints|Invalid|NotAllowed|Partition(Time|Node)Limit|PartitionConfig|"
    r"PartitionInactive|PerJob|MaxWall|JobHoldMaxRequeue|ReservationDeleted",
    re.IGNORECASE,
)
_ENDINGS = {
    FORGOTTEN: "it is no longer in the queue",
    "OUT_OF_MEMORY": "it ran out of memory",
    "TIMEOUT": "it reached its time limit",
    "DEADLINE": "it reached its deadline",
    "NODE_FAIL": "a node failed",
    "BOOT_FAIL": "a node failed to boot",
    "PREEMPTED": "it was preempted",
    "REQUEUED": "it was requeued",
    "COMPLETED": "it completed, with exit code 0",
}


def requeue() -> bool:
    """Ask SLURM to requeue this job, and return whether it has agreed."""
    done = _scontrol("requeue", _job_id())
    if done.returncode > 0:  # below 0, the requeue's own TERM has killed it
        logger.warning("vissl_tb: `%s` failed: %s", " ".join(done.args), done.stderr.strip())
    return done.returncode <= 0


def is_being_ended() -> bool:
    """Return whether SLURM is cancelling or preempting this job. Requeueing would undo a `scancel`."""
    shown = _scontrol("show", "job", _job_id()).stdout
    return bool(re.search(r"JobState=(?!RUNNING)|PreemptTime=\d", shown))


def sit_out_grace_time() -> None:
    """Wait until a preempted job's GraceTime is over, if SLURM is older than 24.05.

    Those versions requeue a job only if it is still there at that time. Later ones requeue it when it exits,
    and a job that waited would run again after it had finished.
    """
    version = re.search(r"(\d+)\.(\d+)", _scontrol("--version").stdout)
    if version is None or (int(version[1]), int(version[2])) >= (24, 5):
        return
    while re.search(
        r"JobState=RUNNING.*PreemptTime=\d", _scontrol("show", "job", _job_id()).stdout, re.DOTALL
    ):
        time.sleep(_POLL_SEC)


def squeue(*arguments: str, timeout: float) -> "subprocess.CompletedProcess[str]":
    """Run `squeue` without the user's `SQUEUE_*` defaults, which would hide jobs."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    env["SLURM_TIME_FORMAT"] = "%s"
    return run_command(["squeue", "--noheader", "--all", *arguments], env, timeout)


def facts_of_this_job() -> dict[str, str | int | None]:
    """Return the fields of a `StartNote` that SLURM's variables give."""
    env = os.environ
    task = "_".join(env.get(f"SLURM_ARRAY_{name}_ID", "") for name in ("JOB", "TASK"))
    gpus, nodes = (env.get(f"SLURM_{name}", "") for name in ("GPUS_ON_NODE", "JOB_NUM_NODES"))
    return {
        "cluster": env.get("SLURM_CLUSTER_NAME", ""),
        "array_task": task if re.fullmatch(r"\d+_\d+", task) else "",
        "slurm_step": env.get("SLURM_STEP_ID", ""),
        "gpu_count": int(gpus) * int(nodes) if gpus.isdecimal() and nodes.isdecimal() else None,
    }


def stderr_and_end_of_this_job() -> tuple[str, float | None]:
    """Return the file that gets a real SLURM job's errors, and its time limit. A task has only a pipe."""
    if "SLURM_TASK_PID" not in os.environ or "SLURM_JOB_ID" not in os.environ:
        return "", None
    env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    shown = run_command(["scontrol", "show", "job", _job_id()], env, _TIMEOUT_SEC).stdout
    stderr, end = (re.search(it, shown, re.MULTILINE) for it in (r"^\s*StdErr=(.+)$", r"\bEndTime=(\d+)\s"))
    return stderr[1] if stderr else "", float(end[1]) if end else None


def _job_id() -> str:
    job_id = os.environ.get("SLURM_JOB_ID") or os.environ["SLURM_JOBID"]
    # One task of an array has the array's own id, which stands for them all.
    is_leader = os.environ.get("SLURM_ARRAY_JOB_ID") == job_id
    return f"{job_id}_{os.environ.get('SLURM_ARRAY_TASK_ID')}" if is_leader else job_id


def _scontrol(*arguments: str) -> "subprocess.CompletedProcess[str]":
    """Run `scontrol`, and try again for as long as the controller is busy."""
    deadline, env = time.monotonic() + PATIENCE_SEC, {**os.environ, "SLURM_TIME_FORMAT": "standard"}
    while True:
        done = run_command(["scontrol", *arguments], env, _TIMEOUT_SEC)
        if (
            done.returncode <= 0
            or re.search(_REFUSALS, done.stderr + done.stdout)
            or time.monotonic() > deadline
        ):
            return done
        time.sleep(_POLL_SEC)


def run_command(
    command: list[str], env: dict[str, str], timeout: float
) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


class Standing(Enum):
    """What the scheduler's answer means for a job."""

    NOT_ASKED = auto()
    NO_ANSWER = auto()
    WAITING = auto()
    BLOCKED = auto()  # it is held, or can never start
    ACTIVE = auto()
    RESTARTED = auto()  # it is active again, and has not yet opened its log
    COMPLETED = auto()
    STEP_COMPLETED = auto()  # so has the very step that ran the training
    CANCELLED = auto()  # by its owner
    CUT_OFF = auto()  # by the scheduler, while the training ran
    FAILED = auto()
    FAILED_AFTER_RESTART = auto()
    GONE = auto()  # it has ended, and that says nothing about the training


@dataclass
class SlurmRecord:
    """One start of a job, as SLURM knows it. A requeued job has several."""

    state: str
    started: float | None = None
    ended: float | None = None
    exit_code: str = ""  # as `code:signal`
    reason: str = ""  # for which it waits
    cancelled_by_other: bool = False
    steps: dict[str, str] = field(default_factory=dict)  # each step's state, by its number

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    @property
    def was_cancelled_by_owner(self) -> bool:
        return self.state == "CANCELLED" and not self.cancelled_by_other

    def standing(self, started: float | None, last_write: float, step: str) -> Standing:
        """Say what this, the job's latest record, means for an attempt.

        `started` is None if there is none.
        """
        has_restarted = started is not None and (self.started or 0) > started
        if self.state == NO_ANSWER:
            return Standing.NO_ANSWER
        if self.state in _HELD or (self.state == "PENDING" and _BLOCKING.search(self.reason)):
            return Standing.BLOCKED
        if not self.has_ended:
            return (
                Standing.WAITING
                if self.state in _WAITING
                else Standing.RESTARTED
                if has_restarted
                else Standing.ACTIVE
            )
        if self.was_cancelled_by_owner:
            return Standing.CANCELLED
        if self.state == "FAILED" and has_restarted:
            return Standing.FAILED_AFTER_RESTART
        if self.state in _CUT_OFF:  # or it struck a later part of the batch script
            return Standing.CUT_OFF if (self.ended or 0) - last_write < _CLOCK_SKEW_SEC else Standing.GONE
        state = self.steps.get(step, self.state)
        if state == "COMPLETED":
            return Standing.STEP_COMPLETED if step in self.steps else Standing.COMPLETED
        return Standing.GONE if state == FORGOTTEN else Standing.FAILED

    def state_for(self, step: str) -> str:
        """Return the state, or the cause that only a step has. The job itself then just says FAILED."""
        last = [*self.steps.values()][-1:] if self.state == "FAILED" else []
        is_out_of_memory = "OUT_OF_MEMORY" in ([self.steps[step]] if step in self.steps else last)
        return "OUT_OF_MEMORY" if is_out_of_memory else self.state

    def describe(self, step: str = "") -> str:
        """Complete the words "SLURM says that"."""
        state = self.state_for(step)
        if state in _HELD or state == "PENDING":
            reason = self.reason if self.reason not in ("", "None") else "held" * (state in _HELD)
            return f"it is waiting ({reason})" if reason else "it is waiting"
        if state == "CANCELLED":
            return (
                "someone other than its owner cancelled it" if self.cancelled_by_other else "it was cancelled"
            )
        code, _, signal = self.exit_code.partition(":")
        if state == "FAILED" and signal not in ("", "0"):
            return f"it was ended by signal {signal}"
        if state == "FAILED":
            return f"it failed, with exit code {code}" if code else "it failed"
        if state == "COMPLETED" and self.steps.get(step, state) != state:
            return "the step of the training did not complete, but the batch script did"
        return _ENDINGS.get(state, f"it is {state.lower()}")


class JobQuery(NamedTuple):
    """Names one job among all that have had its id, on any cluster."""

    job_id: str
    cluster: str
    user_id: int
    first_seen: float
    last_seen: float  # its last write, or its submission

    @property
    def key(self) -> str:
        return f"{self.cluster}/{self.job_id}/{self.last_seen:.3f}"


Answers = dict[JobQuery, list[SlurmRecord]]
_recent: dict[JobQuery, tuple[float, list[SlurmRecord]]] = {}


def records_of(queries: Collection[JobQuery], max_age_sec: float = 0.0) -> Answers:
    """Return each job's records, oldest first. An answer that is not final is reused for `max_age_sec`."""
    global _recent
    if not queries:
        return {}
    ends, now = _known_ends(), time.monotonic()
    answers: Answers = {
        it: from_json(ends[it.key], list[SlurmRecord]) or [] for it in queries if it.key in ends
    }
    _recent = {query: answer for query, answer in _recent.items() if now - answer[0] < max_age_sec}
    answers |= {query: _recent[query][1] for query in queries if query in _recent}
    groups = defaultdict(list)
    for query in queries if shutil.which("squeue") or shutil.which("sacct") else ():
        if query not in answers and re.fullmatch(r"\d+(_\d+)?", query.job_id):
            groups[query.cluster, query.user_id].append(query)
    has_new_ends = False
    for group in groups.values():
        for first in range(0, len(group), _MOST_JOBS):
            new, is_complete = _ask(group[first : first + _MOST_JOBS])
            answers |= new
            _recent |= {query: (now, records) for query, records in new.items()}
            final = {it.key: records for it, records in new.items() if is_complete and is_final(records)}
            ends, has_new_ends = ends | final, has_new_ends or bool(final)
    if has_new_ends:
        _keep_ends(ends)
    return answers


def is_final(records: list[SlurmRecord]) -> bool:
    """Return whether the job will never run again. It may pass through these states on its way back."""
    last = records[-1]
    may_return = last.state in ("PREEMPTED", "NODE_FAIL", "TIMEOUT") and time.time() - (last.ended or 0) < 60
    return last.has_ended and not may_return


def _ask(queries: list[JobQuery]) -> tuple[Answers, bool]:
    """Ask about the jobs of one user on one cluster. Also return whether both commands have answered."""
    cluster = queries[0].cluster
    options = [f"--user={queries[0].user_id}", f"--jobs={','.join(sorted({it.job_id for it in queries}))}"]
    if cluster and cluster != _own_cluster():
        options.append(f"--clusters={cluster}")
    held = _from_squeue(options)
    history = _from_sacct(options, min(it.first_seen for it in queries) - _LONGEST_QUEUE_SEC)
    answers = {}
    for query in queries:
        records = _own_records((history or {}).get(query.job_id, []), query)
        latest, submitted = (held or {}).get(query.job_id, (None, 0.0))
        if latest is not None and submitted < query.last_seen + 86400:  # or its id has come round again
            records = [it for it in records if it.has_ended or it.state == "REQUEUED"]
            # `sacct` knows more about an end, but may lag behind.
            is_told = latest.has_ended and records and records[-1].state != "REQUEUED"
            is_told = is_told and (records[-1].started or 0) >= (latest.started or 0) - 2
            records += [] if is_told else [latest]
        elif not records or (held is not None and not records[-1].has_ended):
            records.append(SlurmRecord(NO_ANSWER if held is None else FORGOTTEN))
        answers[query] = records
    return answers, held is not None and history is not None


def _own_records(records: list[SlurmRecord], query: JobQuery) -> list[SlurmRecord]:
    """Leave out the records of earlier and later jobs with the same id."""
    own: list[SlurmRecord] = []
    for record in records:
        before = own[-1] if own else None
        is_earlier = (record.ended or query.first_seen) < query.first_seen - _CLOCK_SKEW_SEC
        began_later = (record.started or 0) > max(
            query.last_seen, (before and before.ended) or 0
        ) + _LONGEST_QUEUE_SEC / 2
        if not (is_earlier or began_later):
            own.append(record)
    return own


def _from_squeue(options: list[str]) -> dict[str, tuple[SlurmRecord, float]] | None:
    """Return each job's record and the time of its submission, under its ids, or None with no answer."""
    done = squeue(
        "--states=all", "--array", *options, "--format=%A|%T|%S|%r|%V|%e|%i", timeout=_QUERY_TIMEOUT_SEC
    )
    if done.returncode and "Invalid job id" not in done.stderr:
        return None
    found = {}
    for line in done.stdout.splitlines():
        job_id, state, started, reason, submitted, ended, task, *_ = [*line.strip().split("|"), *[""] * 6]
        record = SlurmRecord(state or "PENDING", _time_of(started), reason=reason)
        record.ended = _time_of(ended) if record.has_ended else None
        found[task] = record, _time_of(submitted) or 0.0
        found.setdefault(job_id, found[task])
    return found


def _from_sacct(options: list[str], since: float) -> dict[str, list[SlurmRecord]] | None:
    """Return each job's records under its ids, or None if there is accounting but it does not answer."""
    start = time.strftime("--starttime=%Y-%m-%dT%H:%M:%S", time.localtime(min(max(0.0, since), time.time())))
    fields = "--format=JobIDRaw,State,ExitCode,Start,End,UID,JobID"
    env = {name: value for name, value in os.environ.items() if not name.startswith("SACCT_")}
    command = ["sacct", "--noheader", "--parsable2", "--duplicates", start, *options, fields]
    done = run_command(command, {**env, "SLURM_TIME_FORMAT": "%s"}, _QUERY_TIMEOUT_SEC)
    if done.returncode and not re.search("disabled|No such file", done.stderr):
        return None
    records: dict[str, list[SlurmRecord]] = {}
    for line in done.stdout.splitlines():
        name, state, exit_code, started, ended, owner, task, *_ = [*line.split("|"), *[""] * 6]
        job_id, _, step = name.partition(".")
        if state and step and step != "extern" and records.get(job_id):
            # Rows of steps follow all of a requeued job's rows.
            began, starts = _time_of(started), records[job_id]
            own = [it for it in starts if began is None or (it.started or began + 1) <= began] or starts
            own[-1].steps[step] = state.split()[0]
        elif state and not step:
            canceller = re.fullmatch(r"CANCELLED by (\d+)", state)
            record = SlurmRecord(state.split()[0], _time_of(started), _time_of(ended), exit_code)
            record.cancelled_by_other = canceller is not None and owner not in ("", canceller[1])
            records.setdefault(job_id, []).append(record)
            records[task or job_id] = records[job_id]
    return records


def _own_cluster() -> str:
    """Return the cluster that a command with no `--clusters` asks. That option needs accounting."""
    with (
        suppress(OSError),
        open(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"), errors="replace") as file,
    ):
        if name := re.search(r"^\s*ClusterName=(\S+)", file.read(), re.IGNORECASE | re.MULTILINE):
            return name[1].lower()
    shown = run_command(["scontrol", "show", "config"], dict(os.environ), _QUERY_TIMEOUT_SEC).stdout
    return name[1] if (name := re.search(r"^ClusterName\s*=\s*(\S+)", shown, re.MULTILINE)) else ""


def _time_of(text: str) -> float | None:
    return float(text) if text.isdecimal() else None


def _known_ends() -> dict[str, object]:
    with suppress(OSError, RecursionError, TypeError, ValueError):
        return dict(json.loads((state_folder() / "slurm-ends.json").read_bytes()))
    return {}


def _keep_ends(ends: dict[str, object]) -> None:
    with suppress(OSError):
        state_folder().mkdir(0o700, parents=True, exist_ok=True)
        with replacing(state_folder() / "slurm-ends.json", mode=0o600) as file:
            file.write(json.dumps(dict([*ends.items()][-_MOST_KEPT:]), default=to_json).encode())
