"""`vissl-tb watch`: what it tells, once, and what it survives."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

import vissl_tb
from vissl_tb.testing import fake_job
from vissl_tb.watch import delivery
from vissl_tb.watch import watcher as watcher_module

from support.children import die, until_killed
from support.commands import command
from support.health import evaluate
from support.logs import event_files
from support.processes import wait_for
from support.receiver import receiver
from support.scheduler import fake_slurm


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "jobs").mkdir()
    return tmp_path / "jobs"


@pytest.fixture
def look(tmp_path, jobs, monkeypatch):
    """Look once, as a new watcher each time, and return the events that its command got."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def once(*options, code=0):
        (events := tmp_path / "events").write_text("")
        command(
            "watch",
            jobs,
            "--once",
            "--state",
            tmp_path / "state",
            "--command",
            f"cat > {events}",
            *options,
            code=code,
        )
        return [json.loads(line) for line in events.read_text().splitlines()]

    return once


def kinds(events):
    return sorted((event["run"].removeprefix("tb_logs/"), event["kind"]) for event in events)


def train(folder, job_id, start=0, ending="close", loss=1.0, alert=None):
    with suppress(ValueError), vissl_tb.TensorboardHook(folder, job_id=job_id, log_frequency=1) as hook:
        hook.on_start(start)
        for step in range(start, start + 5):
            hook.on_step(step, {"loss": loss})
        hook.writer.add_scalars("acc", {"val": 1.0}, start)
        if alert:
            hook.alert(alert)
        if ending == "kill":
            hook.flush()
            die()
        if ending == "raise":
            raise ValueError("@channel <!here> [click](http://x) $(touch oops)")


def test_the_first_look_tells_what_needs_attention_and_later_ones_what_is_new(jobs, look):
    train(jobs, "old", alert="long ago")
    train(jobs, "broken", ending="raise")
    (event,) = look()
    assert list(event) == ["run", "kind", "step", "ranks", "hosts", "message"]
    assert (event["run"], event["kind"], event["step"], event["ranks"]) == (
        "tb_logs/broken",
        "failed",
        4,
        [0],
    )
    assert look() == []
    train(jobs, "new", alert="have a look")
    train(jobs, "nan", loss=math.nan)
    train(jobs, "broken", ending="raise")
    assert kinds(look()) == [("broken", "failed"), ("nan", "diverged"), ("new", "finished"), ("new", "user")]
    assert look() == []


def test_a_killed_job_is_told_after_the_grace_time_unless_it_comes_back(jobs, look, started):
    look()
    for name in ("gone", "back"):
        until_killed(train, jobs / name, "job", 0, "kill")
    assert look() == []
    train(jobs / "back", "job", 3)
    assert kinds(look("--grace=0")) == [("back/tb_logs/job", "finished"), ("gone/tb_logs/job", "killed")]
    assert look("--grace=0") == []


@pytest.mark.parametrize("ending", ["kill", "raise"])
def test_a_crash_loop_is_one_event(tmp_path, jobs, look, monkeypatch, ending):
    def attempt(restart):
        with fake_job("slurm", 7, restart_count=restart):
            train(jobs, None, 0, ending)
        die()

    fake_slurm(tmp_path, monkeypatch, squeue="7|PENDING|N/A|BeginTime", sacct="")
    events = look()
    for restart in range(6):
        until_killed(attempt, restart)
        events += look("--grace=0")
    assert kinds(events) == [("7", "no_progress")]
    assert ("ValueError" in events[0]["message"]) == (ending == "raise")


def test_the_grace_time_begins_anew_with_each_attempt(tmp_path, jobs, look, monkeypatch):
    def attempt(restart):
        with fake_job("slurm", 7, restart_count=restart):
            train(jobs, None, 0, "kill")

    fake_slurm(tmp_path, monkeypatch, squeue="7|RUNNING|N/A|None", sacct="")
    look()
    for restart in range(2):  # no look happens to see it run or wait
        until_killed(attempt, restart)
        assert look("--grace=1") == []
        time.sleep(1.1)
    assert kinds(look("--grace=1")) == [("7", "killed")]


