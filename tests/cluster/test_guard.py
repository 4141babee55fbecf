import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import submitit
import torch
from torch.utils.data import DataLoader

import vissl_tb
from vissl_tb import PreemptionGuard, TensorboardHook
from vissl_tb.cluster import slurm
from vissl_tb.log.read.index import load_index
from vissl_tb.testing import fake_job

from support import children
from support.children import Child, on_ranks
from support.health import job_in
from support.processes import wait_for


@pytest.mark.parametrize(
    ("signals", "requeues"), [(["SIGUSR2"], True), (["SIGTERM"], False), (["SIGUSR1", "SIGTERM"], False)]
)
@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, log_dir, signals, requeues):
    def main(rank):
        requeued = []
        with (
            pytest.raises(SystemExit) as leaving,
            PreemptionGuard(requeue=lambda: requeued.append(rank)) as guard,
            TensorboardHook(tmp_path) as hook,
        ):
            hook.on_start(0)
            for step in range(100):
                if (rank, step) == (2, 7):
                    signal.raise_signal(signal.Signals[signals[0]])
                if guard.should_stop():
                    break
            if rank == 1 and signals[1:]:  # a scancel during the checkpoint
                signal.raise_signal(signal.Signals[signals[1]])
        return step, leaving.value.code, requeued

    code = 128 + signal.Signals[signals[-1]]
    assert on_ranks(3, main) == [(7, code, [0] if requeues else []), (7, code, []), (7, code, [])]
    attempt = load_index(log_dir).overview.attempts[0]
    assert (attempt.ended, attempt.cause) == ("signalled", signals[0])


def test_with_no_signal_it_leaves_quietly_and_restores_the_handlers():
    before = signal.getsignal(signal.SIGTERM)
    with PreemptionGuard() as guard:
        assert not guard.should_stop()
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_signalled_job_cannot_exit_with_0():
    before = signal.getsignal(signal.SIGUSR2)
    with pytest.raises(SystemExit) as leaving, PreemptionGuard(requeue=False):
        signal.raise_signal(signal.SIGUSR2)
        raise SystemExit(0)
    assert (leaving.value.code, signal.getsignal(signal.SIGUSR2)) == (128 + signal.SIGUSR2, before)


def test_data_loader_workers_outlive_a_term_to_the_whole_job(tmp_path):
    def main():
        os.setpgid(0, 0)
        with pytest.raises(SystemExit), PreemptionGuard() as guard:
            batches = iter(DataLoader(range(20), num_workers=2, multiprocessing_context="fork"))
            seen = [next(batches), next(batches)]
            if (scheduler := os.fork()) == 0:  # the signal must not come from the workers' parent
                os.killpg(0, signal.SIGTERM)
                os._exit(0)
            os.waitpid(scheduler, 0)
            time.sleep(0.5)
            assert guard.should_stop()
            return_value = torch.cat([*seen, *batches]).tolist()
        return return_value

    assert Child(main).result() == list(range(20))


