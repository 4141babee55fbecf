"""`launch`, which submits jobs through submitit, to SLURM or to this machine."""

import importlib.util
import json
import math
import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import submitit
import yaml
from submitit.core.utils import DelayedSubmission, temporary_save_path

from vissl_tb.cluster.environment import (
    COMMIT_VARIABLE,
    LAUNCH_COMMAND_VARIABLE,
    SUBMITTED_IN_VARIABLE,
    changed_environment,
)
from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.cluster.ranks import INNER_RANK_VARIABLES
from vissl_tb.cluster.schedulers import JOB_VARIABLES
from vissl_tb.cluster.task import EntryPoint, Task
from vissl_tb.common.file_names import SNAPSHOTS_FOLDER, SUBMITIT_FOLDER
from vissl_tb.common.files import state_folder
from vissl_tb.common.reporting import InputError
from vissl_tb.common.secrets import masked_command, masked_value, masked_words, without_credentials
from vissl_tb.common.text import short_hash
from vissl_tb.config.options import Options, absolute
from vissl_tb.config.schema import ConfigError, child_of, options_of, settings_of
from vissl_tb.injection.pinning import SNAPSHOT_VARIABLE
from vissl_tb.launching.snapshot import Snapshot, project_of, take_snapshot
from vissl_tb.log.layout import Submission, write_submission

_NO_LIMIT_MIN = 10 * 365 * 24 * 60
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


@dataclass(eq=False)
class JobSpec:
    """A job to submit. It runs `function(cfg)`, or else `command`."""

    cfg: Mapping[Any, Any]
    function: Callable[[Any], Any] | None = None
    command: Sequence[str] = ()
    overrides: dict[str, str] = field(default_factory=dict)  # those that are hyperparameters
    follows: str = ""  # as in `Submission`
    is_in_sweep: bool = False

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.cfg)

    @cached_property
    def options(self) -> Options:
        return Options(checkpoint_dir=self.settings["DIR"]) if self.command else options_of(self.cfg)

    @cached_property
    def identity(self) -> str:
        """Return a hash of what the job computes. Its resources, credentials and folder may change.

        Only the records in one folder are compared, and that may have moved, or be reached through a link.
        """
        config = _masked_tree(self.cfg, without_credentials)
        config["SLURM"] = None
        config["CHECKPOINT"] = {**(config.get("CHECKPOINT") or {}), "DIR": None}
        words = [word.replace(self.options.checkpoint_dir, "{dir}") for word in self.command]
        command = masked_words(words, without_credentials)
        return short_hash(json.dumps([config, command], sort_keys=True))

    def record_directory(self, job_id: str) -> Path:
        """Return the folder of the job's record. That is its log, unless it follows a checkpoint.

        A single job that logs nothing leaves the checkpoint folder alone. Its record only stops a twin.
        """
        options = self.options
        if not (options.enabled or self.is_in_sweep):
            options = replace(options, log_root=str(state_folder() / "unlogged"))
        to_slurm = self.settings["USE_SLURM"]
        env = {
            **job_environment(to_slurm=to_slurm),
            "SLURM_JOB_ID" if to_slurm else "SUBMITIT_LOCAL_JOB_ID": job_id,
        }
        return log_directory(options, explain_job(env, options.job_id, options.job_resolver)[0].id)


def launch(function: Callable[[Any], Any], cfg: Mapping[Any, Any]) -> "submitit.Job[Any]":
    """Submit a job that runs `function(cfg)` on every rank, with the process group set up.

    The job imports the project's code as it is now, unless `SLURM.SNAPSHOT` is false.

    Args:
        function: The training function. It is pickled, so it may also be defined in `__main__`.
        cfg: The config. Its `SLURM` and `DISTRIBUTED` sections say where to run, and on how many ranks.

    Returns:
        The submitit job, at once. Its `results()` waits for the end.

    Raises:
        ConfigError: If the config is not valid, or asks for SLURM where there is none.
        ValueError: If the project is too large for a snapshot.
    """
    spec = JobSpec(cfg, function)
    return submit([spec], executor_for(spec.settings), snapshots_for([spec]).get(spec))[0]


def executor_for(settings: dict[str, Any]) -> "Executor":
    """Return the executor that a config asks for, or raise if it cannot be used. This makes no file."""
    if settings["USE_SLURM"] and not (shutil.which("sbatch") and shutil.which("srun")):
        raise ConfigError("SLURM.USE_SLURM is true, but there is no sbatch and srun on the PATH")
    return _slurm_executor(settings) if settings["USE_SLURM"] else _local_executor(settings)


def snapshots_for(specs: Sequence[JobSpec]) -> dict[JobSpec, Snapshot]:
    """Copy the code of the jobs that ask for it. Each project is read once."""
    folders = {spec: _code_folder(spec) for spec in specs if spec.settings["SNAPSHOT"]}
    projects = {folder: project_of(folder) for folder in set(folders.values())}
    # Not beside the checkpoints, where TensorBoard would follow its links into data and other runs.
    store = state_folder() / SNAPSHOTS_FOLDER
    snapshots = {project: take_snapshot(project, store) for project in set(projects.values())}
    return {spec: snapshots[projects[folder]] for spec, folder in folders.items()}


