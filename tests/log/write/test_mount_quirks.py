"""What other file systems do, imitated. `tests/labs/test_mounts.py` has real ones."""

import errno
import fcntl
import os
import socket

import pytest

import vissl_tb
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.read.index import load_index

from support.children import die, until_killed
from support.logs import curves, event_files
from support.ramps import log_ramp, ramp


@pytest.mark.parametrize("code", [errno.ESPIPE, errno.EPERM])
def test_where_a_file_is_written_once_each_checkpoint_seals_one(started, log_dir, monkeypatch, warned, code):
    def once(path, flags, *others, **keywords):
        if "tfevents" in os.path.basename(path) and flags & os.O_WRONLY and not flags & os.O_CREAT:
            raise OSError(code, "cannot append")
        return real(path, flags, *others, **keywords)

    real = os.open
    monkeypatch.setattr(os, "open", once)
    for start in (0, 15):
        with started(start) as hook:
            for step in range(start, start + 20):
                hook.writer.add_scalars("group", {"a": step}, step)
                log_ramp(hook, step, step + 1)
                hook.flush() if step % 10 == 9 else hook.writer.flush()
    assert (curves(log_dir), curves(log_dir / "group_a")) == ({"loss": ramp(35)}, {"group": ramp(35)})
    assert len(event_files(log_dir)) <= 7 and len(event_files(log_dir / "group_a")) <= 10
    assert (len(load_index(log_dir).overview.attempts), warned()) == (2, [])


def test_no_file_is_locked_since_smb_would_keep_readers_out(started, log_dir, monkeypatch):
    locks = []
    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, lambda *arguments: locks.append(arguments))
    for start in (0, 5):
        with started(start) as hook:
            log_ramp(hook, start, start + 8)
    assert (curves(log_dir), len(event_files(log_dir)), locks) == ({"loss": ramp(13)}, 1, [])


def test_a_job_that_was_killed_on_another_host_resumes_into_its_file(started, tmp_path, log_dir, warned):
    def elsewhere():
        socket.gethostname = lambda: "other"
        hook = vissl_tb.TensorboardHook(tmp_path)
        hook.on_start(0)
        log_ramp(hook, 0, 8)
        hook.flush()
        die()

    until_killed(elsewhere)
    with started(5) as hook:
        log_ramp(hook, 5, 10)
    assert (curves(log_dir), len(event_files(log_dir)), warned()) == ({"loss": ramp(10)}, 1, [])


def test_a_write_that_slips_past_the_fence_is_superseded(started, log_dir, warned):
    with started(0) as hook:
        log_ramp(hook, 0, 5)
        hook.flush()
        with event_files(log_dir)[0].open("ab") as file:
            file.write(frame(layout_of(("loss",)).encode(77, 1.0, [-1.0])))
        log_ramp(hook, 5, 10)
    assert curves(log_dir)["loss"] == vissl_tb.read_scalars(log_dir)["loss"] == ramp(10)
    assert len(load_index(log_dir).overview.attempts) == len(warned("another process")) == 1
