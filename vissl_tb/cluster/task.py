"""What `launch` runs on each rank: join the process group, then call the user's function."""

import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from types import FrameType
from typing import Any

import cloudpickle
import submitit

from vissl_tb.cluster import requeue

_FIRST_PORT, _PORTS = 20_000, 10_000  # below the range that the kernel hands out


@dataclass(frozen=True)
class EntryPoint:
    """`module:function`, imported only on the ranks, since it imports torch."""

    name: str

    def load(self) -> Callable[[Any], Any]:
        module, _, function = self.name.partition(":")
        return reduce(getattr, function.split("."), importlib.import_module(module))  # type: ignore[return-value]

    def __call__(self, cfg: Any) -> Any:
        return self.load()(cfg)


@dataclass(frozen=True)
class Task:
    call: bytes  # the function and its config, which may need `search_path` to unpickle
    search_path: list[str]
    backend: str
    port: int
    max_requeues: int
    visible_devices: str | None

    def __call__(self) -> Any:
        env = submitit.JobEnvironment()
        # An earlier attempt's result would be taken for this one's.
        env.paths.result_pickle.unlink(missing_ok=True)
        os.environ[requeue.LIMIT_VARIABLE] = str(self.max_requeues)
        os.environ[requeue.TALLY_VARIABLE] = str(env.paths.folder / f"{env.job_id}_requeues")
        signal.signal(signal.SIGUSR2, _requeue_unguarded)
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # `vissl-tb launch` passes it on as ignored
        if requeue.under_local_executor():  # it hides the GPUs
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            if self.visible_devices is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_devices
        sys.path[:0] = [entry for entry in self.search_path if entry not in sys.path]
        self._join_process_group(env)
        function, cfg = cloudpickle.loads(self.call)
        try:
            result = function(cfg)
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
            result = None
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    def _join_process_group(self, env: submitit.JobEnvironment) -> None:
        host = "127.0.0.1" if env.num_nodes == 1 else env.hostnames[0]
        port = self.port or _FIRST_PORT + int(env.raw_job_id) % _PORTS
        per_node = env.num_tasks // env.num_nodes
        os.environ.update(
            MASTER_ADDR=host,
            MASTER_PORT=str(port),
            RANK=str(env.global_rank),
            WORLD_SIZE=str(env.num_tasks),
            LOCAL_RANK=str(env.local_rank),
            LOCAL_WORLD_SIZE=str(per_node),
            GROUP_RANK=str(env.node),
            GROUP_WORLD_SIZE=str(env.num_nodes),
        )
        if requeue.under_local_executor() and per_node > 1:  # as torchrun does
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        on_loopback = host.startswith("127.")
        if on_loopback and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

        import torch
        import torch.distributed as dist

        backend = self.backend
        if backend == "auto":
            backend = "nccl" if torch.cuda.device_count() >= per_node else "gloo"
        if "nccl" in backend and torch.cuda.is_available():
            torch.cuda.set_device(env.local_rank % torch.cuda.device_count())
        is_host = env.global_rank == 0
        # Left to itself, the store listens on every interface.
        listener = socket.create_server((host, port)).detach() if is_host and on_loopback else None
        store = dist.TCPStore(  # type: ignore[attr-defined]
            host, port, env.num_tasks, is_host, dist.default_pg_timeout, master_listen_fd=listener
        )
        dist.init_process_group(backend, store=store, rank=env.global_rank, world_size=env.num_tasks)


def _requeue_unguarded(number: int, frame: FrameType | None) -> None:
    """With no `PreemptionGuard`, the job restarts from whatever checkpoint it has."""
    if submitit.JobEnvironment().global_rank == 0 and requeue.request_requeue():
        raise SystemExit(requeue.LOCAL_REQUEUE_CODE)