def test_under_submitit_used_directly_a_warning_requeues(tmp_path):
    def task():
        saved = tmp_path / "step"
        start = int(saved.read_text()) if saved.exists() else 0
        with PreemptionGuard() as guard:
            for step in range(start, 10):
                if step == 4:
                    signal.raise_signal(signal.SIGUSR2)
                if guard.should_stop():
                    saved.write_text(str(step + 1))
                    break
        return start

    assert submitit.LocalExecutor(tmp_path).submit(task).result() == 5


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Puts a script in its place, and gives the arguments of its calls."""

    def install(script):
        (tmp_path / "scontrol").write_text(
            f'#!/bin/sh\necho "$*" >> "$0.calls"; calls=$(wc -l < "$0.calls")\n{script}'
        )
        (tmp_path / "scontrol").chmod(0o755)
        return lambda: (tmp_path / "scontrol.calls").read_text().splitlines()

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_POLL_SEC", 0)
    return install


def exit_code_after(number, scheduler):
    with fake_job(scheduler, 7), pytest.raises(SystemExit) as leaving, PreemptionGuard() as guard:
        signal.raise_signal(number)
        assert guard.should_stop()
    return leaving.value.code


BUSY = "{ echo 'Socket timed out on send/recv operation' >&2; exit 1; }"


def test_a_requeue_is_asked_for_again_if_the_controller_is_busy(scontrol, monkeypatch):
    calls = scontrol(f"[ $calls = 3 ] || {BUSY}")
    monkeypatch.setenv("VISSL_TB_JOB_ID", "named")
    exit_code_after(signal.SIGUSR2, "slurm")
    assert calls() == ["requeue 7"] * 3


@pytest.mark.parametrize(
    ("version", "looks"), [("22.05.8", 3), ("23.11.4", 3), ("24.05.0", 0), ("25.05.1", 0)]
)
def test_only_an_old_slurms_grace_time_is_waited_out(scontrol, version, looks):
    answers = f"1) echo slurm-wlm {version};; 2) {BUSY};; 3) echo JobState=RUNNING PreemptTime=2026;;"
    calls = scontrol(f"case $calls in {answers} esac")
    exit_code_after(signal.SIGTERM, "slurm")
    assert calls() == ["--version", *["show job 7"] * looks]


@pytest.mark.parametrize(
    ("scheduler", "name", "code"),
    [
        ("flux", "SIGALRM", 142),
        ("grid_engine", "SIGUSR1", 99),
        ("grid_engine", "SIGUSR2", 140),
        ("lsf", "SIGINT", 130),
    ],
)
def test_each_schedulers_own_signals(scheduler, name, code, warned):
    assert Child(lambda: (exit_code_after(signal.Signals[name], scheduler), children.warnings)).result() == (
        code,
        [f"vissl_tb: stopping after {name}"],
    )


def test_a_users_resolver_says_the_same():
    def main():
        @vissl_tb.register_job_resolver(warning_signals=[signal.SIGXCPU], requeue=75)
        def own(env):
            return vissl_tb.Job("1", "own")

        return exit_code_after(signal.SIGXCPU, "slurm")

    assert Child(main).result() == 75


@pytest.mark.slow
def test_a_rank_that_exits_with_an_error_waits_for_no_other(tmp_path):
    def main(rank):
        with suppress(SystemExit), PreemptionGuard() as guard:
            guard.should_stop()
            if rank == 0:  # as if it were in a collective of the program's
                wait_for((tmp_path / "left").exists, 30)
            raise SystemExit(3)
        (tmp_path / "left").touch()
        return rank

    assert on_ranks(2, main) == [0, 1]


@pytest.mark.slow
def test_without_gloo_the_ranks_agree_through_the_store():
    def main(rank):
        def refuse(*arguments, **keywords):
            raise RuntimeError("gloo cannot connect")

        torch.distributed.get_backend_config, torch.distributed.new_group = lambda group: "cpu:nccl", refuse
        torch.distributed.all_gather = torch.distributed.all_reduce = refuse
        stops, requeued = [], []
        for _ in range(2):  # the second must not meet the first one's keys
            with pytest.raises(SystemExit), PreemptionGuard(requeue=lambda: requeued.append(rank)) as guard:
                for step in itertools.count():
                    time.sleep(0.002 * (rank + 1))  # so that the signal reaches the one that is behind
                    if (rank, step) == (2, 20):
                        signal.raise_signal(signal.SIGUSR2)
                    if guard.should_stop():
                        break
            stops.append(step)
        return stops, requeued

    stops, requeued = zip(*on_ranks(3, main), strict=True)
    assert stops[0] == stops[1] == stops[2] and min(stops[0]) >= 20
    assert requeued == ([0, 0], [], [])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_leaving_right_after_a_collective_does_not_hang():
    def main(rank):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # so that gloo's threads lag behind
        stops = []
        for _ in range(100):
            with PreemptionGuard() as guard:
                stops.append(guard.should_stop())
        return stops

    assert on_ranks(2, main) == [[False] * 100] * 2


@pytest.mark.parametrize("signal_at", [2, "after the loop"])
def test_a_job_that_has_done_its_last_step_finishes(tmp_path, signal_at):
    requeued = []
    with PreemptionGuard(requeue=lambda: requeued.append(1)) as guard, TensorboardHook(tmp_path) as hook:
        hook.on_start(0, max_steps=3)
        for step in range(3):
            if step == signal_at:
                signal.raise_signal(signal.SIGUSR1)
            hook.on_step(step, {"loss": 1.0})
            assert not guard.should_stop()
        signal.raise_signal(signal.SIGUSR1)
    assert (requeued, job_in(tmp_path)["state"]) == ([], "finished")

    with pytest.raises(SystemExit), PreemptionGuard(requeue=lambda: requeued.append(1)) as guard:
        assert guard.should_stop()  # a second training in this job has still been warned
    assert requeued == [1]


@pytest.mark.parametrize(
    ("shown", "calls"),
    [
        ("JobState=RUNNING PreemptTime=None", ["show job 7", "requeue 7"]),
        ("JobState=COMPLETING", ["show job 7", "--version"]),
    ],
)
def test_term_as_a_warning_requeues_unless_the_job_was_cancelled(scontrol, shown, calls):
    made = scontrol(f"echo {shown}")
    with fake_job("slurm", 7), pytest.raises(SystemExit), PreemptionGuard(requeue_on=[signal.SIGTERM]):
        signal.raise_signal(signal.SIGTERM)
    assert made() == calls


def test_off_the_main_thread_the_error_names_the_guard():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match=r"PreemptionGuard.*main thread"):
        pool.submit(PreemptionGuard().__enter__).result()


def end_a_helper(batch):
    helper = subprocess.Popen(["sleep", "30"])
    helper.terminate()
    return helper.wait(10)


def test_workers_and_their_programs_end_as_they_would_without_a_guard():
    def main():
        with PreemptionGuard():
            (helper,) = DataLoader(
                [0], num_workers=1, collate_fn=end_a_helper, multiprocessing_context="fork"
            )
            context = multiprocessing.get_context("fork")
            ready = context.Event()
            worker = context.Process(target=lambda: (ready.set(), time.sleep(30)))
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join(10)
        return helper, worker.exitcode

    assert Child(main).result() == (-signal.SIGTERM, -signal.SIGTERM)


def test_workers_from_before_the_guard_get_a_warning():
    def main():
        def start_workers():
            loader = DataLoader(
                range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
            )
            return loader, next(iter(loader))

        with PreemptionGuard():
            kept = [start_workers()]
        with PreemptionGuard():
            assert not children.warnings
        kept.append(start_workers())
        with PreemptionGuard():
            return children.warnings

    (warning,) = Child(main).result()
    assert "1 worker processes were started before" in warning


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_of_each_start_method_live_until_the_save(tmp_path, method):
    source = """
import os, signal, sys, time, torch, vissl_tb

if __name__ == "__main__":
    os.setsid()
    with vissl_tb.PreemptionGuard() as guard:
        loader = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=sys.argv[1])
        for number, _ in enumerate(loader):
            if number == 1:
                os.system("kill -TERM 0")  # as SLURM does, to every process of the job
                time.sleep(0.5)
            if number == 20 and guard.should_stop():
                print("saved")
                break
"""
    (tmp_path / "train.py").write_text(source)
    done = subprocess.run([sys.executable, tmp_path / "train.py", method], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("saved\n", 128 + signal.SIGTERM), done.stderr
