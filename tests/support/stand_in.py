"""A stand-in for a GPU. Its tensors keep their data on the CPU, and its stream runs when a test says so."""

import threading

import torch
from torch.utils._pytree import tree_map

from vissl_tb.device import transfer
from vissl_tb.device.cuda import KERNEL, gpu

aten = torch.ops.aten
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select, aten.index, aten.equal)
META = torch.device("meta")


class Stream:
    """`strangers` are other threads that touched it, and `waiters` the threads that waited for it."""

    def __init__(self):
        self.owner = threading.current_thread()
        self.strangers, self.waiters = set(), set()
        self.queue = []
        self.is_held = self.is_capturing = self.has_failed = False
        self.now = 0.0
        self.name = "Some new GPU"
        self.peak = 1 << 20

    def touch(self):
        if threading.current_thread() is not self.owner:
            self.strangers.add(threading.current_thread())
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def enqueue(self, work):
        self.touch()
        self.queue.append(work)
        if not self.is_held:
            self.run()

    def run(self, count=None):
        for work in self.queue[:count]:
            work()
        del self.queue[:count]

    def work_for(self, seconds):
        self.enqueue(lambda: setattr(self, "now", self.now + seconds))


stream = Stream()


class Event:
    def __init__(self):
        self.time = None
        stream.enqueue(lambda: setattr(self, "time", stream.now))

    def query(self):
        stream.touch()
        assert not stream.is_capturing, "this invalidates the capture"
        return self.time is not None

    def elapsed_time(self, other):
        stream.touch()
        return 1000 * (other.time - self.time)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False  # it only borrows that device's name

    def __new__(cls, data):
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, strides=data.stride(), dtype=data.dtype, device=META
        )
        tensor.on_host = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        keywords, kind = dict(keywords or {}), operation.overloadpacket
        if kind not in (aten.detach, aten.view):  # on a real GPU, these make no CUDA call
            stream.touch()
        inner = tree_map(lambda it: getattr(it, "on_host", it), arguments)
        if kind is aten.copy_ and not isinstance(arguments[0], cls) and arguments[2:] == (True,):
            target, values = inner[0], inner[1].clone()
            stream.enqueue(lambda: target.copy_(values))
            return target
        leaves = keywords.pop("device", None) == torch.device("cpu")
        if leaves or kind in WAITING:
            stream.waiters.add(threading.current_thread())
            stream.run()
        if kind is aten.histc:  # CUDA's takes integers
            return cls(torch.histc(inner[0].double(), *inner[1:]).to(inner[0].dtype))
        result = operation(*inner, **keywords)
        return tree_map(lambda it: cls(it) if isinstance(it, torch.Tensor) and not leaves else it, result)


def _memory_stats(_):
    stream.touch()
    sizes = {"all": {"peak": stream.peak, "current": stream.peak}}
    return {"allocated_bytes": sizes, "reserved_bytes": sizes, "num_alloc_retries": 2}


def plug_in(set_attribute=setattr):
    """Makes it the library's GPU."""
    stream.__init__()
    transfer._the_ring.cache_clear()
    set_attribute(KERNEL, "failure", "the stand-in runs no Triton")
    parts = {
        "device_type": "meta",
        "is_built": True,
        "current_device": lambda: stream.touch() or META,
        "is_capturing": lambda: stream.is_capturing,
        "is_ordinary": lambda tensor: type(tensor) is Remote,
        "stream": lambda _: stream,
        "timed_event": lambda _: Event(),
        "pinned": lambda size: torch.ones(size, dtype=torch.uint8),
        "memory_stats": _memory_stats,
        "uuid": lambda _: stream.touch() or "GPU-1",
        "name": lambda _: stream.name,
    }
    for name, part in parts.items():
        set_attribute(gpu, name, part)
    return stream
