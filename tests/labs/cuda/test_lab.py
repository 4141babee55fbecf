"""torch's real CUDA build over a stand-in driver. It shows calls, addresses and memory, but no values.

Kernels are recorded and not run, so the Triton kernel's first result always "differs from torch's" here.
"""

import ctypes
import gc

import lab
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader

from vissl_tb import read_scalars
from vissl_tb.device import transfer

from support.commands import command
from support.logs import curves

EVERYTHING = {f"{name}_every_n_iters": 1 for name in ("log_params", "log_norms", "activations")}


def steps_of(log_dir, tag):
    return [step for step, _ in read_scalars(log_dir).get(tag, ())]


def small_model():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)).cuda()
    model(torch.ones(8, 64, device="cuda")).sum().backward()  # now, as autograd has a thread of its own
    return model


def train(hook, model):
    batch = torch.ones(8, 64, device="cuda")
    for step in range(5):
        with hook.section("forward"):
            loss = model(batch).sum()
        hook.on_backward(step)
        hook.on_step(step, {"loss": loss}, batch_size=8, tokens=64, flops=1e9)
        hook.writer.add_histogram("batch", batch, step)


def test_ordinary_use_never_waits_and_no_other_thread_calls_cuda(started, log_dir):
    model = small_model()
    before = lab.count("waits"), lab.count("calls_from_threads")
    with started(0, model, **EVERYTHING) as hook:
        train(hook, model)
    assert (lab.count("waits"), lab.count("calls_from_threads")) == before
    for tag in (
        "loss",
        "Speed/MFU",
        "Speed/forward_ms",
        "Memory/Allocator_retries",
        "Training/Gradient_norm",
    ):
        assert steps_of(log_dir, tag) == [0, 1, 2, 3, 4], tag


def test_plain_cuda_uses_no_ring_kernel_or_event(started, log_dir, monkeypatch):
    monkeypatch.setenv("VISSL_TB_PLAIN_CUDA", "1")
    monkeypatch.setattr(transfer, "_the_ring", None)
    model, launched, threads = small_model(), [], lab.count("calls_from_threads")
    events = lab.count("live_events")
    with lab.watching_triton(lambda name, *_: launched.append(name)), started(0, model, **EVERYTHING) as hook:
        train(hook, model)
        assert lab.count("live_events") == events
    assert (launched, lab.count("calls_from_threads")) == ([], threads)
    assert steps_of(log_dir, "loss") == [0, 1, 2, 3, 4] and not steps_of(log_dir, "Speed/forward_ms")