def test_many_failures_are_one_short_message_in_which_text_stays_text(tmp_path, jobs, look):
    train(jobs / "@all", "job", ending="raise")
    for number in range(199):
        shutil.copytree(jobs / "@all", jobs / f"trial {number}")
    with receiver() as hook:
        assert len(look("--notify", hook.url)) == 200
    (message,) = hook.messages
    assert message.startswith("200 jobs: 200 failed") and len(message) < 2500 and "rank 0 on " in message
    assert not any(text in message for text in ("@", "<!", "]("))
    for line in [line for line in message.splitlines() if line.startswith("vissl-tb why ")][:2]:
        pasted = subprocess.run(
            ["bash", "-c", line.replace("vissl-tb why", "ls")], capture_output=True, check=True
        )
        assert b"vissl_tb.index" in pasted.stdout


@pytest.mark.parametrize("status", [500, None])
def test_what_a_receiver_did_not_take_is_sent_again_to_it_alone(
    tmp_path, jobs, look, monkeypatch, caplog, status
):
    monkeypatch.setattr(delivery, "_TIMEOUT_SEC", 1)
    train(jobs, "job", ending="raise")
    with receiver() as hook:
        monkeypatch.setenv("VISSL_TB_NOTIFY", hook.url)
        hook.status = status
        assert len(look(code=1)) == 1 and "did not take 1 event" in caplog.text
        hook.status = 200
        assert look() == look() == [] and len(hook.messages) == 1
    assert "sesame" not in caplog.text + (tmp_path / "state").read_text()


def test_a_bad_url_is_refused_without_being_shown(jobs):
    refusal = command("watch", jobs, "--once", "--notify", "nonsense://sesame", code=2)
    assert "notify URL 1" in refusal and "sesame" not in refusal


def test_a_hung_or_damaged_log_is_told(tmp_path, jobs, look, monkeypatch, warned):
    monkeypatch.setattr(watcher_module, "_HUNG_AFTER_SEC", 0.5)
    for name in ("damaged", "other", "hung"):
        train(jobs, name, ending="raise")
    event_files(jobs / "tb_logs/damaged")[0].write_bytes(b"nonsense" * 10)
    (index := jobs / "tb_logs/hung/vissl_tb.index").unlink()
    os.mkfifo(index)  # opening it waits, as on a dead mount
    (tmp_path / "state").write_text("{")
    assert kinds(look()) == [("damaged", "damaged"), ("hung", "unreadable"), ("other", "failed")]
    assert len(warned("has not answered")) == len(warned("first look")) == 1 and warned("unreadable")
    os.close(os.open(index, os.O_WRONLY))
    index.unlink()
    assert kinds(look()) == [("hung", "failed")]


def test_unchanged_jobs_are_not_read_again_and_removed_ones_are_forgotten(tmp_path, jobs, look, monkeypatch):
    for name in ("kept", "removed"):
        train(jobs, name)
    look()
    shutil.rmtree(jobs / "tb_logs/removed")
    loaded = []
    monkeypatch.setattr(watcher_module, "load_run", lambda *arguments: loaded.append(arguments))
    assert look() == loaded == [] and "removed" not in (tmp_path / "state").read_text().replace(
        tmp_path.name, ""
    )


