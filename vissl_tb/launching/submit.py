"""`launch`, which submits a function through submitit, to SLURM or to this machine."""

import math
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import submitit

from vissl_tb.cluster.environment import LAUNCH_COMMAND_VARIABLE, changed_environment
from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.cluster.ranks import INNER_RANK_VARIABLES
from vissl_tb.cluster.schedulers import JOB_VARIABLES
from vissl_tb.cluster.task import Task
from vissl_tb.common.file_names import SUBMITIT_FOLDER
from vissl_tb.common.reporting import InputError
from vissl_tb.common.secrets import masked_command
from vissl_tb.config.checking import options_of, settings_of
from vissl_tb.config.options import Options, absolute
from vissl_tb.config.schema import ConfigError
from vissl_tb.log.submission import Submission, write_submission

_NO_LIMIT_MIN = 10 * 365 * 24 * 60
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


def launch(function: Callable[[Any], Any], cfg: Mapping[Any, Any]) -> "submitit.Job[Any]":
    """Submit a job that runs `function(cfg)` on every rank, with the process group set up.

    Args:
        function: The training function. It is pickled, so it may also be defined in `__main__`.
        cfg: The config. Its `SLURM` and `DISTRIBUTED` sections say where to run, and on how many ranks.

    Returns:
        The submitit job, at once. Its `results()` waits for the end.

    Raises:
        ConfigError: If the config is not valid, or asks for SLURM where there is none.
    """
    settings = settings_of(cfg)
    if settings["USE_SLURM"] and not (shutil.which("sbatch") and shutil.which("srun")):
        raise ConfigError("SLURM.USE_SLURM is true, but there is no sbatch and srun on the PATH")
    executor = _slurm_executor(settings) if settings["USE_SLURM"] else _local_executor(settings)
    task = Task(
        cloudpickle.dumps((function, cfg)),
        [os.path.abspath(entry) for entry in sys.path],
        settings["BACKEND"],
        settings["PORT_ID"],
        settings["MAX_REQUEUES"],
        os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    kept = job_environment(to_slurm=settings["USE_SLURM"])
    submission = Submission(submitted_at=time.time(), command=masked_command(sys.argv))
    changes = {**dict.fromkeys(os.environ.keys() - kept.keys()), LAUNCH_COMMAND_VARIABLE: submission.command}
    with changed_environment(changes):
        job = executor.submit(task)
    _record_submission(job, cfg, submission, to_slurm=settings["USE_SLURM"])
    return job


def log_directory_of(job: "submitit.Job[Any]", options: Options, *, to_slurm: bool) -> Path:
    """Return the folder in which a submitted job will log, unless it follows a checkpoint."""
    id_variable = "SLURM_JOB_ID" if to_slurm else "SUBMITIT_LOCAL_JOB_ID"
    env = {**job_environment(to_slurm=to_slurm), id_variable: job.job_id}
    return log_directory(options, explain_job(env, options.job_id, options.job_resolver)[0].id)


def _record_submission(
    job: "submitit.Job[Any]", cfg: Mapping[Any, Any], submission: Submission, *, to_slurm: bool
) -> None:
    """Let `runs` and `why` know the job while it waits, and if it dies before it opens its log."""
    submission.scheduler, submission.job_id = "slurm" if to_slurm else "", job.job_id
    submission.host, submission.stderr = socket.gethostname(), str(job.paths.stderr)
    submission.result = str(job.paths.result_pickle)
    with suppress(InputError, OSError):  # the job is under way, and will report the same trouble
        if (options := options_of(cfg)).enabled:
            write_submission(log_directory_of(job, options, to_slurm=to_slurm), submission)


def batch_script(cfg: Mapping[Any, Any]) -> str:
    """Return the script that `launch` would give to sbatch. This needs no SLURM, and makes no file."""
    executor = _slurm_executor(settings_of(cfg))
    return executor._make_submission_file_text(executor._submitit_command_str, uid="")


def time_limit_minutes(settings: Mapping[str, Any]) -> int:
    minutes: float = 60 * settings["TIME_HOURS"] + settings["TIME_MINUTES"]
    return math.ceil(minutes)


def job_environment(*, to_slurm: bool) -> dict[str, str]:
    """Return this environment without the variables of a parent job. A local job keeps its parent's id."""
    names = {*INNER_RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT", *(JOB_VARIABLES if to_slurm else ())}
    prefixes: tuple[str, ...] = ("SUBMITIT_LOCAL_", "SUBMITIT_EXECUTOR", "SUBMITIT_FOLDER", "TORCHELASTIC_")
    if to_slurm and "SLURM_JOB_ID" in os.environ:
        prefixes += ("SLURM_", "SLURMD_", "SRUN_")
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CLUSTER_VARIABLES or not (name in names or name.startswith(prefixes))
    }


def _folder(settings: dict[str, Any]) -> Path:
    given = settings["LOG_FOLDER"]
    folder = Path(absolute(settings["DIR"]), SUBMITIT_FOLDER) if given == "." else Path(absolute(given))
    if "%" in str(folder) or "\\" in str(folder):
        raise ConfigError(f"SLURM and submitit would rewrite the % or \\ in {folder}; set SLURM.LOG_FOLDER")
    return folder


def _local_executor(settings: dict[str, Any]) -> submitit.LocalExecutor:
    if settings["NUM_NODES"] > 1:
        raise ConfigError("DISTRIBUTED.NUM_NODES must be 1 unless SLURM.USE_SLURM is true")
    executor = submitit.LocalExecutor(_folder(settings))
    executor.update_parameters(tasks_per_node=settings["NUM_PROC_PER_NODE"], timeout_min=_NO_LIMIT_MIN)
    return executor


class _SlurmExecutor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no srun


def _slurm_executor(settings: dict[str, Any]) -> submitit.SlurmExecutor:
    minutes = time_limit_minutes(settings)
    if not minutes:
        raise ConfigError("SLURM.TIME_HOURS and SLURM.TIME_MINUTES are both 0")
    gpus, delay = settings["GPUS_PER_NODE"], settings["SIGNAL_DELAY_SEC"]
    if gpus == "auto":
        gpus = settings["NUM_PROC_PER_NODE"] if "nccl" in settings["BACKEND"] else 0
    cpus = settings["NUM_CPU_PER_PROC"]
    options = {name.replace("-", "_"): value for name, value in settings["ADDITIONAL_PARAMETERS"].items()}
    parameters = {
        **{name.lower(): settings[name] for name in ("COMMENT", "PARTITION", "ACCOUNT", "QOS", "CONSTRAINT")},
        "job_name": settings["NAME"],
        "time": minutes,
        "nodes": settings["NUM_NODES"],
        "ntasks_per_node": settings["NUM_PROC_PER_NODE"],
        "cpus_per_task": cpus,
        "gpus_per_node": gpus,
        "mem": settings["MEM_GB"] and f"{math.ceil(1024 * settings['MEM_GB'])}MB",
        "signal_delay_s": delay if delay < 60 * minutes else 30 * minutes,
        "setup": settings["SETUP"],
        # From SLURM 22.05 to 23.11, srun does not inherit the job's CPUs per task.
        "srun_args": ["--kill-on-bad-exit=1", *([f"--cpus-per-task={cpus}"] if cpus else [])],
        "additional_parameters": {
            name: value for name, value in {"requeue": True, **options}.items() if value is not False
        },
    }
    executor = _SlurmExecutor(_folder(settings))
    executor.update_parameters(**{name: value for name, value in parameters.items() if value})
    return executor
