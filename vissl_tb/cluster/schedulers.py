"""The built-in job-id resolvers. An id is the same on all nodes and in all attempts of a job."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vissl_tb.cluster.variables import Env, checked, count
from vissl_tb.core.problems import InputError


class Job(NamedTuple):
    """`restart_count` is 0 where the scheduler does not tell."""

    id: str
    scheduler: str
    restart_count: int = 0


@dataclass(frozen=True)
class Scheduler:
    """A resolver, as a row of a table."""

    name: str
    ids: tuple[str, ...]  # the first that is set counts
    pattern: str = r".+"
    normalise: Callable[[str], str] = str
    index: str = ""  # for schedulers whose array tasks share an id
    needs: str = ""  # for ids whose name proves nothing
    attempts: str = ""  # counts up from `first_attempt`
    first_attempt: int = 0
    restarted: str = ""  # says only whether there was a restart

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
    """Its variable names a file of `Attribute = value` lines, which holds the id."""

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
    ),
    # An array task has an id of its own, and its ARRAY variables may be a parent job's.
    Scheduler("slurm", ("SLURM_JOB_ID", "SLURM_JOBID"), r"\w[\w.+-]*", attempts="SLURM_RESTART_COUNT"),
    Scheduler("pbs", ("PBS_JOBID",), r"\S+"),
    Scheduler("lsf", ("LSB_JOBID",), r"\d+", index="LSB_JOBINDEX", restarted="LSB_RESTART"),
    Scheduler(
        "grid_engine", ("JOB_ID",), r"\d+", index="SGE_TASK_ID", needs="SGE_TASK_ID", restarted="RESTARTED"
    ),
    _HTCondor("htcondor", ("_CONDOR_JOB_AD",)),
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
    Scheduler("submitit_local", ("SUBMITIT_LOCAL_JOB_ID",)),
)

JOB_VARIABLES = frozenset(
    name
    for row in SCHEDULERS
    for name in (*row.ids, row.index, row.needs, row.attempts, row.restarted)
    if name
)
