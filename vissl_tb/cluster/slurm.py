"""Runs SLURM's `scontrol` and `squeue`, to requeue this job and to ask about jobs."""

import os
import re
import subprocess
import time

from vissl_tb.common.reporting import logger

PATIENCE_SEC = 300  # SLURM mostly ends the job before this has passed
_TIMEOUT_SEC = 30
_POLL_SEC = 3
_REFUSALS = "Invalid job id|presently disabled|Only batch jobs|ermission denied|configuration|No such file"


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
