import itertools
import os
import resource
import time

import numpy as np
import pytest

from vissl_tb import TensorboardHook
from vissl_tb.log.write.csv_mirror import CsvFolder

from support import children
from support.children import Child, die, die_at_call, until_killed
from support.internals import impatient
from support.logs import csv_curve, csv_rows, curves, event_files
from support.processes import wait_for


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda data: b"", 0),
        (lambda data: data[:3], 0),
        (lambda data: data[:-3], 2),
        (lambda data: data + bytes(9), 3),
    ],
    ids=["empty", "torn header", "torn row", "zeroed"],
)
def test_a_damaged_file_and_a_new_tag_at_resume(started, log_dir, damage, kept):
    with started(csv=True) as hook:
        for step in range(3):
            hook.log(step, {"Training/Loss": 0.1})
    path = log_dir / "csv" / "Training_Loss.csv"
    path.write_bytes(damage(path.read_bytes()))
    with started(3, csv=True) as hook:
        hook.log(3, {"Training/Loss": 0.2, "new": 1 / 3})
    assert csv_curve(log_dir, "Training/Loss") == [*[(step, 0.1) for step in range(kept)], (3, 0.2)]
    assert csv_curve(log_dir, "new") == [(3, 1 / 3)]


def test_tags_stay_in_the_folder_and_keep_their_files_across_attempts(started, tmp_path, log_dir):
    tags = [
        "a/b",
        "a_b",
        "A_B",
        "../../up",
        "/abs",
        "x" * 300,
        "é" * 300,
        "=cmd()",
        "a,\nb",
        "tfevents",
        "nul\0",
    ]
    for step, ordered in enumerate([tags, tags[::-1]]):
        with started(step, csv=True) as hook:
            hook.log(step, {tag: tags.index(tag) for tag in ordered})
    files = [path for path in tmp_path.rglob("*.csv") if not path.name.startswith("Job_")]
    assert {path.parent for path in files} == {log_dir / "csv"}
    found = sorted((float(rows[1][1]), rows[2][1]) for rows in map(csv_rows, files))
    assert found == [(index, f"{index}.0") for index in range(len(tags))]
    assert csv_curve(log_dir, "a/b") == [(0, 0), (1, 0)]
    assert csv_rows(log_dir / "csv" / "=cmd().csv")[0] == ["step", "'=cmd()"]


@pytest.mark.slow
def test_5000_tags_need_few_descriptors(tmp_path, log_dir):
    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with TensorboardHook(tmp_path, csv=True, timeout_sec=100) as hook:
            hook.on_start(0)
            hook.log(0, {f"tag{index}": index for index in range(5000)})
        return children.warnings

    assert Child(main).result() == []
    assert all(csv_curve(log_dir, f"tag{index}") == [(0, index)] for index in range(5000))


def test_a_kill_while_rewinding_is_harmless(started, tmp_path, log_dir):
    def resume(die_at):
        die_at_call(die_at, (os, "truncate"), (os, "replace"), (os, "fsync"), (os, "unlink"))
        with TensorboardHook(tmp_path, csv=True) as hook:
            hook.on_start(5)
        return True

    for die_at in itertools.count():
        with started(csv=True) as hook:
            for step in range(10):
                hook.log(step, {"a": 1, "b": 2, **({"late": 3} if step > 6 else {})})
                hook.log((7 * step) % 10, {"unordered": 4})
        if Child(resume, die_at).result(code=None):
            break
        started(5, csv=True).close()
        assert {tag: sorted(csv_curve(log_dir, tag)) for tag in ("a", "b", "unordered")} == {
            tag: [(step, value) for step in range(5)] for tag, value in (("a", 1), ("b", 2), ("unordered", 4))
        }
        assert not (log_dir / "csv" / "late.csv").exists()
    assert die_at > 4


@pytest.mark.slow
def test_a_blocked_csv_file_does_not_hold_up_the_event_file(tmp_path, log_dir):
    (log_dir / "csv").mkdir(parents=True)
    os.mkfifo(log_dir / "csv" / "loss.csv")  # opening it to write never returns

    def main():
        with TensorboardHook(tmp_path, csv=True, timeout_sec=3) as hook:
            hook.on_start(0)
            for step in range(2):
                hook.log(step, {"loss": 1})
                hook.flush()
        return children.warnings

    assert "CSV mirror" in Child(main).result()[0]
    assert curves(log_dir) == {"loss": [(0, 1), (1, 1)]}


@pytest.mark.parametrize("kept_up_for", [0, 5])
def test_what_a_lagging_mirror_lost_at_a_kill_is_refilled(started, tmp_path, log_dir, kept_up_for):
    def lag(start, stop, kept_up_for):
        hook = TensorboardHook(tmp_path, csv=True)
        for step in range(start, stop):
            if step == kept_up_for:
                CsvFolder.write_rows = lambda folder: time.sleep(100)
            if step == start:
                hook.on_start(start)
            hook.log(step, {"a": step + 0.1, **({"rare": step} if step % 6 == 0 else {})})
            if step + 1 == kept_up_for:
                hook.flush()
        with impatient(hook, 0.3):
            hook.flush()
        wait_for(lambda: event_files(log_dir) and stop - 1 in dict(curves(log_dir).get("a", ())))
        die()

    until_killed(lag, 0, 10, kept_up_for)
    until_killed(lag, 8, 16, 8)
    with started(13, csv=True) as hook:
        hook.log(13, {"a": 13.1})
    rounded = [(step, float(np.float32(step + 0.1))) for step in range(13)]
    exact = [(step, step + 0.1) for step in range(14)]
    assert csv_curve(log_dir, "a") == [*exact[:kept_up_for], *rounded[kept_up_for:], exact[13]]
    assert csv_curve(log_dir, "rare") == [(0, 0), (6, 6), (12, 12)]


def test_many_tags_cost_a_checkpoint_few_fsyncs_and_lost_rows_are_refilled(started, log_dir, monkeypatch):
    syncs, tags = [], [f"tag{index}" for index in range(300)]
    monkeypatch.setattr(os, "fsync", syncs.append)
    with started(csv=True) as hook:
        for step in range(3):
            hook.log(step, dict.fromkeys(tags, step))
            hook.state_dict()
    assert len(syncs) < 30
    (log_dir / "csv" / "tag7.csv").write_text("step,tag7\n0,0.0\n")  # as after a crash of the node
    started(3, csv=True).close()
    assert csv_curve(log_dir, "tag7") == csv_curve(log_dir, "tag8") == [(0, 0), (1, 1), (2, 2)]
