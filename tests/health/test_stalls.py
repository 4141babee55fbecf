"""What counts as a sign of life, and how the time without one is booked."""

import os
import signal
import threading
import time

import pytest

import vissl_tb
from vissl_tb.log.read import attempts
from vissl_tb.log.write import event_log, record_writer

from support.children import Child, die, until_killed
from support.health import blamed, job_in
from support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("method", ["log", "add_scalar"])
def test_only_the_training_threads_calls_are_life(started, tmp_path, method):
    hook, ticks = started(stall_after_sec=1, log_system_every_sec=0.5), iter(range(10**6))

    def log_for(seconds, tag):
        for _ in range(int(10 * seconds)):
            time.sleep(0.1)
            step = next(ticks)
            hook.log(step, {tag: 1.0}) if method == "log" else hook.writer.add_scalar(tag, 1.0, step)

    hook.on_step(0)
    log_for(2, "evaluation")
    assert blamed(tmp_path) == []
    (thread := threading.Thread(target=log_for, args=(3.5, "memory"))).start()
    thread.join()
    hook.close()
    assert blamed(tmp_path) == [("stall", [])]


def test_a_frozen_process_is_stalled(tmp_path):
    def train():
        with vissl_tb.TensorboardHook(tmp_path, stall_after_sec=0.5) as hook:
            hook.on_start(0)
            for step in range(100):
                time.sleep(0.01)
                hook.on_step(step)
                (tmp_path / "running").touch() if step == 20 else None

    child = Child(train)
    wait_for((tmp_path / "running").exists, interval=0.005)
    os.kill(child.process.pid, signal.SIGSTOP)
    time.sleep(2)
    os.kill(child.process.pid, signal.SIGCONT)
    child.result()
    assert job_in(tmp_path)["seconds"]["stalled"] > 1.5


def test_quiet_time_before_a_kill_is_on_the_allocation(started, tmp_path):
    def train():
        attempts.BEAT_SEC = event_log.BEAT_SEC = record_writer.BEAT_SEC = 0.1
        vissl_tb.open_writer(tmp_path, start_step=0).add_scalar("loss", 1.0, 0)
        time.sleep(2)
        die()

    until_killed(train)
    assert sum(job_in(tmp_path)["seconds"].values()) > 1.5


def test_a_stall_that_goes_on_is_never_useful_time(tmp_path):
    def train():
        attempts.BEAT_SEC = event_log.BEAT_SEC = 0.1
        hook = vissl_tb.TensorboardHook(tmp_path, log_frequency=1, stall_after_sec=0.5)
        hook.on_start(0)
        for step in range(5):
            hook.on_step(step, {"loss": 1.0})
        time.sleep(4)
        die()

    until_killed(train)
    seconds = job_in(tmp_path)["seconds"]
    assert seconds["stalled"] > seconds["useful"]


def test_a_validation_after_a_save_is_no_checkpoint(started, tmp_path):
    with started() as hook:
        hook.on_step(0)
        hook.state_dict()
        hook.log(1, {"val/first": 1.0})
        time.sleep(1.5)
    assert job_in(tmp_path)["seconds"]["checkpoint"] < 1
