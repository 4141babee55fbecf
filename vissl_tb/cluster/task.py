"""What `launch` runs on each rank: the user's function, in a process group, or the user's command.

Queued jobs have pickled `Task` and `EntryPoint`, so their names, fields and this module's path must stay.
"""

import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, reduce
from pathlib import Path
from types import FrameType
from typing import Any

import cloudpickle
import submitit

from vissl_tb.cluster.environment import STDERR_VARIABLE
from vissl_tb.cluster.jobs import detect_preemption
from vissl_tb.cluster.ranks import gloo_of
from vissl_tb.cluster.schedulers import (
    MAX_REQUEUES_VARIABLE,
    REQUEUE_COUNT_FILE_VARIABLE,
    under_local_executor,
)
from vissl_tb.cluster.signals import outlive_child, set_up_launched_rank, signal_behind, time_limit_warning
from vissl_tb.common.file_names import ENDING_MARK_NAME, REQUEUE_COUNT_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.processes import adopt_orphans, wait_among_orphans, wait_for_orphans
from vissl_tb.injection import boot_variables, swap_variables
from vissl_tb.injection.pinning import SNAPSHOT_VARIABLE, pin_imports, pinned

_FIRST_PORT, _PORTS = 20_000, 10_000  # below the range that the kernel hands out
_WAIT_FOR_RANK_0_SEC, _POLL_SEC = 600, 0.1
_WAIT_FOR_ORPHANS_SEC = 90  # by default, the time limit comes 120 s after its warning


@dataclass(frozen=True)
class EntryPoint:
    """A function named as `module:function`. Only the ranks import it, since it will import torch."""

    name: str

    def load(self) -> Callable[[Any], Any]:
        module, _, function = self.name.partition(":")
        return reduce(getattr, function.split("."), importlib.import_module(module))  # type: ignore[return-value]

    def __call__(self, cfg: Any) -> Any:
        return self.load()(cfg)


@dataclass(frozen=True)
class Task:
    """The callable that submitit runs on each rank."""

    call: bytes  # the function and its config, which may need `search_path` to unpickle
    search_path: list[str]
    backend: str
    port: int
    max_requeues: int
    visible_devices: str | None
    variables: Mapping[str, str] | None = None
    command: Sequence[str] = ()  # runs in place of `call`, with `checkpoint_dir` as for `vissl-tb run`
    checkpoint_dir: str = ""

    def __call__(self) -> Any:
        env = submitit.JobEnvironment()
        # An earlier attempt's result would be taken for this one's.
        env.paths.result_pickle.unlink(missing_ok=True)
        if env.global_rank == 0:
            _ending_mark(env).unlink(missing_ok=True)
        os.environ[MAX_REQUEUES_VARIABLE] = str(self.max_requeues)
        os.environ[REQUEUE_COUNT_FILE_VARIABLE] = str(
            env.paths.folder / REQUEUE_COUNT_NAME.format(env.job_id)
        )
        os.environ[STDERR_VARIABLE] = str(env.paths.stderr)
        set_up_launched_rank(partial(_requeue_unguarded, os.getpid()))
        if under_local_executor():  # it hides the GPUs
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            if self.visible_devices is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_devices
        os.environ.update(self.variables or {})
        if SNAPSHOT_VARIABLE in os.environ:
            if not os.path.isdir(snapshot := json.loads(os.environ[SNAPSHOT_VARIABLE])[1]):
                raise FileNotFoundError(
                    f"the job's snapshot, {snapshot}, is gone or not on this node. Set XDG_STATE_HOME to a "
                    "folder that the nodes share, or SLURM.SNAPSHOT to false, and launch the job again."
                )
            os.environ.update(boot_variables())  # for the processes that the job starts
            pin_imports()
        self._export_ranks(env)
        if self.command:
            return self._run_command(env)
        sys.path[:0] = [entry for entry in self.search_path if entry not in sys.path]
        self._join_process_group(env)
        function, cfg = cloudpickle.loads(self.call)
        try:
            result = function(cfg)
        except SystemExit as leaving:
            if signal_behind(leaving):
                raise SystemExit(128 + signal.SIGTERM) from leaving
            if leaving.code not in (0, None):
                if not (isinstance(leaving.code, int) and leaving.code > 128):  # as after a signal
                    _mark_ending(env, "error")
                raise
            result = None
        except Exception:
            _mark_ending(env, "error")
            raise
        _leave_process_group()
        return result

    def _run_command(self, env: submitit.JobEnvironment) -> None:
        """Run the command as a child, and end as it does. It sets up its own process group."""
        gpu_count = len([it for it in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if it])
        _, local_rank = choose_devices(
            self.backend, gpu_count, env.local_rank, env.num_tasks // env.num_nodes
        )
        os.environ.update(swap_variables(Path(self.checkpoint_dir)), LOCAL_RANK=str(local_rank))
        words = map(_with_pinned_file, self.command) if SNAPSHOT_VARIABLE in os.environ else self.command
        if not under_local_executor():
            adopt_orphans()
        child = subprocess.Popen(list(words))
        # SLURM signals every process of a job itself.
        received = outlive_child(child.send_signal if under_local_executor() else lambda number: None)
        code = child.wait() if under_local_executor() else wait_among_orphans(child)
        code = 128 - code if code < 0 else code  # as a shell gives it
        warning = time_limit_warning()
        if code == 128 + warning or received & {signal.SIGTERM, warning}:
            if not under_local_executor():  # a wrapper dies at once, while the training below it saves
                wait_for_orphans(_WAIT_FOR_ORPHANS_SEC)
            is_warned = signal.SIGTERM not in received
            if code == 0:  # its own handler has saved and left
                _mark_ending(env, "signalled")
                code = 128 + (warning if is_warned else signal.SIGTERM)
            _prepare_for_requeue(env.global_rank, received, is_warned=is_warned)
        elif 0 < code <= 128 and not received:
            _mark_ending(env, "error")
            # Store the failure as submitit would. Raising it would print our traceback after the command's.
            with replacing(env.paths.result_pickle, durable=False) as file:
                pickle.dump(("error", f"{self.command[0]} exited with code {code}"), file)
        if code:
            raise SystemExit(code)

    def _export_ranks(self, env: submitit.JobEnvironment) -> None:
        """Set the variables that torchrun would."""
        host = "127.0.0.1" if env.num_nodes == 1 else env.hostnames[0]
        port = self.port or _FIRST_PORT + int(env.raw_job_id) % _PORTS
        per_node = env.num_tasks // env.num_nodes
        os.environ.update(
            MASTER_ADDR=host,
            MASTER_PORT=str(port),
            RANK=str(env.global_rank),
            WORLD_SIZE=str(env.num_tasks),
            LOCAL_WORLD_SIZE=str(per_node),
            GROUP_RANK=str(env.node),
            GROUP_WORLD_SIZE=str(env.num_nodes),
        )
        if under_local_executor() and per_node > 1:  # as torchrun does
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        on_loopback = host.startswith("127.")
        if on_loopback and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def _join_process_group(self, env: submitit.JobEnvironment) -> None:
        import torch
        import torch.distributed as dist

        host, port, per_node = (
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            env.num_tasks // env.num_nodes,
        )
        backend, local_rank = choose_devices(
            self.backend, torch.cuda.device_count(), env.local_rank, per_node
        )
        os.environ["LOCAL_RANK"] = str(local_rank)
        if "nccl" in backend and torch.cuda.is_available():
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        store = meet_at(host, port, env.global_rank, env.num_tasks, dist.default_pg_timeout)
        dist.init_process_group(backend, store=store, rank=env.global_rank, world_size=env.num_tasks)


