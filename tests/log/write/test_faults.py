"""Storage that fails, hangs or is slow, and programs that end or fork at bad times."""

import errno
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import tracemalloc

import psutil
import pytest
import torch

import vissl_tb
from vissl_tb import TensorboardHook
from vissl_tb.common import worker
from vissl_tb.common.records import Scalars
from vissl_tb.log.read import attempts
from vissl_tb.probes.runner import ProbeRunner

from support import children
from support.children import Child, die, until_killed
from support.health import job_in
from support.internals import impatient, put_record
from support.logs import accumulator, csv_curve, curves, event_files, raw_points
from support.processes import forked_python, wait_for
from support.ramps import log_ramp, ramp


class Fault:
    """Replaces a function of `os` for the library's threads, while `active`."""

    def __init__(self, monkeypatch, name, replacement):
        self.active, self.calls = False, 0
        real = getattr(os, name)

        def function(*arguments, **keywords):
            if self.active and threading.current_thread().name == "vissl_tb event log":
                self.calls += 1
                return replacement(real, *arguments, **keywords)
            return real(*arguments, **keywords)

        monkeypatch.setattr(os, name, function)


@pytest.mark.parametrize("code", ["EIO", "EDQUOT", "ENOSPC", "ESTALE"])
@pytest.mark.parametrize(
    "operation", ["open", "write", "partial write", "garbled write", "fsync", "lossy fsync"]
)
def test_an_error_costs_one_warning_and_every_point_arrives_once(
    started, log_dir, monkeypatch, warned, code, operation
):
    def fail(real, first, *others):
        if fault.calls == 1 and operation in ("partial write", "garbled write"):
            real(first, bytes(others[0][:70]) + (b"junk" if operation == "garbled write" else b""))
        if fault.calls == 1 and operation == "lossy fsync":  # as on NFS, where writes fail late
            os.ftruncate(first, os.fstat(first).st_size - 60)
        raise OSError(getattr(errno, code), code)

    fault = Fault(monkeypatch, operation.split()[-1], fail)
    fault.active = operation == "open"
    with started(timeout_sec=30, csv=True) as hook:
        log_ramp(hook, 0, 10)
        with impatient(hook, 0.2 if fault.active else 30):
            hook.flush()
        fault.active = True
        log_ramp(hook, 10, 20)
        with impatient(hook, 0.2):
            wait_for(lambda: hook.flush() or fault.calls > 2)
        log_ramp(hook, 20, 30)
        fault.active = False
    assert raw_points(log_dir, "loss") == csv_curve(log_dir, "loss") == ramp(30)
    assert len(warned("cannot write")) == len(warned(code)) == 1
    assert len(event_files(log_dir)) == (2 if operation == "garbled write" else 1)
    with started(25) as hook:
        log_ramp(hook, 25, 40)
    assert curves(log_dir) == {"loss": ramp(40)}


def test_a_real_file_size_limit(tmp_path, log_dir):
    def main():
        with TensorboardHook(tmp_path, csv=True, timeout_sec=30) as hook:
            hook.on_start(0)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1001, resource.RLIM_INFINITY))
            log_ramp(hook, 0, 200)
            with impatient(hook, 2):
                hook.flush()
            assert event_files(log_dir)[0].stat().st_size == 1001
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return children.warnings

    (warning,) = Child(main).result()
    assert "File too large" in warning
    assert raw_points(log_dir, "loss") == csv_curve(log_dir, "loss") == ramp(200)


