"""`runs` and `why`: states, liveness and the time account."""

import json
import math
import os
import shutil
import socket
import time

import pytest
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from vissl_tb.analysis.jobs import first_exit_in
from vissl_tb.log.format.notes import TimeSpentNote
from vissl_tb.log.read.attempts import AttemptInfo, account_time
from vissl_tb.testing import fake_job

from support.commands import command
from support.health import job_in
from support.processes import ROOT


def test_jobs_are_told_apart(started, tmp_path):
    for name, loss in (("running", 0.25), ("diverged", math.nan), ("finished", 1), ("stopped", 1)):
        hook = started(job_id=name, max_steps=10 if name == "finished" else 10_000)
        for step in range(10):
            hook.on_step(step, {"loss": loss})
        hook.close() if loss == 1 else hook.flush()
    with pytest.raises(KeyError), started(job_id="failed"):
        raise KeyError
    started(None, job_id="stopped").close()  # an evaluation
    jobs = json.loads(command("runs", tmp_path, "--json", "--metric=loss"))
    assert [job["run"] for job in jobs] == [f"tb_logs/{job['state']}" for job in jobs] and len(jobs) == 5
    assert [job["metrics"]["loss"] for job in jobs] == ["nan", None, 1, 0.25, 1]
    lines = command("runs", tmp_path, "--metric=loss", "--check", code=1).splitlines()
    assert (
        lines[4].split()[1:3] == ["9/10000", "running"] and "0.25" in lines[4] and max(map(len, lines)) <= 100
    )
    command("runs", tmp_path / "tb_logs" / "running", "--check")


def test_the_scheduler_is_asked_once_which_jobs_it_holds(started, tmp_path, monkeypatch):
    for job_id in (1, 2):
        with fake_job("slurm", job_id), pytest.raises(KeyboardInterrupt), started():
            raise KeyboardInterrupt
    (tmp_path / "squeue").write_text('#!/bin/sh\necho >> "$0.calls"; echo 2')
    (tmp_path / "squeue").chmod(0o755)
    for path, states in ((tmp_path, ["signalled", "queued"]), ("/nowhere", ["signalled"] * 2)):
        monkeypatch.setenv("PATH", str(path))
        assert [job["state"] for job in json.loads(command("runs", tmp_path, "--json"))] == states
    assert (tmp_path / "squeue.calls").read_text() == "\n"


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_another_host_sees_liveness_whatever_its_clock_says(started, tmp_path, log_dir, monkeypatch, skew):
    started().flush()
    now = time.time
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    monkeypatch.setattr(time, "time", lambda: now() + skew)
    assert job_in(tmp_path)["state"] == "running"
    os.utime(log_dir / "vissl_tb.pulse", (now() - 100,) * 2)
    assert job_in(tmp_path)["state"] == "killed"


def test_the_time_account():
    def attempt(since, start_step, last_step, **spent):
        first = since + 30  # 20 s until `on_start`, 9 s of compiling, and the first step
        last_write = first + last_step - start_step + sum(spent.values())
        steps = {"start_step": start_step, "first_step": start_step, "last_step": last_step}
        times = {
            "startup_began_at": since,
            "started": since + 20,
            "first_write": first,
            "last_write": last_write,
        }
        return AttemptInfo(**steps, **times, world_size=36, time_spent=TimeSpentNote(**spent, uses_gpu=True))

    assert account_time([attempt(0, 0, 29)]).goodput == pytest.approx(30 / 59)
    history = account_time([attempt(0, 0, 149, checkpoint_sec=7, stalled_sec=14), attempt(1000, 100, 199)])
    expected = {"useful": 200, "redone": 50, "startup": 58, "checkpoint": 7, "stalled": 14, "queued": 800}
    assert (vars(history.seconds), history.gpu_hours) == (pytest.approx(expected), pytest.approx(3.29))


def test_a_checkpoint_lasts_from_state_dict_until_the_next_step_begins(started, tmp_path, monkeypatch):
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    with started() as hook:
        for step in range(10):
            clock[0] += 2
            hook.on_step(step)
            if step % 5 == 4:
                hook.state_dict()
                clock[0] += 30
    seconds = job_in(tmp_path)["seconds"]
    assert (seconds["checkpoint"], seconds["useful"]) == pytest.approx((60, 20))


def test_tokens_as_the_step(started, tmp_path, log_dir, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for frequency in (10, 1):
        with started(log_frequency=frequency, max_steps=100 * 4096) as hook:
            for step in range(1, 101):
                clock[0] += 1
                hook.on_step(step * 4096)
    assert vissl_tb.read_scalars(log_dir)["Speed/ETA_hours"][27][1] == pytest.approx(72 / 3600, rel=1e-3)


def test_other_writers_logs_and_those_of_format_1(tmp_path):
    for number in range(2):
        with SummaryWriter(tmp_path / "stock", filename_suffix=str(number)) as writer:
            writer.add_text("note", "text", 5)
    job = job_in(tmp_path / "stock")
    assert (job["state"], job["steps_redone"], job["goodput"]) == ("unknown", None, None)
    assert "does not tell" in command("why", tmp_path / "stock")
    told = command("why", shutil.copytree(ROOT / "tests" / "data" / "format_1", tmp_path / "old"))
    assert "Attempt 2" in told and "Redone steps" in told


@pytest.mark.parametrize(
    ("before", "ending", "rank"),
    [
        ("", "Segmentation fault", "1"),
        ("", "Terminated", None),
        (
            "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2027-01-01T05:51:35 DUE TO PREEMPTION ***",
            "Killed",
            None,
        ),
    ],
)
def test_a_rank_that_slurm_has_ended_is_no_culprit(before, ending, rank):
    first = first_exit_in([before, f"srun: error: b: task 1: {ending}", "srun: Terminating StepId=7.0"])
    assert (first and first["rank"]) == rank
