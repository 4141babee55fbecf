"""The built-in schedulers: where each keeps its job id, what its signals mean, and how it requeues.

A job id must be the same on all nodes and in all attempts of a job.
"""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, Signals
from typing import NamedTuple

from vissl_tb.cluster import slurm
from vissl_tb.cluster.environment import Env, checked, count
from vissl_tb.common.reporting import InputError, logger

# Set by `launch`: how many requeues the job may ask for, and a file that grows by a byte with each.
MAX_REQUEUES_VARIABLE = "VISSL_TB_MAX_REQUEUES"
REQUEUE_COUNT_FILE_VARIABLE = "VISSL_TB_REQUEUE_TALLY"


@dataclass(frozen=True)
class Preemption:
    """How one scheduler ends jobs.

    After one of `final_signals`, the scheduler has decided the job's fate. After any other signal, the job
    must ask to be requeued: `requeue` is a function that asks, or an exit code that does.
    """

    final_signals: tuple[Signals, ...] = ()  # beside TERM
    warning_signals: tuple[Signals, ...] = ()  # beside USR1 and USR2
    requeue: Callable[[], object] | int | None = None
    before_final_exit: Callable[[], None] | None = None
    is_being_ended: Callable[[], bool] | None = None  # tells a real SIGTERM from one that is a warning

    @property
    def signals(self) -> tuple[Signals, ...]:
        return tuple(dict.fromkeys((SIGTERM, SIGUSR1, SIGUSR2, *self.final_signals, *self.warning_signals)))

    def is_final(self, number: int) -> bool:
        is_named = number in (SIGTERM, SIGINT, SIGHUP, SIGQUIT, *self.final_signals)
        return is_named and number not in self.warning_signals

    def request_requeue(self) -> int | None:
        """Ask for a requeue, on one rank. Return the code to exit with, 0 for any, or None if that failed."""
        if self.requeue is None:
            logger.warning(
                "vissl_tb: this job cannot requeue itself; give PreemptionGuard a `requeue` function"
            )
        elif _within_limit():
            if isinstance(self.requeue, int):
                return self.requeue
            return None if self.requeue() is False else 0
        return None


LOCAL_EXECUTOR = Preemption(requeue=144)  # submitit restarts a job whose task exits with this


def under_local_executor() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "local"


def _within_limit() -> bool:
    """Count one more requeue, and return whether `SLURM.MAX_REQUEUES` allows it."""
    if REQUEUE_COUNT_FILE_VARIABLE in os.environ:
        with suppress(OSError), Path(os.environ[REQUEUE_COUNT_FILE_VARIABLE]).open("ab") as count_file:
            if count_file.tell() >= int(os.environ[MAX_REQUEUES_VARIABLE]):
                logger.warning("vissl_tb: not requeueing, as SLURM.MAX_REQUEUES is %d", count_file.tell())
                return False
            count_file.write(b".")
    return True


class Job(NamedTuple):
    """A scheduler's job.

    Attributes:
        id: Names the job's log. It stays the same when the job is requeued.
        scheduler: The scheduler's name, such as `slurm`.
        restart_count: How often the job has been started again. It is 0 if the scheduler does not tell.
    """

    id: str
    scheduler: str
    restart_count: int = 0


# Most schedulers leave ranks to a launcher, such as torchrun.
_TORCH_RANKS = {
    "RANK": "{rank}",
    "LOCAL_RANK": "{rank}",
    "WORLD_SIZE": "{size}",
    "LOCAL_WORLD_SIZE": "{size}",
}


@dataclass(frozen=True)
class Scheduler:
    """One row of the table. Calling it with an environment returns the job, or None."""

    name: str
    ids: tuple[str, ...]  # the variables that may hold the id; the first that is set counts
    pattern: str = r".+"  # what a valid id looks like
    normalise: Callable[[str], str] = str
    index: str = ""  # the variable with an array task's index, if tasks share an id
    needs: str = ""  # a variable that must be set too, if the id's name is as common as JOB_ID
    attempts: str = ""  # the variable that counts starts, from `first_attempt`
    first_attempt: int = 0
    restarted: str = ""  # a variable that says only whether there was a restart
    preemption: Preemption = Preemption()
    # The variables that `fake_job` sets beside the id.
    sets: Mapping[str, str] = field(default_factory=lambda: _TORCH_RANKS)

    def __call__(self, env: Env) -> Job | None:
        if self.needs and self.needs not in env:
            return None
        found = (checked(env, name, self.pattern, f"a {self.name} job id") for name in self.ids)
        if (job_id := next(filter(None, found), None)) is None:
            return None
        index = checked(env, self.index, r"\d+|undefined", "an array index")
        suffix = "" if index in (None, "0", "undefined") else f"_{index}"
        restarts = max(0, (count(env, self.attempts) or 0) - self.first_attempt)
        restarted = env.get(self.restarted, "") not in ("", "0", "N")
        return Job(self.normalise(job_id) + suffix, self.name, restarts or int(restarted))


