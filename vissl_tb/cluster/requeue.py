"""Asking whatever started this job to start it again."""

import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from vissl_tb.core.problems import logger

LOCAL_REQUEUE_CODE = 144  # submitit's local executor restarts a job whose task exits with this
# Set by `launch`: how many requeues the job may ask for, and a file that grows by a byte with each.
LIMIT_VARIABLE = "VISSL_TB_MAX_REQUEUES"
TALLY_VARIABLE = "VISSL_TB_REQUEUE_TALLY"

_SCONTROL_TIMEOUT_SEC = 60
_GRACE_POLL_SEC = 3


def under_local_executor() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "local"


def request_requeue() -> bool:
    """Call on one rank. Under the local executor, true means: now exit with `LOCAL_REQUEUE_CODE`."""
    if not _within_limit():
        return False
    if under_local_executor():
        return True
    if not os.environ.get("SLURM_JOB_ID"):
        logger.warning(
            "vissl_tb: there is no SLURM job to requeue; give PreemptionGuard a `requeue` function"
        )
        return False
    done = _scontrol("requeue")
    if done.returncode > 0:  # below 0, the requeue's own TERM has killed it
        logger.warning("vissl_tb: `%s` failed: %s", " ".join(done.args), done.stderr.strip())
    return done.returncode <= 0


def sit_out_grace_time() -> None:
    """SLURM requeues a preempted job when its GraceTime ends. One that has exited by then just fails."""
    if os.environ.get("SLURM_JOB_ID") and not under_local_executor():
        while re.search(r"JobState=RUNNING.*PreemptTime=\d", _scontrol("show", "job").stdout, re.DOTALL):
            time.sleep(_GRACE_POLL_SEC)


def _scontrol(*action: str) -> "subprocess.CompletedProcess[str]":
    job_id = os.environ["SLURM_JOB_ID"]
    # One task of an array has the array's own id, which stands for them all.
    if os.environ.get("SLURM_ARRAY_JOB_ID") == job_id:
        job_id += f"_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    command = ["scontrol", *action, job_id]
    env = {**os.environ, "SLURM_TIME_FORMAT": "standard"}
    try:
        return subprocess.run(
            command, env=env, capture_output=True, errors="replace", timeout=_SCONTROL_TIMEOUT_SEC
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _within_limit() -> bool:
    if TALLY_VARIABLE in os.environ:
        with suppress(OSError), Path(os.environ[TALLY_VARIABLE]).open("ab") as tally:
            if tally.tell() >= int(os.environ[LIMIT_VARIABLE]):
                logger.warning("vissl_tb: not requeueing, as SLURM.MAX_REQUEUES is %d", tally.tell())
                return False
            tally.write(b".")
    return True
