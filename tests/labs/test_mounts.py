"""Run under mounts.sh. Each attempt says that it runs on a host of its own."""

import os
import signal
import socket
import time
import uuid
from pathlib import Path

import psutil
import pytest

import vissl_tb

from support import children
from support.children import Child, die
from support.logs import curves, event_files
from support.processes import wait_for
from support.ramps import log_ramp, ramp

MOUNTS = Path(os.environ["MOUNTS"])


def on_host(side, kind, name, start, **options):
    socket.gethostname = lambda: f"host-{side}"
    hook = vissl_tb.TensorboardHook(MOUNTS / f"{kind}-{side}" / name, timeout_sec=30, **options)
    hook.on_start(start)
    return hook


def stored(kind, name):
    """As a client that has not looked before sees it."""
    root = MOUNTS / "served" / "sftp" if kind == "sshfs" else MOUNTS / "rclone-b"
    return root / name / "tb_logs" / "local"


@pytest.mark.parametrize(
    ("kind", "options", "most_files"),
    [("sshfs", {}, 1), ("s3fs", {}, 1), ("rclone", {}, 12), ("rclone-cached", {"append": False}, 12)],
)
def test_a_job_is_killed_and_resumes(kind, options, most_files):
    name = uuid.uuid4().hex

    def attempt(side, start, stop):
        hook = on_host(side, kind, name, start, **options)
        for first in range(start, stop, 20):
            log_ramp(hook, first, min(stop, first + 20))
            hook.flush() if first + 20 <= stop else hook.writer.flush()
        assert not children.warnings
        die() if stop < 100 else hook.close()

    sides = "aaa" if kind.startswith("rclone") else "aba"  # rclone remembers a folder's listing for minutes
    for side, start, stop in zip(sides, (0, 40, 60), (55, 70, 100), strict=True):
        Child(attempt, side, start, stop).result(0 if stop == 100 else -signal.SIGKILL)
    if kind == "rclone-cached":
        time.sleep(10)  # it uploads 5 s after a file is closed
    log_dir = stored(kind, name)
    wait_for(lambda: refresh() and log_dir.exists())
    assert curves(log_dir) == {"loss": ramp(100)}
    assert 0 < len(event_files(log_dir)) <= most_files


def refresh():
    for process in processes("rclone-b"):
        process.send_signal(signal.SIGHUP)  # rclone's way to forget its listings
    return True


def processes(mount):
    """This namespace has only the lab's."""
    return [it for it in psutil.process_iter() if str(MOUNTS / mount) in it.cmdline()]


def test_on_sshfs_an_old_attempt_that_is_still_alive_is_fenced_off(tmp_path):
    name = uuid.uuid4().hex

    def old():
        with on_host("a", "sshfs", name, 0) as hook:
            for step in range(100_000):
                hook.log(step, {"loss": step if step < 100 else -1})
                hook.writer.flush()
                if step == 150:
                    (tmp_path / "running").touch()
                if (tmp_path / "done").exists():
                    return children.warnings
                time.sleep(0.005)

    def new():
        with on_host("b", "sshfs", name, 100) as hook:
            for first in range(100, 700, 50):
                log_ramp(hook, first, first + 50)
                hook.flush()
                time.sleep(0.1)
        return children.warnings

    lingering = Child(old)
    wait_for((tmp_path / "running").exists)
    assert Child(new).result() == []
    (tmp_path / "done").touch()
    assert "taken over" in lingering.result()[0]
    assert curves(stored("sshfs", name)) == {"loss": ramp(700)}
    assert len(event_files(stored("sshfs", name))) == 1


def test_a_data_loader_does_not_wait_for_a_frozen_mount():
    def main():
        from torch.utils.data import DataLoader

        with on_host("a", "sshfs", uuid.uuid4().hex, 0) as hook:
            log_ramp(hook, 0, 5)
            hook.flush()
            (daemon,) = processes("sshfs-a")
            daemon.suspend()
            try:
                log_ramp(hook, 5, 10)
                time.sleep(1.5)  # the writer thread is now stuck
                batches = list(
                    DataLoader(range(4), num_workers=2, timeout=20, multiprocessing_context="fork")
                )
            finally:
                daemon.resume()
        return len(batches), curves(hook.log_dir)

    assert Child(main).result() == (4, {"loss": ramp(10)})
