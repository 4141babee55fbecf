"""Asks SLURM what has become of jobs: `squeue` for those that it holds, and `sacct` for why they ended."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from vissl_tb.cluster.slurm import run_command, squeue

_TIMEOUT_SEC = 5
_MOST_JOBS = 5000  # one argument may have 128 kB
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "SUSPENDED",
    "REQUEUED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
FORGOTTEN = "FORGOTTEN"  # our state for a job that has left the queue, where there is no accounting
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


@dataclass
class SlurmRecord:
    """One start of a job, as SLURM knows it. A requeued job has several."""

    state: str
    started: float | None = None
    ended: float | None = None
    exit_code: str = ""  # as `code:signal`
    reason: str = ""  # for which it waits
    cancelled_by_other: bool = False
    is_held: bool = False  # `squeue` has it, so it is the job's latest

    @property
    def is_waiting(self) -> bool:
        return self.is_held and self.state in _WAITING

    @property
    def is_active(self) -> bool:
        return self.is_held and self.state in ("RUNNING", "COMPLETING")

    @property
    def was_cancelled_by_owner(self) -> bool:
        return self.state == "CANCELLED" and not self.cancelled_by_other

    def describe(self) -> str:
        """Complete the words "SLURM says that"."""
        if self.is_waiting:
            return f"it is waiting ({self.reason})" if self.reason not in ("", "None") else "it is waiting"
        if self.state == "CANCELLED":
            return (
                "someone other than its owner cancelled it" if self.cancelled_by_other else "it was cancelled"
            )
        code, _, signal = self.exit_code.partition(":")
        if self.state == "FAILED" and signal not in ("", "0"):
            return f"it was ended by signal {signal}"
        if self.state == "FAILED":
            return f"it failed, with exit code {code}" if code else "it failed"
        return _ENDINGS.get(self.state, f"it is {self.state.lower()}")


def records_of(job_ids: Collection[str]) -> dict[str, list[SlurmRecord]]:
    """Return each job's records, oldest first. Each command runs once, and may be missing or not answer."""
    numbers = sorted({job_id for job_id in job_ids if job_id.isdecimal()}, key=int)[-_MOST_JOBS:]
    if not numbers:
        return {}
    records = _from_sacct(",".join(numbers))
    for job_id, latest in _from_squeue(numbers).items():
        known = records.setdefault(job_id, [])
        is_over = not (latest.state in _WAITING or latest.is_active)
        known[:] = [it for it in known if it.state not in ("RUNNING", "PENDING")]
        if not (is_over and known and known[-1].state != "REQUEUED"):  # else `sacct` knows more about the end
            known.append(latest)
    return records


def _from_squeue(job_ids: list[str]) -> dict[str, SlurmRecord]:
    jobs = f"--jobs={','.join(job_ids)}"
    done = squeue("--states=all", jobs, "--format=%A|%T|%S|%r", timeout=_TIMEOUT_SEC)
    has_answered = done.returncode == 0 or "Invalid job id" in done.stderr
    records = {job_id: SlurmRecord(FORGOTTEN) for job_id in job_ids if has_answered}
    for line in done.stdout.splitlines():
        job_id, state, started, reason, *_ = [*line.strip().split("|"), "", "", ""]
        records[job_id] = SlurmRecord(state or "PENDING", _time_of(started), reason=reason, is_held=True)
    return records


def _from_sacct(job_ids: str) -> dict[str, list[SlurmRecord]]:
    fields = "--format=JobIDRaw,State,ExitCode,Start,End,UID"
    command = ["sacct", "--noheader", "--parsable2", "--duplicates", f"--jobs={job_ids}", fields]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SACCT_")}
    records: dict[str, list[SlurmRecord]] = {}
    for line in run_command(command, {**env, "SLURM_TIME_FORMAT": "%s"}, _TIMEOUT_SEC).stdout.splitlines():
        name, state, exit_code, started, ended, owner, *_ = [*line.split("|"), "", "", "", "", ""]
        job_id, _, step = name.partition(".")
        if step and state == "OUT_OF_MEMORY" and records.get(job_id):  # the job itself then only says FAILED
            records[job_id][-1].state = state
        elif state and not step:
            canceller = re.fullmatch(r"CANCELLED by (\d+)", state)
            record = SlurmRecord(state.split()[0], _time_of(started), _time_of(ended), exit_code)
            record.cancelled_by_other = canceller is not None and owner not in ("", canceller[1])
            records.setdefault(job_id, []).append(record)
    return records


def _time_of(text: str) -> float | None:
    return float(text) if text.isdecimal() else None
