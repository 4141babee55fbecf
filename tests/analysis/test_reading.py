"""`read_scalars`, and the commands that read logs back."""

import csv
import io
import json
import math
import os
import shutil
import tracemalloc

import pytest
import tensorboardX
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from vissl_tb import read_scalars

from support.children import die, until_killed
from support.commands import command
from support.logs import csv_rows, event_files
from support.processes import DEMO_CONFIG, python


def exported(*arguments):
    return list(csv.reader(io.StringIO(command("export", *arguments))))


def attempt(folder, start, stop, value, killed=False, **options):
    def train():
        with vissl_tb.TensorboardHook(folder, **options) as hook:
            hook.on_start(start)
            for step in range(start, stop):
                hook.log(step, {"loss": value, **({"=odd, one": math.nan} if step % 2 else {})})
            if killed:
                hook.flush()
                die()

    until_killed(train) if killed else train()


@pytest.mark.parametrize("kind", ["torch", "new_style", "double", "purge_step", "tensorboardX"])
def test_other_writers_resumed_logs(tmp_path, kind):
    styles = {"new_style": {"new_style": True}, "double": {"new_style": True, "double_precision": True}}
    for number, steps in enumerate([range(8), range(5, 7)]):
        options = {"purge_step": steps[0]} if kind == "purge_step" and number else {}
        writer = (tensorboardX.SummaryWriter if kind == "tensorboardX" else SummaryWriter)(
            str(tmp_path), **options
        )
        for step in steps:
            writer.add_scalar("loss", number + 0.5, step, **styles.get(kind, {}))
            writer.add_text("note", "text", step)
        writer.close()
        for index, path in enumerate(
            sorted(tmp_path.glob("events*"))
        ):  # as if they were begun a second apart
            path.rename(tmp_path / f"{number}{index}.tfevents")
    assert read_scalars(tmp_path) == {"loss": [(step, 0.5 + (step >= 5)) for step in range(7)]}
    (summary,) = json.loads(command("runs", tmp_path, "--json"))
    assert (summary["restarts"], summary["steps_redone"], summary["last_step"]) == (1, 3, 6)


def test_a_damaged_file_gives_all_its_whole_records_and_the_offset(tmp_path, log_dir, warned):
    attempt(tmp_path, 0, 5, 1)
    (path,) = event_files(log_dir)
    size = path.stat().st_size
    attempt(tmp_path, 5, 9, 1)
    with path.open("r+b") as file:
        file.seek(size + 20)
        file.write(b"junk")
    assert len(read_scalars(log_dir)["loss"]) == 9
    assert warned(f"bad checksum at offset {size}")


def test_runs_tells_how_each_attempt_ended(tmp_path, started, log_dir):
    attempt(tmp_path, 0, 150, 1, killed=True)
    attempt(tmp_path, 100, 200, 2)
    with pytest.raises(KeyboardInterrupt), started(200):
        raise KeyboardInterrupt
    hook = started(200)
    hook.log(200, {"loss": 3})
    hook.flush()
    (summary,) = json.loads(command("runs", tmp_path, "--json"))
    assert (summary["run"], summary["last_step"], summary["steps_redone"]) == ("tb_logs/local", 200, 50)
    assert [it["ended"] for it in summary["attempts"]] == ["killed", "closed", "signalled", "running"]
    assert 0 < summary["goodput"] < 1
    shutil.copytree(log_dir, tmp_path / "[bold]copy")
    copy, original = command("runs", tmp_path).splitlines()[1:]
    assert copy.split()[:2] == ["[bold]copy", "200"]
    assert "killed, closed, signalled (SIGINT), running" in original


def test_export_long_wide_and_by_attempt(tmp_path, log_dir):
    attempt(tmp_path, 0, 4, 1, killed=True)
    attempt(tmp_path, 2, 3, 2)
    header, *rows = exported(tmp_path, "--tag=lo*")
    assert header == ["run", "tag", "step", "wall_time", "value"]
    assert [(row[0], row[2], row[4]) for row in rows] == [
        ("tb_logs/local", step, value) for step, value in (("0", "1.0"), ("1", "1.0"), ("2", "2.0"))
    ]
    command("export", log_dir, "--format=wide", "--attempt=1", "--tag=[=l]*", "-o", tmp_path / "out.csv")
    assert csv_rows(tmp_path / "out.csv") == [
        ["run", "step", "'=odd, one", "loss"],
        *([".", str(step), "nan" * (step % 2), "1.0"] for step in range(4)),
    ]
    assert "the last is 2" in command("export", tmp_path, "--attempt=3", code=2)
    assert "did you mean 'loss'" in command("export", tmp_path, "--tag=Loss", code=2)


