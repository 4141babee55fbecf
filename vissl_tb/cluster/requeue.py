"""Asking whatever started this job to start it again."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from vissl_tb._problems import logger

LOCAL_REQUEUE_CODE = 144  # submitit's local executor restarts a job whose task exits with this
# Set by `launch`: how many requeues the job may ask for, and a file that grows by a byte with each.
LIMIT_VARIABLE = "VISSL_TB_MAX_REQUEUES"
TALLY_VARIABLE = "VISSL_TB_REQUEUE_TALLY"

_SCONTROL_TIMEOUT_SEC = 60


def under_local_executor() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "local"


def request_requeue() -> bool:
    """Call on one rank. Under the local executor, true means: now exit with `LOCAL_REQUEUE_CODE`."""
    if not _within_limit():
        return False
    if under_local_executor():
        return True
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        logger.warning(
            "vissl_tb: there is no SLURM job to requeue; give PreemptionGuard a `requeue` function"
        )
        return False
    # One task of an array has the array's own id, and requeueing that requeues them all.
    if os.environ.get("SLURM_ARRAY_JOB_ID") == job_id:
        job_id += f"_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    try:
        done = subprocess.run(
            ["scontrol", "requeue", job_id], capture_output=True, text=True, timeout=_SCONTROL_TIMEOUT_SEC
        )
        failure = done.stderr.strip() if done.returncode > 0 else None  # the requeue's TERM may kill it
    except (OSError, subprocess.TimeoutExpired) as error:
        failure = str(error)
    if failure is not None:
        logger.warning("vissl_tb: `scontrol requeue %s` failed: %s", job_id, failure)
    return failure is None


def _within_limit() -> bool:
    if TALLY_VARIABLE in os.environ:
        with suppress(OSError), Path(os.environ[TALLY_VARIABLE]).open("ab") as tally:
            if tally.tell() >= int(os.environ[LIMIT_VARIABLE]):
                logger.warning("vissl_tb: not requeueing, as SLURM.MAX_REQUEUES is %d", tally.tell())
                return False
            tally.write(b".")
    return True
