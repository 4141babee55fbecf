"""Each way to end, by each way to log, seen from the job's host and from another."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pytest

import vissl_tb
from vissl_tb.common.secrets import masked_command
from vissl_tb.injection import swap_variables
from vissl_tb.testing import fake_job

from support.children import Child, die, until_killed
from support.commands import command
from support.fork_server import FRAMEWORKS, run_together
from support.health import job_in
from support.processes import PROGRAMS
from support.scheduler import fake_slurm

STATES = {
    "with": "finished",
    "close": "finished",
    "early stopping": "finished",
    "inside an except": "finished",
    "raise in with": "failed",
    "raise with finally": "failed",
    "raise": "failed",
    "raise in a child": "failed",
    "raise under spawn": "failed",
    "no close": "finished",
    "sys.exit": "failed",
    "sys.exit with finally": "failed",
    "ctrl-c": "signalled",
    "guarded term": "signalled",
    "term": "killed",
    "kill": "killed",
}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["hook", "drop-in", "torch", "tensorboardX", "accelerate"])
def test_each_way_to_end(tmp_path, monkeypatch, way):
    variables = {**os.environ, **(swap_variables(None) if way in ("torch", "tensorboardX") else {})}
    environments = [{**variables, "ENDING": ending} for ending in STATES]
    run_together(FRAMEWORKS, [PROGRAMS / "ending_job.py", way, tmp_path], environments, tmp_path / "output")
    for host in (socket.gethostname(), "login"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert {ending: job_in(tmp_path / ending)["state"] for ending in STATES} == STATES
        for pulse in tmp_path.rglob("vissl_tb.pulse"):  # another host goes by its age
            os.utime(pulse, (time.time() - 100,) * 2)
    for ending in ("raise", "raise with finally", "raise under spawn"):
        assert 'raise ValueError("bad sample")' in command("why", tmp_path / ending)
        command("runs", tmp_path / ending, "--check", code=1)
    command("runs", tmp_path / "no close", "--check")


def test_an_error_before_on_start_fails_the_job_and_rewinds_nothing(started, tmp_path, log_dir):
    with started() as hook:
        hook.on_step(0, {"loss": 1.0})
    with pytest.raises(EOFError), vissl_tb.TensorboardHook(tmp_path):
        raise EOFError("a corrupt checkpoint")
    assert job_in(tmp_path)["state"] == "failed" and "a corrupt checkpoint" in command("why", tmp_path)
    assert vissl_tb.read_scalars(log_dir)["loss"] == [(0, 1)]


def test_a_signal_ends_with_its_guard(started, tmp_path):
    with pytest.raises(SystemExit), vissl_tb.PreemptionGuard(requeue=False), started(job_id="first"):
        signal.raise_signal(signal.SIGTERM)
    started(job_id="second").close()
    assert [job["state"] for job in json.loads(command("runs", tmp_path, "--json"))] == [
        "signalled",
        "finished",
    ]


NAN = math.nan


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize(
    ("tag", "values", "has_diverged", "alert_steps"),
    [
        ("train/Loss", [1, 1, NAN], True, [2]),
        ("loss", [1, math.inf, 1, 1, NAN, NAN], True, [1, 4]),
        ("loss", [1, math.inf, 1], False, [1]),
        ("grad_norm", [math.inf] * 4 + [1, math.inf, math.inf], False, []),
        ("grad_norm", [1, NAN, NAN, NAN], True, [1]),
        ("AP/rare", [NAN] * 5, False, []),
        ("AP/flickering", [1, NAN] * 4, False, [1]),
    ],
)
def test_values_that_are_not_finite(started, tmp_path, closes, tag, values, has_diverged, alert_steps):
    hook = started()
    for step, value in enumerate(values):
        hook.on_step(step, {tag: value})
    hook.close() if closes else hook.flush()
    assert job_in(tmp_path)["state"] == ("diverged" if has_diverged else "finished" if closes else "running")
    command("runs", tmp_path, "--check", code=int(has_diverged))
    hook.close()
    assert [alert["step"] for alert in job_in(tmp_path)["alerts"]] == alert_steps


def attempt(folder, start, steps=3, job_id="job", closes=False, rate=1, **options):
    hook = vissl_tb.TensorboardHook(folder, job_id=job_id, log_frequency=1)
    hook.log_hparams({"lr": rate})
    hook.on_start(start, **options)
    for step in range(start, start + steps):
        hook.on_step(step, {"loss": 1.0})
    hook.flush()
    hook.close() if closes else die()


def test_no_progress_is_raised_by_the_third_fruitless_attempt_and_clears(started, tmp_path):
    for start in (0, 2, 2, 2):
        until_killed(attempt, tmp_path, start)
        assert job_in(tmp_path)["alerts"] == []
    started(2, job_id="job").flush()
    job = job_in(tmp_path)
    assert (job["state"], [(it["kind"], it["step"]) for it in job["alerts"]]) == (
        "running",
        [("no_progress", 2)],
    )
    assert "no_progress" in command("runs", tmp_path, "--check", code=1)
    assert "keeps starting from the same step" in command("why", tmp_path).splitlines()[-1]
    started(4, job_id="job").flush()
    command("runs", tmp_path, "--check")


@pytest.mark.parametrize(("start", "rate", "code"), [(2, 2, 0), (0, 1, 0), (0, 2, 1)])
def test_a_job_that_a_later_one_has_resumed_or_redone_needs_no_attention(tmp_path, start, rate, code):
    until_killed(attempt, tmp_path, 0)
    attempt(tmp_path, start, job_id="later", closes=True, rate=rate)
    for folder in (tmp_path, tmp_path / "tb_logs" / "job"):
        command("runs", folder, "--check", code=code)


def test_a_finished_job_shows_all_its_steps_also_when_it_is_launched_again(tmp_path):
    attempt(tmp_path, 0, 150, closes=True, max_steps=150)
    attempt(tmp_path, 150, 0, job_id="later", closes=True, max_steps=150)
    assert [line.split()[1:3] for line in command("runs", tmp_path, "--jobs").splitlines()[1:]] == [
        ["150/150", "finished"]
    ] * 2


def test_steps_that_count_tokens_are_redone_as_steps(started, tmp_path):
    for first, last in ((0, 30), (20, 25)):
        with started(first * 4096) as hook:
            for step in range(first, last + 1):
                hook.on_step(step * 4096)
    assert job_in(tmp_path)["steps_redone"] == 11


def test_sub_runs_and_evaluations_leave_a_running_job_running(started, tmp_path, log_dir, monkeypatch):
    hook = started()
    hook.writer.add_scalars("acc", {"train": 0.9}, 0)
    hook.flush()
    Child(lambda: vissl_tb.open_writer(tmp_path, start_step=None).close()).result()
    for host in (socket.gethostname(), "login"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert [job["state"] for job in json.loads(command("runs", tmp_path, "--json", "--check"))] == [
            "running"
        ] * 2
        assert job_in(log_dir / "acc_train")["state"] == "running"


def test_a_step_of_the_hosts_clock_kills_no_job(started, tmp_path, monkeypatch):
    started().flush()
    monkeypatch.setattr("psutil.Process.create_time", lambda process: time.time() + 5)
    assert job_in(tmp_path)["state"] == "running"


def test_a_compact_copy_has_no_goodput(tmp_path):
    attempt(tmp_path / "job", 0, closes=True)
    command("compact", tmp_path / "job", tmp_path / "copy")
    assert job_in(tmp_path / "copy")["goodput"] is None


def slurm_attempt(folder, job_id, **options):
    with fake_job("slurm", job_id):
        attempt(folder, 0, job_id=None, **options)


@pytest.mark.parametrize(
    ("queue", "accounting", "state", "code", "text"),
    [
        ("", "7|OUT_OF_MEMORY|0:125|||5", "killed", 1, "ran out of memory"),
        ("", "7|FAILED|1:0|||5\n7.0|OUT_OF_MEMORY|0:125|||", "killed", 1, "Ask for more memory"),
        ("", "7|TIMEOUT|0:0|||5", "killed", 1, "reached its time limit"),
        ("", "7|NODE_FAIL|0:0|||5", "killed", 1, "a node failed"),
        ("", "7|FAILED|3:0|||5", "killed", 1, "exit code 3"),
        ("", "7|CANCELLED by 5|0:0|||5", "stopped", 0, "Its owner has cancelled it"),
        ("", "7|CANCELLED by 0|0:0|||5", "killed", 1, "someone other than its owner"),
        ("", "7|CANCELLED by 5|0:0|1|2|5", "killed", 1, "was killed"),  # another job, long ago
        ("7|TIMEOUT|1|TimeLimit", "", "killed", 1, "reached its time limit"),
        ("7|PENDING|N/A|BeginTime", "7|PREEMPTED|0:0|||5", "queued", 0, "is queued"),
        ("7|RUNNING|99999999999|None", "", "queued", 0, "is queued"),
        ("7|RUNNING|1|None", "", "killed", 1, "was killed"),
    ],
)
def test_what_slurm_knows(tmp_path, monkeypatch, queue, accounting, state, code, text):
    until_killed(slurm_attempt, tmp_path, 7)
    calls = fake_slurm(tmp_path, monkeypatch, squeue=queue, sacct=accounting)
    assert json.loads(command("runs", tmp_path, "--json", "--check", code=code))[0]["state"] == state
    assert sorted(calls()) == ["sacct", "squeue"]
    monkeypatch.chdir(tmp_path)
    assert text in command("why", 7)


@pytest.mark.slow
def test_a_launched_job_exists_before_it_opens_its_log(tmp_path):
    def crash(cfg):
        print("error: unrecognized arguments: --oops", file=sys.stderr)
        os._exit(2)

    cfg = {"CHECKPOINT": {"DIR": str(tmp_path)}, "HOOKS": {"TENSORBOARD_SETUP": {"USE_TENSORBOARD": True}}}
    job = vissl_tb.launch(crash, cfg)
    assert job_in(tmp_path)["state"] == "queued"
    job.wait()
    assert job_in(tmp_path)["state"] == "failed"
    assert "unrecognized arguments: --oops" in command("why", tmp_path)


@pytest.mark.slow
def test_why_shows_the_commit_the_command_and_what_changed(tmp_path):
    git = partial(subprocess.run, cwd=tmp_path, check=True, capture_output=True, text=True)
    source = "import vissl_tb; vissl_tb.open_writer('.', start_step=0).close()"
    git(["git", "init"])
    for number in (1, 2):
        git(
            ["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", str(number)]
        )
        with (tmp_path / "errors").open("w") as errors:
            arguments = [sys.executable, "-c", source, "--hf-token", "sesame", f"--lr={number}"]
            subprocess.run(arguments, cwd=tmp_path, stderr=errors, check=True)
    told, commit = command("why", tmp_path), git(["git", "rev-parse", "HEAD"]).stdout.strip()
    assert f"Commit changed to: {commit}" in told and "--lr=2" in told.partition("Command changed to")[2]
    assert told.count(f"Stderr: {tmp_path / 'errors'}") == 1
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.glob("tb_logs/*/*"))


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "sesame"],
        ["--wandb_api_key=sesame"],
        ["db.password=open sesame"],
        ["https://user:sesame@host/path"],
        ["https://host/path?sig=sesame"],
        ["--header", "Authorization: Bearer sesame"],
        ["--config", '{"secret": "sesame"}'],
        ["hf_sesamesesamesesame"],
    ],
)
def test_secrets_are_masked(words):
    masked = masked_command(["train.py", "--max-tokens", "512", "--tokenizer=gpt2", *words])
    assert "sesame" not in masked and masked.startswith("train.py --max-tokens 512 --tokenizer=gpt2 ")


def test_why_splits_the_steps_time_by_section(started, tmp_path, monkeypatch):
    clock = [time.time()]
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    with started() as hook:
        for step in range(10):
            with hook.section("data"):
                clock[0] += 8
            clock[0] += 1
            hook.on_step(step)
        with hook.section("test"):
            clock[0] += 10
    rows = [line.split() for line in command("why", tmp_path).splitlines()]
    assert ["data", "80", "s", "80%"] in rows and ["test", "10", "s", "10%"] in rows