def test_a_ctrl_c_during_close_still_closes_the_log(started, log_dir, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    threads, hook = set(threading.enumerate()), started()
    log_ramp(hook, 0, 3)
    monkeypatch.setattr(ProbeRunner, "emit_ready", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hook.close()
    assert (curves(log_dir), job_in(log_dir)["state"]) == ({"loss": ramp(3)}, "finished")
    wait_for(lambda: set(threading.enumerate()) <= threads)


def test_a_record_that_cannot_be_encoded_costs_only_its_own_tag(started, log_dir, warned):
    with started() as hook:
        for step in range(5):
            hook.log(step, {"loss": step})
            put_record(hook, Scalars(step, 0.0, ("\ud800", "fine"), (0.0, float(step))))
    assert curves(log_dir) == {"loss": ramp(5), "fine": ramp(5)}
    assert len(warned()) == len(warned("skipping the tag")) == 1


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_second_outage_is_reported_too(started, log_dir, monkeypatch, warned):
    fault = Fault(monkeypatch, "write", full_disk)
    with started() as hook:
        for outage in range(2):
            fault.active = True
            log_ramp(hook, outage, outage + 1)
            with impatient(hook, 0.2):
                wait_for(lambda count=outage + 1: hook.flush() or len(warned("cannot write")) == count)
            fault.active = False
            hook.flush()
    assert curves(log_dir) == {"loss": ramp(2)} and len(warned("cannot write")) == 2


def test_points_still_arrive_if_the_disk_recovers_after_close_has_timed_out(started, log_dir, monkeypatch):
    fault, hook = Fault(monkeypatch, "write", full_disk), started(csv=True)
    hook.flush()
    fault.active = True
    log_ramp(hook, 0, 3)
    with impatient(hook, 0.2):
        hook.close()
    time.sleep(0.2)
    fault.active = False
    wait_for(lambda: job_in(log_dir)["state"] == "finished" and (log_dir / "csv" / "loss.csv").exists())
    wait_for(lambda: not [it for it in threading.enumerate() if it.name == "vissl_tb CSV mirror"])
    assert curves(log_dir)["loss"] == csv_curve(log_dir, "loss") == ramp(3)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_writer_thread_is_not_taken_for_a_closed_one(started, monkeypatch):
    fault, hook = Fault(monkeypatch, "write", lambda *_: sys.exit()), started(strict=True)
    hook.flush()
    fault.active = True
    log_ramp(hook, 0, 1)
    for _ in range(2):
        with pytest.raises(OSError, match="has died"):
            hook.state_dict()


def test_a_job_on_a_full_disk_still_shows_that_it_lives(started, log_dir, monkeypatch):
    monkeypatch.setattr(attempts, "BEAT_SEC", 0)
    fault, hook = Fault(monkeypatch, "write", full_disk), started()
    hook.flush()
    fault.active = True
    log_ramp(hook, 0, 1)
    wait_for(lambda: hook.writer.add_scalar("loss", 1.0, 1) or fault.calls)
    os.utime(log_dir / "vissl_tb.pulse", (0, 0))
    wait_for(lambda: (log_dir / "vissl_tb.pulse").stat().st_mtime, seconds=20)
    assert job_in(log_dir)["state"] == "running"
    fault.active = False


def test_a_deleted_log_directory_is_made_again(started, log_dir, warned):
    with started(csv=True) as hook:
        log_ramp(hook, 0, 5)
        hook.flush()
        shutil.rmtree(log_dir)
        log_ramp(hook, 5, 10)
    assert curves(log_dir)["loss"] == csv_curve(log_dir, "loss") == ramp(10, 5)
    assert len(warned()) == len(warned("deleted")) == 1


def test_strict_mode_raises_at_the_next_call(started, tmp_path):
    (tmp_path / "tb_logs").touch()
    hook = started(strict=True, timeout_sec=0.2)
    with pytest.raises(OSError, match="tb_logs"):
        wait_for(lambda: hook.log(0, {"loss": 1}))


@pytest.mark.slow
def test_a_write_that_never_returns(tmp_path):
    def main():
        worker.INBOX_BYTES = 5 << 20
        _, blocked = os.pipe()
        real = os.write
        os.write = lambda descriptor, data: real(blocked, bytes(1 << 20))
        hook = TensorboardHook(tmp_path, timeout_sec=0.5)
        hook.on_start(0)
        time.sleep(1)
        tracemalloc.start()
        for step in range(60_000):
            hook.log(step, {f"tag{index}": step / 3 + index for index in range(5)})
        hook.flush()
        hook.close()
        return tracemalloc.get_traced_memory()[1], children.warnings

    peak, warnings = Child(main).result()
    assert peak < 8 << 20
    assert [sum(text in warning for warning in warnings) for text in ("being dropped", "were dropped")] == [
        1,
        1,
    ]
    assert sum("not on disk" in warning for warning in warnings) == 2


def test_heavy_records_are_dropped_before_scalars(started, log_dir, monkeypatch, warned):
    monkeypatch.setattr(worker, "INBOX_BYTES", 1 << 20)
    release = threading.Event()
    fault = Fault(monkeypatch, "write", lambda real, *arguments: release.wait() and real(*arguments))
    fault.active = True
    with started() as hook:
        for step in range(100):
            hook.writer.add_text("heavy", "x" * 100_000, step)
            hook.log(step, {"loss": step})
        release.set()
    assert curves(log_dir) == {"loss": ramp(100)}
    kept = len(accumulator(log_dir).Tensors("heavy/text_summary"))
    assert 0 < kept < 20
    assert warned(f"{100 - kept} records were dropped")


def test_the_training_thread_does_no_io_and_writes_do_not_grow_with_the_tags(tmp_path, log_dir):
    def main():
        real, writes, touched = os.write, [], []
        os.write = lambda *arguments: (
            time.sleep(0.02),
            writes.append(threading.get_ident()),
            real(*arguments),
        )[2]
        with TensorboardHook(tmp_path, log_frequency=1) as hook:
            hook.on_start(0)
            hook.on_step(0, {"warm": 1})
            here = threading.get_ident()
            sys.addaudithook(
                lambda event, _: event.startswith(("open", "os.")) and threading.get_ident() == here
                and touched.append(event)
            )  # fmt: skip
            for step in range(1, 51):
                hook.on_step(step, {f"tag{index}": step for index in range(200)})
            touched_while_logging = list(touched)
        return len(writes), here in writes, touched_while_logging

    writes, *on_training_thread = Child(main).result()
    assert 0 < writes < 50
    assert on_training_thread == [False, []]
    assert curves(log_dir)["tag199"] == ramp(51, 1)


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("1 / 0", 1), ("raise SystemExit(3)", 3)])
@pytest.mark.slow
def test_a_program_that_ends_without_close(tmp_path, log_dir, ending, code):
    source = f"""
        import sys, vissl_tb
        def main():
            writer = vissl_tb.open_writer(sys.argv[1], start_step=0, csv=True)
            for step in range(100):
                writer.add_scalar("loss", step, step)
        main()
        {ending}
    """
    forked_python(source, tmp_path, code=code)
    assert curves(log_dir)["loss"] == csv_curve(log_dir, "loss") == ramp(100)


