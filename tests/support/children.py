"""Functions run in real processes, forked from a server that has imported torch once."""

import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "vissl_tb.api.hook",
        "vissl_tb.api.event_file_writer",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "pytest",
    ]
)

warnings = []  # in a child: what vissl_tb has warned of


class _Recorder(logging.Handler):
    def emit(self, record):
        warnings.append(record.getMessage())


def _main(call, environment, report):
    os.environ.clear()
    os.environ.update(environment)
    logging.getLogger("vissl_tb").addHandler(_Recorder())
    function, arguments = pickle.loads(call)
    try:
        outcome = (function(*arguments), None)
    except Exception:
        outcome = (None, traceback.format_exc())
    Path(report).write_bytes(cloudpickle.dumps(outcome))


class Child:
    def __init__(self, function, *arguments):
        self._report = tempfile.NamedTemporaryFile()  # noqa: SIM115
        call = cloudpickle.dumps((function, arguments))
        self.process = _context.Process(target=_main, args=(call, dict(os.environ), self._report.name))
        self.process.start()

    def result(self, code=0, seconds=120):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"the child hung for {seconds} s")
        data = self._report.read()
        self._report.close()
        value, error = pickle.loads(data) if data else (None, None)
        assert error is None, error
        assert code is None or self.process.exitcode == code, f"exit code {self.process.exitcode}"
        return value


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_call(number, *functions):
    """Dies in place of that call, counted from 0 over all `functions`, which are (module, name) pairs."""
    calls = itertools.count()

    def mortal(function):
        return lambda *arguments, **keywords: (
            die() if next(calls) == number else function(*arguments, **keywords)
        )

    for module, name in functions:
        setattr(module, name, mortal(getattr(module, name)))


def until_killed(function, *arguments):
    Child(function, *arguments).result(code=-signal.SIGKILL)


def _rank_main(function, rank, world_size, port_file, backend, timeout_sec):
    import torch
    import torch.distributed as dist

    from support.processes import wait_for

    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    descriptor = None
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port_file.write_text(f"{listener.getsockname()[1]}\n")
        descriptor = listener.detach()
    port = int(wait_for(lambda: port_file.exists() and port_file.read_text()))
    timeout = timedelta(seconds=100)
    server = {
        "master_listen_fd": descriptor,
        "use_libuv": torch.__version__ >= "2.8",
    }  # older ones take no socket
    store = dist.TCPStore("127.0.0.1", port, world_size, rank == 0, timeout, **server)
    timeout = timedelta(seconds=timeout_sec)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    # A rank that ends at once would take the store, or its socket, from one that is still joining.
    joined = [port_file.with_name(f"joined-{other}") for other in range(world_size)]
    joined[rank].touch()
    wait_for(lambda: all(path.exists() for path in joined), interval=0.002)
    return function(rank)


def on_ranks(world_size, function, codes=None, backend="gloo", timeout_sec=100):
    """What `function(rank)` returns on each rank of a real process group."""
    with tempfile.TemporaryDirectory() as scratch:
        port_file = Path(scratch, "port")
        ranks = [
            Child(_rank_main, function, rank, world_size, port_file, backend, timeout_sec)
            for rank in range(world_size)
        ]
        try:
            return [child.result(code) for child, code in zip(ranks, codes or [0] * world_size, strict=True)]
        finally:
            for child in ranks:
                child.process.kill()
