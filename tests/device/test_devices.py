"""The rules for a GPU, held on a stand-in. `test_cuda.py` has them on a real one."""

import random
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from vissl_tb import TensorboardHook, read_scalars
from vissl_tb.device import self_check, transfer
from vissl_tb.device.cuda import KERNEL, gpu
from vissl_tb.device.histograms import count_values
from vissl_tb.device.transfer import start_transfer

from support import children, stand_in
from support.children import on_ranks
from support.commands import command
from support.device_logging import check, log_from
from support.logs import accumulator, curves
from support.processes import wait_for
from support.ramps import ramp
from support.stand_in import Remote


def remote(value):
    return Remote(torch.tensor(value))


def test_nobody_waits_for_a_gpu(stream, started, log_dir):
    stream.is_held = True
    with started(csv=True) as hook:
        list(log_from(Remote, hook))
        stream.run()
    assert not stream.waiters
    check(log_dir)
    remote(1.0).cpu()
    assert stream.waiters


def test_on_another_kind_of_device_only_the_calling_thread_waits(started, log_dir):
    stand_in.stream.__init__()
    with started(csv=True) as hook:
        list(log_from(Remote, hook))
    assert stand_in.stream.waiters == {threading.current_thread()} and not stand_in.stream.strangers
    check(log_dir)


def test_a_models_statistics_wait_for_nothing(stream, started, log_dir):
    model = nn.Linear(2, 2, bias=False)
    model.weight = nn.Parameter(remote([[3.0, 0.0], [0.0, 4.0]]))
    with started(0, model, log_norms_every_n_iters=1, activations_every_n_iters=1) as hook:
        with torch.no_grad():
            model(remote([[1.0, 1.0]]))
        hook.on_step(0)
    assert not stream.waiters
    found = curves(log_dir)
    assert (found["Training/Parameter_norm"], found["activations/Linear/mean"]) == ([(0, 5)], [(0, 3.5)])
    assert accumulator(log_dir).Histograms("Parameters/weight")[0].histogram_value.sum == 7


def test_a_call_during_a_capture_warns_and_logs_nothing(stream, started, log_dir, warned):
    with started() as hook:
        stream.is_held = True
        hook.on_step(0, {"loss": remote(0.0)})
        hook.writer.add_scalar("float", 0.0, 0)
        stream.is_capturing = True
        hook.writer.add_scalar("float", 1.0, 1)
        hook.on_step(1, {"loss": remote(1.0)})
        hook.log(1, {"loss": remote(1.0)})
        hook.writer.add_scalar("loss", remote(1.0), 1)
        hook.writer.add_histogram("weights", remote([1.0]), 1)
        stream.run()
        hook.flush()
        stream.is_capturing = False
    assert curves(log_dir) == {"loss": ramp(1), "float": ramp(1)}
    assert not accumulator(log_dir).Tags()["histograms"]
    assert len(warned()) == len(warned("capture")) == 1


def test_a_device_side_assert_keeps_the_finished_steps_and_the_users_exception(stream, started, log_dir):
    with pytest.raises(RuntimeError, match="device-side"), started() as hook:
        for step in range(52):
            stream.is_held = step >= 50
            hook.on_step(step, {"loss": remote(float(step)), "host": step})
        hook.writer.add_scalar("after", 1.0, 51)
        stream.has_failed = True
        remote(1.0).sum()
    assert curves(log_dir) == {"loss": ramp(50), "host": ramp(50), "after": [(51, 1)]}


def test_a_stuck_device_holds_up_nothing_that_was_logged_before(stream, started, log_dir, warned):
    with started(timeout_sec=0.5) as hook:
        for step in range(6):
            stream.is_held = step == 5
            hook.on_step(step, {"loss": remote(5.0) if step == 5 else step})
        hook.flush()
        assert wait_for(lambda: curves(log_dir) == {"loss": ramp(5)})
        assert warned("not on disk")
        stream.run()
        wait_for(lambda: curves(log_dir) == {"loss": ramp(6)})