def test_points_reach_the_os_without_a_flush(started, log_dir):
    log_ramp(started(), 0, 3)
    assert wait_for(lambda: event_files(log_dir) and vissl_tb.read_scalars(log_dir).get("loss") == ramp(3))


def test_several_threads(started, log_dir):
    def work(tag):
        for step in range(2000):
            hook.log(step, {tag: step}) if tag < "c" else hook.writer.add_scalar(tag, float(step), step)
            if step % 500 == 0:
                hook.flush()

    with started() as hook:
        threads = [threading.Thread(target=work, args=(tag,)) for tag in "abcd"]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert curves(log_dir) == dict.fromkeys("abcd", ramp(2000))


def test_a_forked_child_warns_once_and_harms_nothing(tmp_path, log_dir):
    def main():
        with TensorboardHook(tmp_path) as hook:
            hook.on_start(0)
            log_ramp(hook, 0, 5)
            if (child := os.fork()) == 0:
                log_ramp(hook, 100, 105)
                hook.writer.add_histogram("child", torch.ones(3), 0)
                hook.flush()
                hook.close()
                os._exit(len(children.warnings))
            warnings = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            log_ramp(hook, 5, 10)
        return warnings

    assert Child(main).result() == 1
    assert raw_points(log_dir, "loss") == ramp(10)


def test_a_forked_child_that_outlives_a_killed_trainer_does_not_keep_the_log(
    tmp_path, log_dir, started, warned
):
    def main():
        hook = TensorboardHook(tmp_path)
        hook.on_start(0)
        log_ramp(hook, 0, 5)
        hook.flush()
        if os.fork() == 0:  # as a data loader's worker outlives its trainer
            (tmp_path / "forked").touch()
            wait_for((tmp_path / "done").exists)
            os._exit(0)
        wait_for((tmp_path / "forked").exists)
        die()

    try:
        until_killed(main)
        with started(5) as hook:
            log_ramp(hook, 5, 10)
    finally:
        (tmp_path / "done").touch()
    assert (curves(log_dir), len(event_files(log_dir)), warned()) == ({"loss": ramp(10)}, 1, [])


def test_flush_from_a_signal_handler_that_interrupts_logging_or_a_flush(tmp_path, log_dir):
    def main():
        flushes = []

        def handler(*_):
            flushes.append(hook.state_dict())
            signal.setitimer(signal.ITIMER_REAL, 0.001)

        hook = TensorboardHook(tmp_path, timeout_sec=30)
        hook.on_start(0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        step = 0
        while len(flushes) < 40:
            log_ramp(hook, step, step := step + 100)
            hook.writer.flush()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return step, children.warnings

    steps, warnings = Child(main).result()
    assert (raw_points(log_dir, "loss"), warnings) == (ramp(steps), [])


def test_a_fork_inherits_no_file_of_the_log(started, tmp_path):
    """Closing one would wait for a frozen mount."""
    hook = started(csv=True)
    hook.writer.add_scalars("group", {"a": 1}, 0)
    log_ramp(hook, 0, 3)
    hook.flush()
    assert [file.path for file in psutil.Process().open_files() if str(tmp_path) in file.path] == []


@pytest.mark.slow
def test_tag_sets_that_never_repeat_fill_no_cache(tmp_path):
    def main():
        tags, rng, process = [f"tag{index}" for index in range(20_000)], random.Random(0), psutil.Process()
        with TensorboardHook(tmp_path, timeout_sec=100) as hook:
            hook.on_start(0)
            for step in range(60):
                hook.log(step, {tag: 1.0 for tag in tags if rng.random() > 0.01})
                hook.writer.flush()
                if step == 9:
                    before = process.memory_info().rss
            return process.memory_info().rss - before

    assert Child(main).result() < 60e6