def _ending_mark(env: submitit.JobEnvironment) -> Path:
    return env.paths.folder / ENDING_MARK_NAME.format(env.job_id)


def _mark_ending(env: submitit.JobEnvironment, outcome: str) -> None:
    """Record the first rank's bad end. Readers look at rank 0's result alone, and an exit leaves none."""
    with suppress(OSError), open(_ending_mark(env), "x") as file:
        file.write(outcome)


def _prepare_for_requeue(rank: int, received: set[int], *, is_warned: bool) -> None:
    """Do what a guard would after the scheduler's signal has ended a command. Rank 0 tells the scheduler.

    The first rank to exit ends the whole job. So the others wait for the TERM that this brings.
    """
    if rank and not under_local_executor():
        received.discard(signal.SIGTERM)
        deadline = time.monotonic() + _WAIT_FOR_RANK_0_SEC
        while signal.SIGTERM not in received and time.monotonic() < deadline:
            time.sleep(_POLL_SEC)
    elif is_warned:
        _requeue_unguarded(os.getpid(), time_limit_warning(), None)
    elif (before_final_exit := detect_preemption().before_final_exit) is not None:
        before_final_exit()


def _with_pinned_file(word: str) -> str:
    """Point an argument that names a source file, such as `--config=a.yaml`, at the snapshot."""
    option, equals, path = word.rpartition("=")
    copy = pinned(path) if path else path
    return option + equals + copy if os.path.isfile(copy) else word


def _leave_process_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        gloo = gloo_of(dist.group.WORLD)
        dist.destroy_process_group()
        del gloo


def meet_at(host: str, port: int, rank: int, world_size: int, timeout: timedelta) -> Any:
    """Return a `TCPStore` that rank 0 hosts. On loopback it listens only there, which torch would not do."""
    import torch

    dist: Any = torch.distributed
    make = partial(dist.TCPStore, host, port, world_size, rank == 0, timeout)
    if rank or not host.startswith("127."):
        return make()
    listener = socket.create_server((host, port)).detach()
    try:
        return make(master_listen_fd=listener)
    except NotImplementedError:  # in older versions of torch, only the older server takes a socket
        return make(master_listen_fd=listener, use_libuv=False)


def _requeue_unguarded(trainer_pid: int, number: int, frame: FrameType | None) -> None:
    """Handle a time-limit warning with no `PreemptionGuard`: requeue, to restart from the last checkpoint."""
    if os.getpid() != trainer_pid or submitit.JobEnvironment().global_rank:  # forks inherit this handler
        return
    if (code := detect_preemption().request_requeue()) is not None:
        raise SystemExit(code or 128 + number)


def choose_devices(backend: str, visible: int, local_rank: int, per_node: int) -> tuple[str, int]:
    """Return the backend to use, and the `LOCAL_RANK` that names this rank's GPU."""
    # With `--gpus-per-task`, a rank sees only its own, unless `--gpu-bind=none` shows it all of them.
    has_own = bool(os.getenv("SLURM_GPUS_PER_TASK")) or "gpu" in os.getenv("SLURM_TRES_PER_TASK", "")
    has_own = has_own and 0 < visible < per_node and not under_local_executor()
    if backend == "auto":
        backend = "nccl" if has_own or visible >= per_node else "gloo"
    return backend, 0 if has_own else local_rank
