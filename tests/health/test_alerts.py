"""Each alert names the right rank, of 3 real ones."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from vissl_tb import TensorboardHook, read_scalars
from vissl_tb.health.monitor import HealthMonitor

from support import children
from support.boards import boards
from support.children import on_ranks
from support.commands import command
from support.health import blamed, job_in, train
from support.logs import event_files
from support.processes import wait_for
from support.stand_in import Remote


def run(folder, fault, codes=None, timeout_sec_of_group=100, **options):
    def main(rank):
        socket.gethostname = lambda: f"node{rank}"
        with contextlib.suppress(MemoryError, RuntimeError):
            train(folder, fault, **options)
        return children.warnings

    return on_ranks(3, main, codes, timeout_sec=timeout_sec_of_group)


@pytest.mark.slow
def test_a_slow_loader(tmp_path, log_dir):
    (warning,), *_ = run(tmp_path, "slow", steps=70, log_frequency=2)
    assert "'data' is slow on rank 1 on node1" in warning
    assert blamed(tmp_path) == [("slow", [1])]
    found = {tag: curve[-1][1] for tag, curve in read_scalars(log_dir).items()}
    assert (
        found["Speed/data_slowest_rank"] == 1
        and found["Speed/data_ms"] < 100 <= found["Speed/data_slowest_ms"]
    )


@pytest.mark.slow
def test_a_hang_is_named_while_it_lasts(tmp_path, log_dir):
    job = threading.Thread(target=run, args=(tmp_path, "hang"))
    job.start()
    try:
        wait_for(lambda: event_files(log_dir) and job_in(tmp_path)["state"] == "stalled")
        assert blamed(tmp_path) == [("stall", [1])]
        told = command("why", tmp_path)
        assert "stuck_in_the_loader" in told and "ranks 0, 2 on node0, node2, after step 12" in told
        command("runs", tmp_path, "--check", code=1)
    finally:
        (tmp_path / "go").touch()
        job.join()
    summary = job_in(tmp_path)
    assert (summary["state"], len(summary["alerts"])) == ("finished", 1) and summary["seconds"][
        "stalled"
    ] >= 4


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "kind"), [(None, "stall"), (1000, "failure")])
def test_a_hang_that_runs_into_the_groups_timeout(tmp_path, log_dir, limit, kind):
    options = {"timeout_sec_of_group": 8, "stall_after_sec": limit, "timeout_sec": 3}
    job = threading.Thread(target=run, args=(tmp_path, "hang"), kwargs=options)
    job.start()
    try:
        wait_for(lambda: event_files(log_dir) and job_in(tmp_path)["attempts"][0]["cause"])
    finally:
        (tmp_path / "go").touch()
        job.join()
    summary = job_in(tmp_path)
    assert (summary["state"], blamed(tmp_path)) == ("failed", [(kind, [1])])
    assert summary["seconds"]["stalled"] > 6 and "stuck_in_the_loader" in command("why", tmp_path)


@pytest.mark.slow
def test_a_rank_that_the_launcher_ends_afterwards_is_not_blamed(tmp_path):
    def main(rank):
        with contextlib.suppress(RuntimeError), TensorboardHook(tmp_path) as hook:
            hook.on_start(0)
            hook.flush()
            (tmp_path / f"pid-{rank}").write_text(str(os.getpid()))
            torch.distributed.barrier()
            if rank:  # rank 2 falls silent too, but still exists however late rank 0 looks
                time.sleep(0.5)
                signal.raise_signal(signal.SIGKILL if rank == 1 else signal.SIGSTOP)
            torch.distributed.recv(torch.ones(1), 1)
        for number in (signal.SIGTERM, signal.SIGCONT):
            os.kill(int((tmp_path / "pid-2").read_text()), number)

    on_ranks(3, main, [0, -signal.SIGKILL, -signal.SIGTERM])
    assert blamed(tmp_path) == [("failure", [1])]


@pytest.mark.slow
def test_hosts_that_keep_failing_are_named(tmp_path):
    for name, fault in (("a", "exception"), ("b", "kill"), ("c", "shared bug"), ("d", "shared bug")):
        run(tmp_path / name, fault, [0, -signal.SIGKILL * (fault == "kill"), 0], steps=15)
    lines = command("runs", tmp_path, "--hosts").splitlines()
    assert (lines[1].split(), lines[2], lines[-1]) == (
        ["node1", "2", "2", "failure", "x2"],
        "",
        "--exclude=node1",
    )


@pytest.mark.slow
def test_a_users_alert_from_any_rank(tmp_path):
    def main(rank):
        with TensorboardHook(tmp_path) as hook:
            hook.on_start(0)
            for step in range(50):
                hook.on_step(step)
                if rank and step >= 7:
                    hook.alert("the data has run out")

    on_ranks(2, main)
    (alert,) = job_in(tmp_path)["alerts"]
    assert [alert[key] for key in ("kind", "step", "ranks", "message")] == [
        "user",
        7,
        [1],
        "the data has run out",
    ]


@pytest.mark.slow
def test_a_nan_at_a_step_that_is_not_logged(tmp_path):
    run(tmp_path, "nan")
    (alert,) = job_in(tmp_path)["alerts"]
    assert [alert[name] for name in ("kind", "step", "ranks", "hosts")] == ["non_finite", 13, [1], ["node1"]]


@pytest.mark.slow
def test_an_exception_outlives_a_rewind_and_stays_text(tmp_path, started):
    run(tmp_path, "exception")
    assert (job_in(tmp_path)["state"], blamed(tmp_path)) == ("failed", [("failure", [1])])
    started(5).close()
    told = command("why", tmp_path)
    assert "rank 1 on node1 raised MemoryError" in told and "in train" in told and "\x1b" not in told
    with boards(tmp_path) as servers:
        for board in servers:
            ((_, text),) = wait_for(lambda board=board: board.texts("tb_logs/local", "Job/alerts"))
            assert text.count("**memory**") >= 2 and "&lt;b&gt;" in text


@pytest.mark.parametrize(
    ("fault", "code", "text"), [("kill", -signal.SIGKILL, "went silent"), ("return", 0, "left the job early")]
)
@pytest.mark.slow
def test_a_rank_that_the_others_miss(tmp_path, fault, code, text):
    run(tmp_path, fault, [0, code, 0])
    (alert,) = job_in(tmp_path)["alerts"]
    assert (alert["kind"], alert["ranks"]) == ("failure", [1]) and f"node1 {text}" in alert["message"]


@pytest.mark.slow
def test_a_launchers_term_waits_until_the_killed_rank_is_named(tmp_path):
    def main(rank):
        leave = HealthMonitor.leave
        HealthMonitor.leave = lambda *arguments: (signal.raise_signal(signal.SIGTERM), leave(*arguments))
        train(tmp_path, "kill")

    on_ranks(2, main, [-signal.SIGTERM, -signal.SIGKILL])
    assert blamed(tmp_path) == [("failure", [1])]


@pytest.mark.slow
def test_a_healthy_job_with_a_long_evaluation_has_no_alert(tmp_path, log_dir):
    assert run(tmp_path, "evaluation", log_system_every_sec=0.3, steps=100) == [[]] * 3
    assert blamed(tmp_path) == []
    found = read_scalars(log_dir)
    assert (
        0 < found["System/Host_memory_percent_mean"][0][1] <= found["System/Host_memory_percent_worst"][0][1]
    )
    assert len(event_files(log_dir)) == 1


@pytest.mark.parametrize(
    ("scale", "rate", "alerts"), [(1.005, 1, []), (1.02, 1, [("replay", [])]), (2, 2, [])]
)
def test_a_resume_that_does_not_replay_its_steps(tmp_path, scale, rate, alerts):
    for start, factor, lr in ((0, 1, 1), (13, scale, rate)):
        with TensorboardHook(tmp_path) as hook:
            hook.log_hparams({"lr": lr})
            hook.on_start(start)
            for step in range(start, 35):
                hook.on_step(step, {"loss": factor * step})
    assert blamed(tmp_path) == alerts


def test_on_a_gpu(stream, started, tmp_path, log_dir, monkeypatch):
    def unsupported(gpu):
        asked.append(gpu)
        raise OSError

    asked = []
    nvml = SimpleNamespace(
        nvmlInit=bool, nvmlDeviceGetHandleByUUID=str, nvmlDeviceGetUtilizationRates=unsupported
    )
    nvml.nvmlDeviceGetPowerUsage = lambda gpu: 300_000
    nvml.nvmlDeviceGetCurrentClocksThrottleReasons = lambda gpu: 0x4  # at its power cap, as when it is busy
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    with started(log_frequency=2, log_system_every_sec=0.1) as hook:
        stream.is_held = True
        for step in range(16):
            for name, seconds in (("forward", 0.01), ("forward", 0.01), ("backward", 0.04)):
                with hook.section(name):
                    stream.work_for(seconds)
            hook.on_step(step, {"loss": Remote(torch.tensor(1.0) / (step != 3))})
            stream.run()
            time.sleep(0.1)
    found = read_scalars(log_dir)
    assert {value for _, value in found["System/GPU_throttled_worst"]} == {0}
    assert found["Speed/forward_ms"] == [(step, pytest.approx(20)) for step in range(0, 16, 2)]
    assert {value for _, value in found["System/GPU_power_W_worst"]} == {300} and asked == ["GPU-1"]
    job = job_in(tmp_path)
    assert [alert["step"] for alert in job["alerts"]] == [3] and job["gpu_hours"] > 0 and not stream.waiters
