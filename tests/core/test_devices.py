"""Tensors that are not on the CPU: a stand-in that records who waits for it, and CUDA where there is one."""

import threading

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from vissl_tb import gather_and_merge, read_scalars

from support.children import on_ranks
from support.logs import accumulator, curves

aten = torch.ops.aten
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select, aten.index, aten.equal)


class Remote(torch.Tensor):
    """Says that it is on another device, and keeps its data on the CPU."""

    waiting_threads = set()  # noqa: RUF012
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data):
        tensor = cls._make_wrapper_subclass(
            cls, data.shape, strides=data.stride(), dtype=data.dtype, device="meta"
        )
        tensor.inner = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        leaves = keywords.pop("device", None) == torch.device("cpu")
        if leaves or operation.overloadpacket in WAITING:
            cls.waiting_threads.add(threading.current_thread())
        result = operation(*tree_map(lambda it: getattr(it, "inner", it), arguments), **keywords)
        return tree_map(lambda it: cls(it) if isinstance(it, torch.Tensor) and not leaves else it, result)


def log_from(device, hook):
    loss, count, weights = (
        device(it) for it in (torch.tensor([1.5]), torch.tensor(2**24 + 1), torch.arange(9.0))
    )
    small = device(torch.tensor(0.25, dtype=torch.bfloat16))
    yield
    for step in range(2):
        hook.on_step(step, {"loss": loss, "count": count, "small": small, "float": 3.0}, batch_size=count)
        hook.log(step, {"left_out": loss}, weight=small * 0)
        hook.writer.add_scalar("direct", loss, step)
        hook.writer.add_histogram("weights", weights, step)
        loss.add_(1)
        weights.add_(1)


def check(log_dir):
    found = curves(log_dir)
    assert found["loss"] == found["direct"] == [(0, 1.5), (1, 2.5)]
    assert (found["small"][0], found["float"][0], "left_out" in found) == ((0, 0.25), (0, 3), False)
    assert (log_dir / "csv" / "count.csv").read_text().endswith("1,16777217.0\n")
    histograms = [it.histogram_value for it in accumulator(log_dir).Histograms("weights")]
    assert [(it.min, it.max, it.num, it.sum) for it in histograms] == [(0, 8, 9, 36), (1, 9, 9, 45)]


def test_the_calling_thread_never_waits_for_a_device(started, log_dir):
    with started(csv=True) as hook:
        list(log_from(Remote, hook))
    assert Remote.waiting_threads
    assert threading.current_thread() not in Remote.waiting_threads
    check(log_dir)
    Remote(torch.ones(1)).cpu()
    assert threading.current_thread() in Remote.waiting_threads


@needs_cuda
def test_cuda_is_never_synchronised(started, log_dir):
    model = nn.Linear(8, 8).cuda()
    with started(0, model, csv=True, activations_every_n_iters=1) as hook:
        model(torch.ones(2, 8, device="cuda")).sum().backward()
        logging = log_from(torch.Tensor.cuda, hook)
        next(logging)
        torch.cuda.set_sync_debug_mode("error")
        try:
            list(logging)
            hook.flush()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    check(log_dir)
    assert {"Memory/Peak_GPU_Memory_allocated_MiB", "activations/Linear/mean"} <= read_scalars(log_dir).keys()
    assert "Gradients/weight" in accumulator(log_dir).Tags()["histograms"]


@needs_cuda
def test_gather_and_merge_on_nccl():
    def main(rank):
        torch.cuda.set_device(rank)
        return gather_and_merge({"rank": torch.tensor(rank).cuda()})

    world_size = min(2, torch.cuda.device_count())
    assert on_ranks(world_size, main, backend="nccl") == [{"rank": list(range(world_size))}] * world_size