def submit(
    specs: Sequence[JobSpec], executor: "Executor", snapshot: Snapshot | None
) -> "list[submitit.Job[Any]]":
    """Submit one job, or several as a SLURM array.

    A started job waits for its pickle. That is written last, so no job runs that is not on record.
    """
    to_slurm, now = isinstance(executor, _SlurmExecutor), time.time()
    calls = [cloudpickle.dumps((spec.function, spec.cfg)) for spec in specs]
    for spec in specs:
        learn_secrets(spec.cfg)
    command_line = masked_command(sys.argv)
    variables = {LAUNCH_COMMAND_VARIABLE: command_line}
    if snapshot is not None:
        variables[SNAPSHOT_VARIABLE] = json.dumps([str(snapshot.project), str(snapshot.folder)])
        variables[COMMIT_VARIABLE] = snapshot.commit + "+" * snapshot.has_changes
    if len(specs) > 1:
        executor.parameters["map_count"] = len(specs)
    executor.folder.mkdir(parents=True, exist_ok=True)
    with changed_environment(dict.fromkeys(os.environ.keys() - job_environment(to_slurm=to_slurm).keys())):
        first: submitit.Job[Any] = executor._submit_command(executor._submitit_command_str)
    jobs = [first]
    if len(specs) > 1:
        ranks = range(first.num_tasks)
        jobs = [submitit.SlurmJob(executor.folder, f"{first.job_id}_{at}", ranks) for at in range(len(specs))]
    for spec, call, job in zip(specs, calls, jobs, strict=True):
        submission = Submission(
            scheduler="slurm" if to_slurm else "",
            job_id=job.job_id,
            submitted_at=now,
            host=socket.gethostname(),
            command=command_line,
            stderr=str(job.paths.stderr),
            result=str(job.paths.result_pickle),
            cluster=getattr(executor, "cluster", ""),
            user_id=os.getuid(),
            array_task=job.job_id if len(specs) > 1 else "",
            snapshot=str(snapshot.folder) if snapshot else "",
            commit=snapshot.commit if snapshot else "",
        )
        task = Task(
            call,
            [os.path.abspath(entry) for entry in sys.path],
            spec.settings["BACKEND"],
            spec.settings["PORT_ID"],
            spec.settings["MAX_REQUEUES"],
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            {**variables, SUBMITTED_IN_VARIABLE: _record(spec, submission)},
            spec.command,
            absolute(spec.settings["DIR"]),
        )
        with temporary_save_path(job.paths.submitted_pickle) as draft:
            DelayedSubmission(task).dump(draft)
    return jobs


def _record(spec: JobSpec, submission: Submission) -> str:
    """Let our commands know the job while it waits, and if it dies early. Return the folder of the record."""
    # The job will report the same trouble. But with no record, a sweep would submit it again.
    with suppress(InputError, *([] if spec.is_in_sweep else [OSError])):
        config = _masked_tree(spec.cfg, masked_value)
        submission.config = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        submission.identity, submission.follows = spec.identity, spec.follows
        submission.overrides = {key: masked_value(key, value) for key, value in spec.overrides.items()}
        write_submission(folder := spec.record_directory(submission.job_id), submission)
        return str(folder)
    return ""


def learn_secrets(cfg: Mapping[Any, Any]) -> None:
    """Have a config's secrets masked from now on, also in a value or a command that repeats one unnamed."""
    _masked_tree(cfg, masked_value)


def _masked_tree(value: Any, mask: Callable[[str, Any], Any], name: str = "") -> Any:
    """Turn any config into plain values, and give each to `mask` with its name."""
    if isinstance(value, Mapping):
        return {str(key): _masked_tree(child_of(value, key), mask, f"{name}.{key}") for key in value}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_masked_tree(item, mask, name) for item in value]
    return mask(name, value if type(value) in (bool, int, float, type(None)) else str(value))


def _code_folder(spec: JobSpec) -> Path | None:
    """Return the folder of a command's script, or the one from which a function's package is imported."""
    if spec.function is None:
        scripts = (
            Path(word) for word in spec.command if word.endswith((".py", ".sh")) and os.path.isfile(word)
        )
        return next((script.absolute().parent for script in scripts), None)
    name = (
        spec.function.name
        if isinstance(spec.function, EntryPoint)
        else getattr(spec.function, "__module__", "")
    )
    with suppress(ImportError, ValueError):
        if found := importlib.util.find_spec(re.split("[.:]", name or "")[0]):
            places = [
                *(found.submodule_search_locations or []),
                *([found.origin] if found.has_location else []),
            ]
            return next((Path(place).absolute().parent for place in places if place), None)
    return None


def entry_point(cfg: Any, file: str) -> EntryPoint:
    """Return the config's `ENTRYPOINT`. As with `python -m`, its module may be in the current folder."""
    if not cfg.ENTRYPOINT:
        raise ConfigError(f"{file}: ENTRYPOINT is not set; it names the function to run, as in train:main")
    if sys.path[0] != os.getcwd():
        sys.path.insert(0, os.getcwd())
    module = cfg.ENTRYPOINT.partition(":")[0]
    try:
        found = importlib.util.find_spec(module) is not None
    except ImportError:
        found = False
    if not found and not (cfg.SLURM.USE_SLURM and cfg.SLURM.SETUP):  # SETUP may extend the path
        raise ConfigError(f"{file}: ENTRYPOINT names the module {module}, which cannot be found from here")
    return EntryPoint(cfg.ENTRYPOINT)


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
    names |= {SNAPSHOT_VARIABLE, SUBMITTED_IN_VARIABLE}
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
    cluster = ""  # sbatch names it if it was given `--clusters`

    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no srun

    def _get_job_id_from_submission_command(self, string: Any) -> str:  # type: ignore[override]
        self.cluster = named[1] if (named := re.search(r" on cluster (\S+)", string)) else ""
        return super()._get_job_id_from_submission_command(string)


Executor = submitit.LocalExecutor | submitit.SlurmExecutor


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
        "array_parallelism": settings["ARRAY_PARALLELISM"],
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