def test_a_full_ring_loses_no_point(stream, started, log_dir, monkeypatch):
    monkeypatch.setattr(transfer, "RING_BYTES", 640)
    with started() as hook:
        for step in range(100):
            stream.is_held = step >= 50
            assert step > 50 or not stream.waiters  # a slow reader alone never fills it
            hook.log(step, {"loss": remote(float(step))})
        stream.run()
    assert stream.waiters
    assert curves(log_dir) == {"loss": ramp(100)}


def test_the_ring_gives_no_row_early_or_torn(stream, monkeypatch):
    monkeypatch.setattr(transfer, "RING_BYTES", 4096)
    rng, sent = random.Random(0), []
    stream.is_held = True
    for number in range(1000):
        values = torch.full(
            (rng.randint(1, 150),), number % 200, dtype=rng.choice([torch.bfloat16, torch.int64])
        )
        sent.append((values, start_transfer(Remote(values))))
        stream.run(rng.randint(0, 4))
        values, arriving = rng.choice(sent[-5:])
        assert arriving.result() is None or arriving.result().equal(values)
    stream.run()
    assert all(arriving.result().equal(values) for values, arriving in sent)


@pytest.mark.parametrize(("fault", "reason"), [(None, None), ("wrong", "differs"), ("broken", "no compiler")])
def test_the_kernel_is_used_only_while_it_is_right(stream, monkeypatch, warned, fault, reason):
    def count(tensors):
        launches.append(len(tensors))
        if fault == "broken":
            raise RuntimeError("no compiler")
        counts = [torch.bincount(it.on_host.view(torch.int32) >> 20 & 4095, minlength=4096) for it in tensors]
        moments = [[it.on_host.min(), it.on_host.max(), it.on_host.sum(), 0] for it in tensors]
        return Remote(torch.stack(counts) + (fault == "wrong")), remote(moments), [1] * len(tensors)

    launches = []
    monkeypatch.setattr(KERNEL, "failure", None)
    monkeypatch.setitem(sys.modules, "vissl_tb.device.histogram_kernel", SimpleNamespace(count=count))
    for _ in range(3):
        counted = count_values([remote([1.0, 2.0]), Remote(torch.ones(8)[::2]), remote([-1.0]), remote([])])
        assert counted.poll() and [tally.counts.sum() for tally in counted] == [2, 4, 1, 0]
    assert launches == [2] * (1 if fault else 3)
    assert len(warned()) == len(warned(reason or "")) == bool(fault)


def test_speed_is_on_the_devices_clock(stream, started, log_dir):
    stream.is_held, stream.name = True, "NVIDIA H100 80GB HBM3"
    with started(max_steps=40) as hook:
        for step in range(40):
            stream.work_for(0.05)
            hook.on_step(step, batch_size=10, tokens=remote(100), flops=989e12 / 40)
            if step % 10 == 9:
                stream.run()
        stream.is_held = False
    found = read_scalars(log_dir)
    expected = {
        "Batch_processing_time_ms": 50,
        "img_per_sec_per_gpu": 200,
        "tokens_per_sec": 2000,
        "MFU": 0.5,
    }
    for name, value in expected.items():
        assert found[f"Speed/{name}"] == [(step, pytest.approx(value)) for step in range(40)]
    assert found["Speed/ETA_hours"][19][1] == pytest.approx(1 / 3600)
    assert not stream.waiters


@pytest.mark.parametrize("peak", ["auto", 4])
def test_an_unknown_gpu_gets_no_mfu_unless_its_peak_is_given(stream, started, log_dir, warned, peak):
    with started(peak_tflops=peak) as hook:
        stream.work_for(1)
        hook.on_step(0, flops=2e12)
    found = read_scalars(log_dir)
    assert (found["Speed/TFLOPS_per_gpu"], found.get("Speed/MFU")) == (
        [(0, 2)],
        None if peak == "auto" else [(0, 0.5)],
    )
    assert len(warned("Some new GPU")) == (peak == "auto")


