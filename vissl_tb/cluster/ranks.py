"""Finds this process's group and rank, from torch or its launcher's variables, without importing torch."""

import math
import os
import re
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from vissl_tb.cluster.environment import Env, WatchedEnv, count
from vissl_tb.common.reporting import InputError


def process_group() -> Any:
    """Return the default process group, or None if none is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None


def group_store() -> Any:
    """Return the default group's store. Older versions of torch have no public way to get it."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def collective_timeout_sec() -> float:
    """Return how long the default group lets a collective wait, or infinity if that is not known."""
    group, timeouts = process_group(), [math.inf]
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):  # torch has no public way to ask
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return min(timeouts)


def gloo_of(group: Any) -> Any:
    """Return a group's gloo backend, or None. Hold it while the group is destroyed, and drop it afterwards.

    Gloo's threads need the GIL to free their last tensors. In torch 2.4, freeing a group waits for them with
    the GIL held, which never ends. Freeing the backend alone releases the GIL first.
    """
    torch = sys.modules["torch"]
    has_gloo = "cpu:gloo" in torch.distributed.get_backend_config(group)
    return group._get_backend(torch.device("cpu")) if has_gloo else None


class Ranks(NamedTuple):
    """A process's place in its job.

    Attributes:
        rank: Its number among all processes, from 0. Rank 0 writes the log.
        world_size: How many processes the job has.
        local_rank: Its number among the processes on its node.
        local_world_size: How many processes its node has.
        node_rank: Its node's number, from 0.
        num_nodes: How many nodes the job has.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    node_rank: int = 0
    num_nodes: int = 1


class Launcher(NamedTuple):
    """The variables that a launcher sets for each field of `Ranks`.

    Of several, the first that is set counts.
    """

    rank: str
    world_size: str = ""
    local_rank: str = ""
    local_world_size: str = ""
    node_rank: str = ""
    num_nodes: str = ""


def _prefixed(prefix: str, *suffixes: str) -> Launcher:
    return Launcher(*(prefix + suffix if suffix else "" for suffix in suffixes))


_TORCH = Launcher(
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE LOCAL_SIZE",
    "GROUP_RANK NODE_RANK CROSS_RANK",
    "GROUP_WORLD_SIZE CROSS_SIZE",
)
_SUBMITIT = _prefixed("SUBMITIT_LOCAL_", "GLOBALID", "NTASKS", "LOCALID", "NTASKS", "NODEID", "JOB_NUM_NODES")
_SLURM = Launcher(
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS SLURM_NTASKS",
    "SLURM_LOCALID",
    "",
    "SLURM_NODEID",
    "SLURM_STEP_NUM_NODES SLURM_JOB_NUM_NODES SLURM_NNODES",
)
_FLUX = _prefixed("FLUX_", "TASK_RANK", "JOB_SIZE", "TASK_LOCAL_ID", "", "", "JOB_NNODES")
# Innermost first: workers inherit the variables of whatever started their launcher.
_INNER = (
    _TORCH,
    _prefixed("HOROVOD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"),
    _SUBMITIT,
    _prefixed("OMPI_COMM_WORLD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"),
    _prefixed("MV2_COMM_WORLD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"),
    Launcher("PMI_RANK PMI_ID", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Launcher("PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_NODEID"),
    _prefixed("JSM_NAMESPACE_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"),
    _FLUX,
    Launcher("PMIX_RANK"),
    _prefixed("_CONDOR_", "PROCNO", "NPROCS", "", "", "PROCNO", "NPROCS"),
)

INNER_RANK_VARIABLES = frozenset(name for launcher in _INNER for name in " ".join(launcher).split())

_Fields = dict[str, int]


def detect_ranks(env: Env | None = None) -> Ranks:
    """Find this process's rank. An initialised process group counts for more than the environment.

    Args:
        env: The variables to look at. The default is `os.environ`.

    Returns:
        The ranks. With no launcher, this is rank 0 of 1.

    Raises:
        ValueError: If a launcher's variable is malformed, or the rank is not below the world size.
    """
    return explain_ranks(os.environ if env is None else env)[0]


def own_rank() -> int:
    return detect_ranks().rank


def is_primary_rank() -> bool:
    """Return whether this process is rank 0, the one that writes logs and checkpoints."""
    return own_rank() == 0


def explain_ranks(env: Env) -> tuple[Ranks, str]:
    """Return the ranks, and what decided them."""
    watched = WatchedEnv({name: value for name, value in env.items() if value.strip() not in ("", "-1")})
    fields = _from_launchers(watched)
    group = process_group()
    if group is None:
        reason = " ".join(f"{name}={value}" for name, value in watched.found.items())
        return _completed(fields), reason or "no launcher's variables are set"
    found = {"rank": group.rank(), "world_size": group.size()}
    if fields.get("rank") != group.rank() or fields.get("world_size", group.size()) != group.size():
        # The rest describes a parent process, as under `mp.spawn`.
        local_rank = count(watched, _TORCH.local_rank)
        fields = {} if local_rank is None else {"local_rank": local_rank}
    return _completed({**fields, **found}), "the process group"


def _read(env: Env, launcher: Launcher) -> _Fields:
    values = {field: count(env, *names.split()) for field, names in launcher._asdict().items()}
    return {field: value for field, value in values.items() if value is not None}


def _from_launchers(env: Env) -> _Fields:
    """Return the fields of `Ranks` that the environment gives."""
    fields = _from_innermost(env)
    if "rank" in fields and fields["rank"] >= fields.get("world_size", fields["rank"] + 1):
        named = " ".join(f"{name}={value}" for name, value in getattr(env, "found", {}).items())
        raise InputError(f"the rank must be below the world size, but the variables say {named}")
    if "LOCAL_RANK" not in env:
        return fields
    # Lightning starts a node's other ranks as children of its first, and sets no RANK for them.
    own = _read(env, _TORCH)
    inherited = "rank" not in own and fields.get("local_rank", 0) != own["local_rank"]
    if (
        not fields
        or inherited
        or fields["rank"] < own["local_rank"]
        or ("rank" not in own and "node_rank" in own)
    ):
        node_rank = own.get("node_rank", fields.get("node_rank", 0))
        nodes = own.get("num_nodes", fields.get("num_nodes", node_rank + 1))
        per_node = max(own.get("local_world_size", own.get("world_size", 0) // nodes), own["local_rank"] + 1)
        return {**own, "node_rank": node_rank, "rank": node_rank * per_node + own["local_rank"]}
    return {**fields, **own}


def _from_innermost(env: Env) -> _Fields:
    """Read the variables of the launcher that started this very process."""
    for launcher in _INNER:
        if count(env, *launcher.rank.split()) is None:
            continue
        if launcher is _SUBMITIT and env.get("SUBMITIT_EXECUTOR") == "slurm":
            continue  # inherited from the local job that submitted this one
        fields = _read(env, launcher)
        if "world_size" not in fields or "local_rank" not in fields:  # srun and Flux set PMI's too
            outer = _read(env, _FLUX) if _FLUX.rank in env else _from_slurm(env)
            if outer.get("rank") == fields["rank"] and outer.items() >= fields.items():
                return outer
        return fields
    return _from_slurm(env)


def _from_slurm(env: Env) -> _Fields:
    # A batch script is one process, whatever SLURM_NTASKS says.
    if not count(env, _SLURM.rank) and not (_SLURM.rank in env and "SLURM_STEP_NUM_TASKS" in env):
        return {}
    fields = _read(env, _SLURM)
    node = fields.get("node_rank", 0)
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(repeats or 1)
        if node < 0:
            return {**fields, "local_world_size": int(tasks)}
    return fields


def _completed(fields: _Fields) -> Ranks:
    """Fill in the fields that no variable has given, as if all nodes were alike."""
    rank = fields.get("rank", 0)
    world_size = max(fields.get("world_size", 1), rank + 1)
    nodes = max(fields.get("num_nodes", 1), fields.get("node_rank", 0) + 1)
    per_node = fields.get("local_world_size") or -(-world_size // nodes)
    return Ranks(
        rank,
        world_size,
        fields.get("local_rank", rank % per_node),
        per_node,
        fields.get("node_rank", rank // per_node),
        fields.get("num_nodes") or -(-world_size // per_node),
    )