@pytest.mark.slow
def test_it_keeps_looking_without_torch_and_refuses_a_second_watcher(tmp_path, jobs, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    source = "import sys; sys.modules['torch'] = None; from vissl_tb.cli import main; main()"
    arguments = [sys.executable, "-c", source, "watch", jobs, "--every=0.05"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            wait_for(lambda: list(tmp_path.glob("home/vissl_tb/*.json")))
            assert "another watcher" in command("watch", jobs, "--once", code=2)
            train(jobs, "job")
            assert watcher.stdout.readline().startswith("tb_logs/job: finished")
        finally:
            watcher.kill()


@pytest.mark.slow
def test_healthy_jobs_that_look_odd_raise_nothing(tmp_path, jobs, look, monkeypatch):
    def attempt(restart):
        with fake_job("slurm", 7, restart_count=restart):
            hook = vissl_tb.TensorboardHook(jobs, log_frequency=1, stall_after_sec=1.5)
            hook.on_start(10 * restart)
        if not restart:
            evaluate(2)  # a slow start
        for step in range(10 * restart, 10 * restart + 13):
            time.sleep(0.5 * (step == 12))  # uneven steps
            overflow = math.inf if step % 5 == 2 else 1.0
            hook.on_step(step, {"loss": torch.tensor(1.0), "grad_norm": overflow, "AP/absent": math.nan})
            if step == 24:
                evaluate(2)  # a long validation
        hook.flush()
        time.sleep(0.2)
        die()

    fake_slurm(tmp_path, monkeypatch, squeue="7|PENDING|N/A|BeginTime", sacct="")
    look()
    for restart in range(5):
        until_killed(attempt, restart)
        assert look("--grace=0") == []
    (job,) = json.loads(command("runs", jobs, "--json", "--check"))
    assert (job["restarts"], job["alerts"]) == (4, [])


def test_a_test_message_goes_to_the_urls_of_a_file_and_says_why_it_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with receiver() as hook:
        (urls := tmp_path / "urls").write_text(f"\ufeff# the chat\r\n{hook.url}\r\n")
        assert command("watch", "--test", "--notify-file", urls).startswith("Sent to")
        hook.status = 404
        told = command("watch", "--test", "--notify-file", urls, code=1)
    assert len(hook.messages) == 1 and "404" in told and "sesame" not in told


def test_what_is_owed_goes_to_a_corrected_url(jobs, look):
    train(jobs, "job", ending="raise")
    with receiver() as wrong, receiver() as right:
        wrong.status = 404
        look("--notify", wrong.url, code=1)
        look("--notify", right.url)
        look("--notify", right.url)
    assert len(right.messages) == 1 and "failed" in right.messages[0]


def test_slurm_is_not_asked_again_about_a_known_end(tmp_path, jobs, look, monkeypatch):
    with fake_job("slurm", 7):
        until_killed(train, jobs, None, 0, "kill")
    calls = fake_slurm(tmp_path, monkeypatch, squeue="", sacct="7|OUT_OF_MEMORY|0:125|||5")
    assert kinds(look()) == [("7", "killed")] and look() == []
    (tmp_path / "bin/sacct.txt").write_text("")
    assert "ran out of memory" in command("why", jobs) and sorted(calls()) == ["sacct", "squeue"]


def test_a_folder_that_vanishes_under_a_running_job_is_told_once(tmp_path, jobs, look):
    with vissl_tb.TensorboardHook(jobs, job_id="running") as hook:
        hook.on_start(0)
        hook.flush()
        assert look() == []
        jobs.rename(tmp_path / "elsewhere")
        jobs.mkdir()  # as a mount point is left
        assert [kinds(look()), look()] == [[("jobs", "unreadable")], []]
        (tmp_path / "elsewhere").replace(jobs)
        assert look() == []


def test_a_watcher_that_fails_says_so(tmp_path, jobs, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    monkeypatch.setattr(watcher_module.Watcher, "look", full_disk)
    command("watch", jobs, "--state", tmp_path / "state", "--command", f"cat > {tmp_path}/sent", code=2)
    assert "The watcher has failed" in json.loads((tmp_path / "sent").read_text())["message"]


def test_a_folder_of_links_to_a_jobs_log_is_no_second_job(jobs, look):
    train(jobs, "job", ending="raise")
    (path,) = event_files(jobs / "tb_logs/job")
    (jobs / "script").mkdir()
    (jobs / "script" / path.name).symlink_to(path)
    assert [kinds(look()), look()] == [[("job", "failed")], []]