@pytest.mark.slow
def test_ranks_whose_devices_lag_unevenly(tmp_path, log_dir):
    def main(rank):
        stream = stand_in.plug_in()
        stream.is_held, stream.peak = True, (rank + 1) << 20
        with TensorboardHook(tmp_path, log_frequency=1) as hook:
            hook.on_start(0)
            for step in range(12):
                stream.work_for(1)
                hook.on_step(step, {"loss": remote(step + 2.0 * rank - 1)}, tokens=rank + 1)
                time.sleep(0.03)
                if step % (2 + 4 * rank) == 1 + 4 * rank:
                    stream.run()
        return children.warnings, len(stream.strangers | stream.waiters)

    assert on_ranks(2, main) == [([], 0)] * 2
    found = read_scalars(log_dir)
    assert found["loss"] == ramp(12)
    expected = {
        "Speed/tokens_per_sec": 3,
        "Memory/Peak_GPU_Memory_allocated_MiB": 2,
        "Memory/Allocator_retries": 4,
    }
    for tag, value in expected.items():
        assert found[tag] == [(step, value) for step in range(12)]


def test_plain_cuda_gives_the_same_values_with_no_ring_or_event(
    stream, started, log_dir, monkeypatch, warned
):
    monkeypatch.setenv("VISSL_TB_PLAIN_CUDA", "1")
    monkeypatch.setattr(gpu, "pinned", None)
    monkeypatch.setattr(gpu, "timed_event", None)
    with started(csv=True) as hook, hook.section("all"):
        list(log_from(Remote, hook))
    check(log_dir)
    assert stream.waiters and not warned()
    assert not [tag for tag in read_scalars(log_dir) if tag.startswith("Speed/")]


@pytest.mark.parametrize(("part", "text"), [("pinned", "pinned ring"), ("timed_event", "CUDA events")])
def test_a_fast_path_that_fails_is_tried_only_once(stream, started, log_dir, monkeypatch, warned, part, text):
    def fail(*arguments):
        tries.append(1)
        raise RuntimeError("CUDA error: out of memory\nand many more lines")

    tries = []
    monkeypatch.setattr(gpu, part, fail)
    with started(csv=True) as hook, hook.section("all"):
        list(log_from(Remote, hook))
    check(log_dir)
    assert len(tries) == len(warned()) == len(warned(text)) == 1


def test_no_call_raises_on_a_device_that_has_failed(stream, started, log_dir, warned):
    value = remote(1.0)
    with started() as hook:
        stream.has_failed = True
        with hook.section("all"):
            hook.on_step(0, {"loss": value, "host": 2.0}, tokens=value)
        hook.on_step(1, {"weighted": 2.0}, batch_size=value)
        hook.log(0, {"weighted": 1.0}, weight=value)
        hook.writer.add_scalar("loss", value, 0)
        hook.writer.add_scalars("loss", {"a": value}, 0)
        hook.writer.add_histogram("loss", value, 0)
        hook.writer.add_histogram("loss", value, 0, bins=3)
        hook.log_hparams({"rate": value})
    assert curves(log_dir) == {"host": [(0, 2)]} and warned("device-side assert")


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_self_check_finds_a_ring_that_garbles_values(stream, monkeypatch, is_broken):
    real = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda it, *to, **how: Remote(it) if to == ("gpu",) else real(it, *to, **how)
    )
    monkeypatch.setattr(stand_in.Event, "elapsed_time", lambda first, second: 200.0)
    monkeypatch.setattr(self_check, "_HISTOGRAM_VALUES", 1000)
    if is_broken:
        monkeypatch.setattr(transfer.Slot, "result", lambda slot: torch.zeros(20))
    passed = {result.name: result.passed for result in self_check.check_gpu("gpu")}
    assert passed["Scalars"] == passed["Histograms"] == (not is_broken)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_env_gpu_exits_with_2_if_there_is_no_gpu():
    assert "sees no GPU" in command("env", "--gpu", code=2)