def test_export_writes_into_a_pipe_and_through_a_link(tmp_path):
    attempt(tmp_path, 0, 1, 1)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("target.csv")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        for name in ("pipe", "link"):
            command("export", tmp_path, "-o", tmp_path / name)
        assert pipe.read() == (tmp_path / "target.csv").read_text() == command("export", tmp_path)


def test_stitch_joins_jobs_in_the_order_that_they_started(tmp_path):
    attempt(tmp_path, 0, 5, 1, job_id=99)
    attempt(tmp_path, 3, 4, 2, job_id=100)
    assert [row[1:] for row in exported(tmp_path, "--stitch", "--tag=loss", "--format=wide")[1:]] == [
        ["0", "1.0"], ["1", "1.0"], ["2", "1.0"], ["3", "2.0"]
    ]  # fmt: skip


def test_diff(tmp_path):
    attempt(tmp_path / "a", 0, 6, 1)
    for name, stop, value in (("same", 6, 1), ("near", 6, 1.001), ("short", 5, 1)):
        attempt(tmp_path / name, 0, 4, 1)
        attempt(tmp_path / name, 3, stop, value)
    assert "agree: 2 tags, 9 points" in command("diff", tmp_path / "a", tmp_path / "same")
    assert "loss at step 3: 1.0 in A, 1.001" in command("diff", tmp_path / "a", tmp_path / "near", code=1)
    assert "agree" in command("diff", tmp_path / "a", tmp_path / "near", "--rtol=0.01")
    assert "step 5: 1.0 in A, no point in B" in command("diff", tmp_path / "a", tmp_path / "short", code=1)
    assert "holds 4 experiments" in command("diff", tmp_path, tmp_path / "a", code=2)
    attempt(tmp_path / "empty", 0, 0, 1)
    assert "neither" in command("diff", tmp_path / "empty", tmp_path / "empty", code=2)


def test_what_runs_on_a_login_node_imports_no_torch(tmp_path):
    attempt(tmp_path, 0, 3, 1)
    source = """
        import sys, vissl_tb
        from vissl_tb.cli import main
        config, folder = sys.argv[1:]
        vissl_tb.load_config(config), vissl_tb.detect_job(), vissl_tb.detect_ranks(), vissl_tb.testing
        main(["runs", folder], standalone_mode=False)
        assert not {"numpy", "google.protobuf"} & sys.modules.keys()  # they would double its time
        assert vissl_tb.read_scalars(folder + "/tb_logs/local")
        commands = [[name, folder] for name in ("runs", "why", "export")]
        for arguments in (["env", config], *commands, ["diff", folder, folder]):
            main(arguments, standalone_mode=False)
        print("torch" in sys.modules)
    """
    assert python(source, DEMO_CONFIG, tmp_path).stdout.endswith("False\n")


@pytest.mark.slow
def test_diff_streams(tmp_path):
    with vissl_tb.TensorboardHook(tmp_path) as hook:
        hook.on_start(0)
        for step in range(20_000):
            hook.log(step, dict.fromkeys("abcdefghijklmnopqrst", 0.5))
            step % 1000 or hook.flush()
    tracemalloc.start()
    try:
        assert "20 tags, 400,000 points" in command("diff", tmp_path, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 40e6  # the curves alone take 80 MB
    finally:
        tracemalloc.stop()


def test_a_bug_in_a_command_is_not_shown_as_bad_input(tmp_path, monkeypatch):
    attempt(tmp_path, 0, 1, 1)
    monkeypatch.setattr("vissl_tb.analysis.runs.account_time", lambda *attempts: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        command("runs", tmp_path)


def test_steps_in_any_order_across_rewinds(started, log_dir):
    for start, steps in ((0, [3, 9, 1, 6]), (5, [7, 2, 5]), (None, [4])):
        with started(start) as hook:
            for step in steps:
                hook.log(step, {"a": step})
    assert read_scalars(log_dir)["a"] == [(step, step) for step in (1, 2, 3, 4, 5, 7)]