class _HTCondor(Scheduler):
    """HTCondor's variable does not hold the id, but names a file of `Attribute = value` lines that does."""

    def __call__(self, env: Env) -> Job | None:
        if (job := super().__call__(env)) is None:
            return None
        try:
            lines = Path(job.id).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise InputError(f"the variable {self.ids[0]} must name a readable file: {error}") from None
        job_id = re.search(r'^GlobalJobId *= *"(.+)"', lines, re.MULTILINE | re.IGNORECASE)
        if job_id is None:
            raise InputError(f"the file {job.id}, named by the variable {self.ids[0]}, has no GlobalJobId")
        starts = re.search(r"^NumJobStarts *= *(\d+)", lines, re.MULTILINE | re.IGNORECASE)
        return Job(job_id[1], self.name, int(starts[1]) if starts else 0)


# In order of precedence. SkyPilot and Flux run inside SLURM, and the rest hold SLURM or run beside it.
SCHEDULERS = (
    Scheduler("skypilot", ("SKYPILOT_TASK_ID",)),
    Scheduler(
        "flux",
        ("FLUX_JOB_ID_PATH", "FLUX_JOB_ID", "FLUX_ENCLOSING_ID"),
        normalise=lambda path: path.replace("ƒ", "f").lstrip("/") or path,
        preemption=Preemption(final_signals=(SIGALRM,)),  # the time limit
        sets={
            **dict.fromkeys(["FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID", "PMI_RANK"], "{rank}"),
            **dict.fromkeys(["FLUX_JOB_SIZE", "PMI_SIZE"], "{size}"),
            "FLUX_JOB_NNODES": "1",
            "FLUX_JOB_ID_PATH": "/{id}",
        },
    ),
    # An array task has an id of its own, and its ARRAY variables may be a parent job's.
    Scheduler(
        "slurm",
        ("SLURM_JOB_ID", "SLURM_JOBID"),
        r"\w[\w.+-]*",
        attempts="SLURM_RESTART_COUNT",
        preemption=Preemption(
            requeue=slurm.requeue,
            before_final_exit=slurm.sit_out_grace_time,
            is_being_ended=slurm.is_being_ended,
        ),
        sets={
            **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], "{rank}"),
            **dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"], "{size}"),
            "SLURM_NODEID": "0",
            "SLURM_JOB_NUM_NODES": "1",
        },
    ),
    Scheduler("pbs", ("PBS_JOBID",), r"\S+"),
    Scheduler(
        "lsf",
        ("LSB_JOBID",),
        r"\d+",
        index="LSB_JOBINDEX",
        restarted="LSB_RESTART",
        preemption=Preemption(final_signals=(SIGINT,)),  # it comes 10 s before TERM
        sets={**_TORCH_RANKS, "LSB_JOBINDEX": "0"},
    ),
    Scheduler(
        "grid_engine",
        ("JOB_ID",),
        r"\d+",
        index="SGE_TASK_ID",
        needs="SGE_TASK_ID",
        restarted="RESTARTED",
        preemption=Preemption(final_signals=(SIGUSR2,), requeue=99),  # USR1: a soft limit, or a suspension
        sets={**_TORCH_RANKS, "SGE_TASK_ID": "undefined", "RESTARTED": "0"},
    ),
    _HTCondor(
        "htcondor",
        ("_CONDOR_JOB_AD",),
        preemption=Preemption(final_signals=(SIGUSR1, SIGUSR2)),  # as `kill_sig`; a vacated job always reruns
        sets={**_TORCH_RANKS, "_CONDOR_PROCNO": "{rank}", "_CONDOR_NPROCS": "{size}"},
    ),
    Scheduler(
        "aws_batch",
        ("AWS_BATCH_JOB_ID",),
        r"[^#\s]+(#\d+)?",
        normalise=lambda job_id: job_id.partition("#")[0],  # drops the node, and keeps the array index
        attempts="AWS_BATCH_JOB_ATTEMPT",
        first_attempt=1,
    ),
    Scheduler("sagemaker", ("TRAINING_JOB_NAME",)),
    Scheduler("azure_ml", ("AZUREML_RUN_ID",)),
    Scheduler("dlts", ("DLTS_JOB_ID", "DLWS_JOB_ID")),
    Scheduler("torchx", ("TORCHX_JOB_ID",)),
    Scheduler(
        "submitit_local",
        ("SUBMITIT_LOCAL_JOB_ID",),
        sets={
            **dict.fromkeys(["SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_LOCALID"], "{rank}"),
            "SUBMITIT_LOCAL_NTASKS": "{size}",
            "SUBMITIT_LOCAL_NODEID": "0",
            "SUBMITIT_LOCAL_JOB_NUM_NODES": "1",
        },
    ),
)

JOB_VARIABLES = frozenset(
    name
    for row in SCHEDULERS
    for name in (*row.ids, row.index, row.needs, row.attempts, row.restarted)
    if name
)
