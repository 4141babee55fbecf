"""On a real GPU. Each test that may break the CUDA context has a process of its own."""

import statistics
import time

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from vissl_tb import TensorboardHook, gather_and_merge, read_scalars
from vissl_tb.device import transfer
from vissl_tb.device.cuda import KERNEL
from vissl_tb.device.histograms import count_values

from support.children import Child, on_ranks
from support.device_logging import check, log_from
from support.logs import accumulator, curves, histograms
from support.processes import cli, python, wait_for
from support.ramps import ramp
from support.sharding import DTensor, Shard

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_cuda_is_never_synchronised(started, log_dir):
    model = nn.Linear(8, 8).cuda()
    with started(0, model, csv=True, activations_every_n_iters=1, log_norms_every_n_iters=1) as hook:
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


def test_gather_and_merge_on_nccl():
    def main(rank):
        torch.cuda.set_device(rank)
        return gather_and_merge({"rank": torch.tensor(rank).cuda()})

    world_size = min(2, torch.cuda.device_count())
    assert on_ranks(world_size, main, backend="nccl") == [{"rank": list(range(world_size))}] * world_size


def test_a_graph_is_captured_after_logging(tmp_path, log_dir):
    def main():
        ones = torch.ones(64, device="cuda") * 1
        with TensorboardHook(tmp_path, log_frequency=1) as hook:
            hook.on_start(0)
            for step in range(3):
                hook.on_step(step, {"loss": ones[0] * step})
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    hook.log(step, {"captured": ones.sum()})
                    time.sleep(1.2)  # the writer thread wakes in the meantime

    Child(main).result()
    assert curves(log_dir) == {"loss": ramp(3)}


def test_a_device_side_assert(tmp_path, log_dir):
    source = """
        import sys, torch, vissl_tb
        ones = torch.ones(4, device="cuda")
        with vissl_tb.TensorboardHook(sys.argv[1], log_frequency=1) as hook:
            hook.on_start(0)
            for step in range(50):
                hook.on_step(step, {"loss": ones[0] * step, "host": step})
                torch.cuda.synchronize()
            ones[torch.tensor([99], device="cuda")]
            torch.cuda.synchronize()
    """
    assert "device-side assert" in python(source, tmp_path, code=1).stderr
    assert curves(log_dir) == {"loss": ramp(50), "host": ramp(50)}


def test_a_stuck_kernel(started, log_dir):
    ones = torch.ones(4, device="cuda")
    with started(timeout_sec=2) as hook:
        hook.log(0, {"warm": ones.sum()})
        torch.cuda._sleep(1)
        hook.flush()
        for step in range(5):
            hook.on_step(step, {"host": step})
        torch.cuda._sleep(int(1.2e10))
        hook.on_step(5, {"loss": ones.sum()})
        hook.flush()
        assert curves(log_dir) == {"warm": [(0, 4)], "host": ramp(5)}
        torch.cuda.synchronize()
    assert curves(log_dir)["loss"] == [(5, 4)]


def test_the_step_time_is_the_devices(started, log_dir):
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1)
    first.record()
    with started() as hook:
        for step in range(40):
            torch.cuda._sleep(int(1e8))
            hook.on_step(step)
            if step % 10 == 9:
                last.record()
                torch.cuda.synchronize()
    logged = statistics.median(value for _, value in read_scalars(log_dir)["Speed/Batch_processing_time_ms"])
    assert logged == pytest.approx(first.elapsed_time(last) / 40, rel=0.3)


def test_values_from_other_streams(started, log_dir):
    with started() as hook:
        for step in range(100):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(int(1e6) * (step % 3))
                hook.log(step, {"loss": torch.full((), step, device="cuda")})
    assert curves(log_dir) == {"loss": ramp(100)}


@pytest.mark.parametrize("with_kernel", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64])
def test_histograms_equal_the_cpus(dtype, with_kernel, monkeypatch, warned):
    monkeypatch.setattr(KERNEL, "failure", None if with_kernel else "turned off")
    tensors = [(100 * torch.randn(size)).to(dtype) for size in (1, 33_000, 20_000_000)]
    for _ in range(2):  # the first result is torch's
        found = count_values([tensor.cuda() for tensor in tensors])
        wait_for(found.poll)
        for ours, expected in zip(found, count_values(tensors), strict=True):
            assert (ours.counts.tolist(), ours.moments[:2]) == (
                expected.counts.tolist(),
                expected.moments[:2],
            )
    assert not warned()


