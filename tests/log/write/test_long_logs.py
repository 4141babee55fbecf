"""Logs that are too long to scan at each resume."""

import pytest

from vissl_tb import SummaryWriter, read_scalars
from vissl_tb.common.file_names import INDEX_NAME
from vissl_tb.log.read.index import load_index
from vissl_tb.log.write import closed_runs, copies, ownership, run_file

from support.commands import command
from support.internals import record_scans
from support.logs import curves, event_files, raw_points
from support.ramps import log_ramp, ramp


@pytest.mark.parametrize("is_large", [False, True])
def test_points_are_not_left_behind_damage(started, log_dir, warned, monkeypatch, is_large):
    if is_large:
        for module in (run_file, ownership):
            monkeypatch.setattr(module, "CHECKED_AT_ONCE_BYTES", 0)
    with started() as hook:
        log_ramp(hook, 0, 1000)
        hook.log(999, {"behind": 1})
    (path,) = event_files(log_dir)
    with path.open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(4096))
    with started(990) as hook:
        log_ramp(hook, 990, 1005)
        hook.flush()
        log_ramp(hook, 1005, 1010)
    readable = curves(log_dir)["loss"]
    assert readable[-20:] == ramp(1010, 990) and readable[-21][0] < 600
    ours = read_scalars(log_dir)["loss"]
    assert ours[-300:] == ramp(1010, 710) and len(ours) > 850
    assert len(load_index(log_dir).overview.attempts) == 2
    # A placeholder would be the first record of this tag that the Rust server reads, and would hide it.
    assert b"\x06behind" not in event_files(log_dir)[1].read_bytes()
    assert len(warned("goes on in a new event file")) == is_large


def test_a_repeat_of_the_checkpoints_step_is_found_without_a_scan(started, log_dir, monkeypatch):
    with started() as hook:
        for first in range(0, 20_000, 100):
            log_ramp(hook, first, first + 100)
            hook.flush()
    read = record_scans(monkeypatch)
    monkeypatch.setattr(copies, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(ownership, "CHECKED_AT_ONCE_BYTES", 0)
    for start in (19_950, 19_700):
        with started(start) as hook:
            hook.log(start - 1, {"loss": start - 1})
    assert 0 < sum(read) < event_files(log_dir)[0].stat().st_size / 10
    assert raw_points(log_dir, "loss") == ramp(20_000)


def test_plain_writers_that_follow_each_other_are_one_attempt(tmp_path):
    for step in range(60):
        with SummaryWriter(tmp_path) as writer:
            writer.add_scalar("loss", step, step)
    assert len(load_index(tmp_path).overview.attempts) == 1 and curves(tmp_path) == {"loss": ramp(60)}


def test_an_attempt_for_every_point_does_not_grow_the_index(tmp_path):
    sizes = []
    for step in range(60):
        closed_runs._closed.clear()  # as if each were a process of its own
        with SummaryWriter(tmp_path) as writer:
            writer.add_scalar("loss", step, step)
        sizes.append((tmp_path / INDEX_NAME).stat().st_size)
    assert sizes[-1] < 1.2 * sizes[29] and curves(tmp_path) == {"loss": ramp(60)}
    told = command("why", tmp_path)
    assert "Attempts 1 to 40 " in told and "ran steps 0 to 39" in told and "Attempt 60 " in told
    assert "closed x60" in command("runs", tmp_path)
    (tmp_path / INDEX_NAME).unlink()
    assert command("why", tmp_path) == told
