import csv
import io
import os
import tracemalloc

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import vissl_tb

from support.boards import boards
from support.children import die_at_call, until_killed
from support.commands import command
from support.logs import accumulator, curves, event_files, raw_points
from support.ramps import log_ramp, ramp


def zigzag(folder, steps=((0, 30), (20, 40), (10, 25))):
    for number, (start, stop) in enumerate(steps):
        with SummaryWriter(folder, filename_suffix=f".{number}") as writer:
            for step in range(start, stop):
                writer.add_scalar("loss", 100 * number + step, step, walltime=1e9 + step)
                if step % 10 == 0:
                    writer.add_text("note", str(number), step)
                    writer.add_histogram("weights", torch.tensor([0.0, number]), step)
        event_files(folder)[-1].rename(folder / f"{number}.tfevents")


@pytest.mark.slow
def test_a_zigzag_becomes_clean_in_every_reader(tmp_path):
    from tbparse import SummaryReader

    zigzag(source := tmp_path / "old" / "run")
    before = [path.read_bytes() for path in sorted(source.iterdir())]
    command("compact", source.parent, tmp_path / "new")
    clean, expected = tmp_path / "new" / "run", ramp(10) + [(step, 200 + step) for step in range(10, 25)]
    assert raw_points(clean, "loss") == vissl_tb.read_scalars(source)["loss"] == expected
    assert SummaryReader(str(clean)).scalars[["step", "value"]].values.tolist() == list(map(list, expected))
    assert [it.wall_time for it in accumulator(clean).Scalars("loss")] == [1e9 + step for step in range(25)]
    command("compact", source, tmp_path / "new" / "second", "--attempt=2")
    with boards(tmp_path / "new") as servers:
        for board in servers:
            board.expect(lambda it: it.scalars("run", "loss"), expected)
            board.expect(lambda it: it.texts("run", "note/text_summary"), [(0, "0"), (10, "2"), (20, "2")])
            board.expect(lambda it: it.histograms("run", "weights"), [(0, 0), (10, 2), (20, 2)])
            board.expect(
                lambda it: it.scalars("second", "loss"), [(step, 100 + step) for step in range(20, 40)]
            )
    assert [path.read_bytes() for path in sorted(source.iterdir())] == before


def test_our_own_log_loses_its_rewinds_and_keeps_all_else(started, tmp_path, log_dir):
    for start in (0, 900):
        with started(start) as hook:
            hook.log_hparams({"lr": 1})
            log_ramp(hook, start, start + 1000)
    with started(None) as hook:
        hook.writer.add_graph(torch.nn.Linear(1, 1), torch.ones(1))
        hook.writer.add_embedding(torch.eye(2), global_step=1)
        for step in (3, 1, 2):
            hook.log(step, {"score": step, "other": 1})
    command("compact", log_dir, clean := tmp_path / "clean")
    assert (raw_points(clean, "loss"), raw_points(clean, "score")) == (ramp(1900), ramp(4, 1))
    tags = accumulator(clean).Tags()
    assert tags["graph"] and "_hparams_/session_start_info" in tags["tensors"]
    assert (clean / "00001" / "default" / "tensors.tsv").exists()
    assert "Attempt 3" in command("why", clean) and "Command: " in command("why", clean)
    command("compact", log_dir, thin := tmp_path / "thin", "--every=1000", "--drop=sc*")
    assert curves(thin) == {"loss": [(0, 0), (1000, 1000)], "other": [(1, 1)]}
    assert "has event files" in command("compact", log_dir, clean, code=2)
    assert "never changed" in command("compact", log_dir, log_dir / "inside", code=2)
    assert "the last is 3" in command("compact", log_dir, tmp_path / "none", "--attempt=4", code=2)


def test_stitching_keeps_experiments_apart(tmp_path):
    for name in "abc":
        for job, start in ((2, 0), (1, 3)):
            with vissl_tb.TensorboardHook(tmp_path / "all" / name, job_id=job) as hook:
                hook.on_start(start)
                log_ramp(hook, start, start + 5)
    command("compact", tmp_path / "all", tmp_path / "clean", "--stitch")
    assert [raw_points(tmp_path / "clean" / name / "tb_logs", "loss") for name in "abc"] == [ramp(8)] * 3
    rows = list(csv.reader(io.StringIO(command("export", tmp_path / "all", "--stitch", "--tag=loss"))))
    assert [row[0] for row in rows[1:]] == [f"{name}/tb_logs" for name in "abc" for _ in range(8)]


def test_it_streams(tmp_path):
    with vissl_tb.open_writer(tmp_path / "old", start_step=0) as writer:
        for step in range(300):
            writer.add_text("note", str(step) * 50_000, step)
            writer.flush()
    tracemalloc.start()
    try:
        command("compact", tmp_path / "old", tmp_path / "new")
        assert (
            tracemalloc.get_traced_memory()[1]
            < 10e6
            < event_files(tmp_path / "new/tb_logs/local")[0].stat().st_size / 3
        )
    finally:
        tracemalloc.stop()


def test_a_copy_that_was_killed_says_so_and_a_rerun_finishes_it(tmp_path):
    def killed():
        die_at_call(1, (os, "replace"))
        command("compact", tmp_path / "old", tmp_path / "new")

    for job in "12":
        with vissl_tb.TensorboardHook(tmp_path / "old", job_id=job) as hook:
            hook.on_start(0)
            log_ramp(hook, 0, 3)
    until_killed(killed)
    assert "not whole" in (tmp_path / "new" / "UNFINISHED.txt").read_text()
    assert "has event files" in command("compact", tmp_path / "old", tmp_path / "new", "--every=2", code=2)
    command("compact", tmp_path / "old", tmp_path / "new")
    assert [curves(tmp_path / "new" / "tb_logs" / job) for job in "12"] == [{"loss": ramp(3)}] * 2
    assert os.listdir(tmp_path / "new") == ["tb_logs"]