def test_fsdp2_on_one_gpu_has_histograms(tmp_path, log_dir):
    def main(rank):
        from torch.distributed.fsdp import fully_shard

        with TensorboardHook(tmp_path) as hook:
            hook.on_start(0, model=fully_shard(nn.Linear(4, 4).cuda()))
            hook.on_step(0)

    on_ranks(1, main, backend="nccl")
    assert accumulator(log_dir).Histograms("Parameters/weight")[0].histogram_value.num == 16


def test_compiled_graphs_keep_every_point(tmp_path, log_dir):
    """A replay overwrites the loss of the step before, and each new shape is a new capture."""

    def main():
        model = torch.compile(nn.Linear(8, 1, bias=False).cuda(), mode="reduce-overhead", dynamic=False)
        nn.init.constant_(model.weight, 1 / 8)
        with TensorboardHook(tmp_path, log_frequency=1, log_norms_every_n_iters=7) as hook:
            hook.on_start(0, model=model)
            for step in range(300):
                torch.compiler.cudagraph_mark_step_begin()
                model.zero_grad()
                output = model(torch.full((2 + step // 100, 8), float(step), device="cuda"))
                output.sum().backward()
                hook.on_step(step, {"loss": output[0, 0]})

    Child(main).result(seconds=300)
    assert curves(log_dir)["loss"] == ramp(300)


def test_a_device_that_is_a_whole_ring_behind(tmp_path, log_dir):
    def main():
        transfer.RING_BYTES = 1024
        values = torch.arange(500.0, device="cuda")
        with TensorboardHook(tmp_path) as hook:
            hook.on_start(0)
            for step in range(500):
                torch.cuda._sleep(int(1e6))
                hook.log(step, {"loss": values[step]})

    Child(main).result()
    assert curves(log_dir) == {"loss": ramp(500)}


@pytest.mark.parametrize("with_kernel", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_histograms_need_little_memory(dtype, with_kernel, monkeypatch):
    monkeypatch.setattr(KERNEL, "failure", None if with_kernel else "turned off")
    tensors = [torch.randn(size, device="cuda", dtype=dtype) for size in (500_000_000, *[1000] * 1500)]
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        wait_for((found := count_values(tensors)).poll)
        assert found[0].counts.sum() == 500_000_000
        assert torch.cuda.max_memory_allocated() - before <= 128e6


def test_the_gpus_own_readings(started, log_dir):
    ones = torch.ones(4, device="cuda")
    with started(log_system_every_sec=0.5) as hook:
        for step in range(40):
            hook.on_step(step, {"loss": ones.sum()})
            time.sleep(0.1)
    found = read_scalars(log_dir)
    assert all(found[f"System/GPU_{name}_mean"][0][1] > 0 for name in ("power_W", "temperature_C"))
    assert {"System/GPU_utilization_percent_worst", "System/GPU_throttled_worst"} <= found.keys()


def test_two_ranks_shards_add_up(tmp_path, log_dir):
    """Over gloo, so that the ranks can share one GPU."""
    whole = torch.randint(-8, 9, (1000, 64)) / 4

    def log(folder, weight):
        with TensorboardHook(folder, log_params_every_n_iters=1, log_norms_every_n_iters=1) as hook:
            hook.on_start(0, model=nn.ParameterDict({"weight": nn.Parameter(weight)}))
            for step in range(3):
                hook.on_step(step)
                hook.flush()

    def main(rank):
        torch.cuda.set_device(0)
        own, mesh = whole.chunk(2)[rank].cuda(), init_device_mesh("cuda", (2,))
        log(tmp_path, DTensor.from_local(own, mesh, [Shard(0)], run_check=False))

    on_ranks(2, main)
    log(tmp_path / "plain", whole)
    plain = tmp_path / "plain" / "tb_logs" / "local"
    assert len(histograms(log_dir)["Parameters/weight"]) == 3 and histograms(log_dir) == histograms(plain)
    norm = pytest.approx(whole.norm().item())
    assert curves(log_dir)["Parameter_norms/weight"] == [(step, norm) for step in range(3)]


def test_the_self_check_passes():
    assert cli("env", "--gpu").stdout.count("passed") == 3
