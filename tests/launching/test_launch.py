"""Launches through submitit's local executor, and the batch script for SLURM."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
from torch.utils.data import DataLoader

import vissl_tb
from vissl_tb.cluster.environment import changed_environment
from vissl_tb.cluster.task import choose_devices
from vissl_tb.launching.submit import job_environment
from vissl_tb.testing import fake_job

from support.commands import command
from support.logs import curves
from support.processes import PROGRAMS, cli, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(
        "ENTRYPOINT: jobs:greet\nMODE: ''\nDISTRIBUTED: {NUM_PROC_PER_NODE: 2}\n"
        "HOOKS: {TENSORBOARD_SETUP: {USE_TENSORBOARD: true}}"
    )
    return "job.yaml"


def survivors(folder):
    pids = [int(pid) for path in folder.glob("pids-*") for pid in path.read_text().split()]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def test_a_local_launch_streams_rank_0(config, tmp_path):
    shown = cli("launch", config).stdout
    job_id = shown.split()[2]
    assert f"Log directory: {tmp_path / 'tb_logs' / job_id}\n" in shown
    assert shown.endswith(f"rank 0 of 2\nJob {job_id} completed\n")
    assert "rank 1 of" not in shown


def test_the_failing_ranks_traceback_is_shown_and_the_others_are_ended(config, tmp_path):
    error = cli("launch", config, "MODE=raise", code=1).stderr
    assert "rank 1 raised" in error and "KeyError: 'the culprit'" in error
    assert not survivors(tmp_path)


def test_a_killed_rank_is_blamed_and_not_its_victim(config):
    assert "rank 1 exited or was killed" in cli("launch", config, "MODE=die", code=1).stderr


@pytest.mark.parametrize(
    "send", [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)]
)
def test_ctrl_c_leaves_no_process(config, tmp_path, send):
    launching = subprocess.Popen(
        [sys.executable, "-m", "vissl_tb", "launch", config, "MODE=sleep"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for(lambda: sum(bool(path.read_text()) for path in tmp_path.glob("pids-*")) == 2)
    wait_for(lambda: len(survivors(tmp_path)) == 6)
    with pytest.raises(subprocess.TimeoutExpired):
        launching.wait(1)
    send(launching.pid)
    assert b"Traceback" not in launching.communicate(timeout=60)[1]
    assert launching.returncode == 1
    assert not survivors(tmp_path)


def test_launch_gives_each_rank_a_group_and_none_of_the_parents_ranks(config, tmp_path, monkeypatch):
    def train(cfg):
        with vissl_tb.TensorboardHook.from_config(cfg) as hook:
            hook.on_start(0)
            hook.log(0, {"ranks": 1}, reduce="sum")
        return vissl_tb.detect_ranks()[:3], os.getenv("OMPI_COMM_WORLD_RANK")

    with fake_job("slurm", 55, rank=3, world_size=4):
        monkeypatch.setenv("RANK", "3")
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
        job = vissl_tb.launch(train, vissl_tb.load_config(config))
        assert os.environ["RANK"] == "3"
        assert not [name for name in job_environment(to_slurm=True) if name.startswith("SLURM_")]
    assert job.results() == [((0, 2, 0), None), ((1, 2, 1), None)]
    assert curves(tmp_path / "tb_logs" / "55") == {"ranks": [(0, 2)]}


@pytest.mark.parametrize("ending", [OSError("no room"), SystemExit(3)])
def test_a_rank_that_fails_after_the_log_is_closed_fails_the_job(config, tmp_path, ending):
    def train(cfg):
        with vissl_tb.TensorboardHook.from_config(cfg) as hook:
            hook.on_start(0, max_steps=1)
            hook.on_step(0, {"loss": 1.0})
        while vissl_tb.detect_ranks().rank:
            time.sleep(0.05)
            if (tmp_path / "fail").exists():
                raise ending

    def told():
        return command("watch", tmp_path, "--once", "--grace=0", "--state", tmp_path / "state")

    job = vissl_tb.launch(train, vissl_tb.load_config(config))
    wait_for(job.task(0).paths.result_pickle.exists, 200)
    wait_for(lambda: json.loads(command("runs", tmp_path, "--json"))[0]["state"] == "finished")
    assert "failed" not in told()
    (tmp_path / "fail").touch()
    wait_for(lambda: json.loads(command("runs", tmp_path, "--json"))[0]["state"] == "failed")
    assert "has failed" in told()


def test_max_requeues_ends_a_job_that_always_times_out(config, tmp_path):
    def train(cfg):
        with (tmp_path / "attempts").open("a") as attempts, vissl_tb.PreemptionGuard():
            attempts.write(".")
            signal.raise_signal(signal.SIGUSR2)

    cfg = vissl_tb.load_config(config, ["SLURM.MAX_REQUEUES=1", "DISTRIBUTED.NUM_PROC_PER_NODE=1"])
    wait_for(vissl_tb.launch(train, cfg).done, 200)
    assert (tmp_path / "attempts").read_text() == ".."


def test_a_dry_run_prints_a_script_in_which_text_stays_text(config, tmp_path):
    comment = "it's $(touch x) `y` #1"
    overrides = [
        "USE_SLURM=true",
        f"COMMENT={comment}",
        "TIME_HOURS=1.5",
        "MEM_GB=0.5",
        "SETUP=[module load cuda]",
    ]
    arguments = [*(f"SLURM.{it}" for it in overrides), "DISTRIBUTED.BACKEND=nccl", "CHECKPOINT.DIR=a b;c"]
    lines = cli("launch", config, "--dry-run", *arguments, env={"PATH": ""}).stdout.splitlines()
    options = {shlex.split(line[8:])[0] for line in lines if line.startswith("#SBATCH")}
    assert options >= {f"--comment={comment}", "--time=90", "--mem=512MB", "--gpus-per-node=2", "--requeue"}
    assert "module load cuda" in lines
    assert shlex.split(next(it for it in lines if it.startswith("srun")))[-1] == str(
        tmp_path / "a b;c" / "submitit"
    )
    assert os.listdir(tmp_path) == [config]


@pytest.mark.parametrize(
    ("override", "text"),
    [
        ("SLURM.USE_SLURM=true", "no sbatch"),
        ("DISTRIBUTED.NUM_NODES=2", "NUM_NODES"),
        ("ENTRYPOINT=nowhere.train:main", "nowhere.train"),
        ("ENTRYPOINT=", "ENTRYPOINT is not set"),
    ],
)
def test_what_cannot_run_is_refused_before_submission(config, tmp_path, override, text):
    (line,) = cli("launch", config, override, code=2, env={"PATH": ""}).stderr.splitlines()
    assert text in line
    assert os.listdir(tmp_path) == [config]


@pytest.mark.parametrize("name", ["SIGUSR2", "SIGTERM"])
def test_workers_that_were_forked_before_the_guard_leave_a_signal_to_the_trainer(config, tmp_path, name):
    def train(cfg):
        batches = iter(DataLoader(range(20), num_workers=2, multiprocessing_context="fork"))
        seen = [next(batches), next(batches)]
        with vissl_tb.PreemptionGuard(requeue=False) as guard:
            pids = [os.getpid(), *(worker.pid for worker in batches._workers)]
            subprocess.run(["sh", "-c", f"kill -{name[3:]} {' '.join(map(str, pids))}; sleep 1"])
            (tmp_path / "seen").write_text(f"{guard.should_stop()} {len([*seen, *batches])}")

    job = vissl_tb.launch(train, vissl_tb.load_config(config, ["DISTRIBUTED.NUM_PROC_PER_NODE=1"]))
    wait_for(job.done, 200)
    assert (tmp_path / "seen").read_text() == "True 20"
    assert not list(tmp_path.rglob("*_requeues"))


@pytest.mark.parametrize(
    ("variables", "visible", "chosen"),
    [
        ({}, 4, ("nccl", 3)),
        ({}, 1, ("gloo", 3)),
        ({"SLURM_GPUS_PER_TASK": "1"}, 1, ("nccl", 0)),
        ({"SLURM_GPUS_PER_TASK": "1"}, 4, ("nccl", 3)),
    ],
)
def test_a_rank_that_sees_only_its_own_gpu_uses_it(variables, visible, chosen):
    with changed_environment(variables):
        assert choose_devices("auto", visible, local_rank=3, per_node=4) == chosen