class Wrapper(torch.Tensor):
    """Like torchao's weights, it claims to be a contiguous bf16 tensor, and its address is 0."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape):
        return cls._make_wrapper_subclass(cls, shape, dtype=torch.bfloat16, device="cuda")

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), keywords=None):
        assert operation.overloadpacket is torch.ops.aten.detach, "not implemented"
        return cls(arguments[0].shape)


def test_the_kernel_gets_only_addresses_on_the_device(started, warned):
    def watch(name, blocks, arguments):
        table = (ctypes.c_uint64 * 3 * blocks).from_address(ctypes.c_void_p.from_address(arguments[0]).value)
        addresses.extend(address for address, _, _ in table)

    addresses = []
    plain, freed = (torch.empty(64, 128, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    model = nn.ParameterList([plain, Wrapper((96, 128)), freed, freed[1:]])
    freed.untyped_storage().resize_(0)
    with lab.watching_triton(watch), started(0, model) as hook:
        hook.on_step(0)
        for parameter in model:
            hook.writer.add_histogram("weight", parameter, 0)
    assert addresses and set(addresses) == {plain.data_ptr()} and lab.is_on_device(plain.data_ptr())
    assert not warned("the probe")


def test_no_kernel_at_all_runs_on_freed_memory(started, warned):
    model = nn.Linear(256, 256, bias=False, device="cuda")
    scalar = torch.ones((), device="cuda")
    for tensor in (model.weight, scalar):
        tensor.untyped_storage().resize_(0)
    with started(0, model, **EVERYTHING) as hook:
        before = lab.count("launches")
        hook.on_step(0, {"loss": scalar})
        hook.writer.add_histogram("weight", model.weight, 0)
        assert lab.count("launches") == before
    assert len(warned("freed")) == 1


@pytest.mark.filterwarnings("ignore")
def test_inside_torch_compile_no_call_raises_or_waits(started, log_dir, warned):
    @torch.compile(backend="eager")
    def step_and_log(step, values):
        with hook.section("all"):
            values = values * 2
        hook.on_backward(step)
        hook.on_step(step, {"stepped": values.sum()})
        hook.log(step, {"logged": values.sum()})
        hook.writer.add_scalar("added", values.sum(), step)
        hook.writer.add_histogram("values", values, step)

    values = torch.ones(64, device="cuda")
    with started() as hook:
        step_and_log(0, values)
        before = lab.count("waits")
        for step in range(1, 12):
            step_and_log(step, values)
        assert lab.count("waits") == before
    assert [steps_of(log_dir, tag) for tag in ("stepped", "logged", "added")] == [[*range(12)]] * 3
    assert warned() == warned("differs from torch's")


def test_with_no_pinned_memory_values_go_the_plain_way(started, log_dir, warned):
    transfer._the_ring.cache_clear()
    loss = torch.tensor(1.5).cuda()
    with started() as hook, lab.no_pinned_memory():
        hook.on_step(0, {"loss": loss})
        hook.writer.add_scalar("other", loss, 0)
    assert curves(log_dir).keys() == {"loss", "other"} and len(warned()) == len(warned("pinned ring")) == 1


def test_fp8_scalars(started, log_dir, warned):
    with started() as hook:
        for step, dtype in enumerate((torch.float8_e4m3fn, torch.float8_e5m2)):
            scale = torch.tensor(2.0).to(dtype).cuda()
            hook.log(step, {"a": scale, "b": scale})
    assert steps_of(log_dir, "b") == [0, 1] and not warned()


def test_a_full_device_costs_a_warning(started, warned):
    values = torch.zeros(8 << 20, device="cuda")
    with started() as hook, lab.no_more_device_memory():
        hook.writer.add_histogram("values", values, 0)
    assert warned("OutOfMemoryError")


def test_fake_tensors_hold_up_no_later_point(started, log_dir, warned):
    real = torch.ones((), device="cuda")
    with started(timeout_sec=5) as hook:
        with FakeTensorMode(allow_non_fake_inputs=True):
            hook.log(0, {"fake": torch.ones((), device="cuda"), "real": real})
        hook.log(1, {"later": 1.0})
        hook.flush()
        assert curves(log_dir) == {"later": [(1, 1)]}
    assert warned() == warned("no values") != []


def collect_garbage(batch):
    gc.collect()
    return batch


def test_close_leaves_no_event_for_a_forked_worker_to_collect(started):
    model = small_model()
    gc.collect()
    gc.disable()
    try:
        before = lab.count("live_events")
        with started(0, model, log_params_every_n_iters=0, log_frequency=3) as hook:
            train(hook, model)
            hook.section("left open").__enter__()
        assert lab.count("live_events") == before
        assert list(
            DataLoader(range(2), num_workers=1, collate_fn=collect_garbage, multiprocessing_context="fork")
        )
    finally:
        gc.enable()


def test_histograms_in_deterministic_mode(started, warned):
    torch.use_deterministic_algorithms(True)
    try:
        with started() as hook:
            hook.writer.add_histogram("values", torch.ones(100, device="cuda"), 0)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert warned() == warned("differs from torch's")


def test_activation_statistics_copy_no_output(started, warned):
    model = nn.Sequential(nn.Identity())
    logits = torch.empty(4, 1024, 32768, dtype=torch.bfloat16, device="cuda")  # 256 MiB
    with started(0, model, activations_every_n_iters=1) as hook:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for output in (logits, logits.transpose(0, 1)):
            model(output)
        assert torch.cuda.max_memory_allocated() - before < 16 << 20
        hook.on_step(0)
        with lab.no_more_device_memory():
            model(logits)


def test_the_self_check_runs_and_sees_that_no_kernel_does():
    shown = command("env", "--gpu", code=1)
    assert "Histograms  FAILED" in shown and "Timing" in shown
