"""`vissl-tb run` on scripts that know nothing of this library."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

import vissl_tb
from vissl_tb.analysis.curves import CurveReaders
from vissl_tb.analysis.experiments import experiments_under
from vissl_tb.analysis.segments import segments_of
from vissl_tb.injection import swap_variables
from vissl_tb.testing import fake_job

from support.commands import command
from support.fork_server import TORCH, run_together
from support.logs import curves, event_files
from support.processes import PROGRAMS, cli, forked_python, isolated, run
from support.scripts import each_tenth, expected_curves, loop

pytestmark = pytest.mark.slow

SCRIPT = PROGRAMS / "unchanged_job.py"
EXPECTED = expected_curves([loop(0, 40, each_tenth("val")), loop(40, 80, each_tenth("val"))])


def under_run(source, *arguments, checkpoint_dir=None, **options):
    """Run source code with the variables that `vissl-tb run` sets, but in a forked interpreter."""
    return forked_python(source, *arguments, env=swap_variables(checkpoint_dir), preloaded=TORCH, **options)


@pytest.mark.parametrize("library", ["torch", "tensorboardX"])
def test_folders_with_a_time_stamp_become_one_exact_run(tmp_path, library):
    log = tmp_path / "ckpt" / "tb_logs" / "77"
    for restart, code in enumerate([-signal.SIGKILL, 0]):
        with fake_job("slurm", "77", restart_count=restart):
            done = cli(
                "run",
                "--checkpoint-dir",
                "ckpt",
                "--",
                sys.executable,
                SCRIPT,
                library,
                cwd=tmp_path,
                code=code,
            )
        assert done.stderr == f"vissl_tb: logging to {log}\n"
    assert curves(log) == vissl_tb.read_scalars(log) == EXPECTED
    assert [step for step, _ in curves(log / "valid")["acc"]] == list(range(1, 9))
    older, newer = sorted(tmp_path.glob("runs/*/train"))
    assert (event_files(older), curves(newer)) == ([], EXPECTED)
    assert len(json.loads(command("runs", tmp_path, "--json"))) == 2
    job = json.loads(command("runs", tmp_path / "ckpt", "--json"))[0]
    assert (job["state"], job["restarts"]) == ("finished", 1)


def test_ranks_under_torchrun_leave_no_empty_file(tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--max-restarts=1"]
    run(
        *isolated(),
        sys.executable,
        "-m",
        "vissl_tb",
        "run",
        *torchrun,
        SCRIPT,
        "torch",
        "fixed",
        cwd=tmp_path,
    )
    assert curves(tmp_path / "runs/fixed/train") == EXPECTED
    assert len(event_files(tmp_path / "runs/fixed/train")) == 1


def test_the_libraries_own_classes_and_calls_stay(tmp_path):
    source = """
        import inspect, multiprocessing, os
        import numpy as np, tensorboardX, torch
        from torch.utils.tensorboard import SummaryWriter

        class Own(SummaryWriter):
            pass

        assert "purge_step" in inspect.signature(SummaryWriter).parameters
        for start, purge_step in ((0, None), (3, 3)):
            with Own("torch", purge_step=purge_step, filename_suffix=".own") as writer:
                for step in range(start, 6 - start // 3 * 2):
                    writer.add_scalar("a", float(start), step)
                    writer.add_scalars("group", {"x y": start}, step)
                assert os.path.isfile(writer.file_writer.event_writer._file_name)
        assert isinstance(writer, SummaryWriter) and writer.log_dir == "torch" and writer.file_writer is None
        with SummaryWriter("rest") as writer:
            writer.add_scalar("", np.ones((1, 1)), 2.5)
            writer.add_scalar("timed", 1.0, 0, 5.0)
            writer.add_hparams({"lr": 1}, {"score": 2}, run_name="trial")
            writer.add_embedding(torch.ones(3, 2))
            child = multiprocessing.Process(target=writer.add_scalar, args=("child", 1.0, 0))
            child.start(), child.join()
        with tensorboardX.SummaryWriter(logdir="x", comet_config={"disabled": True}) as writer:
            writer.add_scalar("a", 1, 0, display_name="A")
            writer.add_scalars("group", {"b": 1}, 0)
            writer.export_scalars_to_json("x.json")
        tensorboardX.SummaryWriter("nothing", write_to_disk=False).add_scalar("a", 1, 0)
        assert "vissl_tb" not in type(SummaryWriter("memory://logs").file_writer.event_writer).__module__
    """
    announcement, archived = under_run(source, cwd=tmp_path).splitlines()
    assert announcement == f"vissl_tb: logging to {tmp_path / 'torch'}" and "earlier-1" in archived
    resumed = [(0, 0), (1, 0), (2, 0), (3, 3)]
    assert (curves(tmp_path / "torch"), curves(tmp_path / "torch/group_x y")) == (
        {"a": resumed},
        {"group": resumed},
    )
    assert curves(tmp_path / "rest") == {"": [(2, 1)], "timed": [(0, 1)], "child": [(0, 1)]}
    assert curves(tmp_path / "rest/trial") == {"score": [(0, 2)]}
    assert (curves(tmp_path / "x"), curves(tmp_path / "x/group/b")) == ({"a": [(0, 1)]}, {"group": [(0, 1)]})
    assert (tmp_path / "rest/projector_config.pbtxt").exists() and not (tmp_path / "nothing").exists()


def test_a_hook_and_a_stock_writer_share_the_jobs_log(tmp_path):
    source = """
        import vissl_tb
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("elsewhere")
        with vissl_tb.TensorboardHook(".", log_frequency=1) as hook:
            hook.on_start(0)
            hook.on_step(0, {"loss": 1.0})
            writer.add_scalar("other", 2.0, 0)
    """
    assert under_run(source, checkpoint_dir=tmp_path, cwd=tmp_path).count("\n") == 1
    assert curves(tmp_path / "tb_logs/local") == {"loss": [(0, 1)], "other": [(0, 2)]}
    assert len(event_files(tmp_path / "tb_logs/local")) == 1


def test_if_our_part_cannot_start_the_stock_writer_is_used(tmp_path):
    source = """
        import sys
        sys.modules["vissl_tb"] = None
        from torch.utils.tensorboard import SummaryWriter
        for folder in "ab":
            with SummaryWriter(folder) as writer:
                writer.add_scalar("loss", 1.0, 0)
    """
    printed = under_run(source, cwd=tmp_path)
    assert printed.count("\n") == printed.count("the stock writer is used") == 1
    assert curves(tmp_path / "a") == curves(tmp_path / "b") == {"loss": [(0, 1)]}


def test_if_our_log_cannot_be_opened_the_stock_writer_is_used(tmp_path):
    source = """
        from torch.utils.tensorboard import SummaryWriter
        from vissl_tb.api import event_file_writer
        event_file_writer.Attempt = None
        with SummaryWriter("log") as writer:
            writer.add_scalar("loss", 0.5, 1)
    """
    assert under_run(source, cwd=tmp_path).count("the stock writer is used") == 1
    assert curves(tmp_path / "log") == {"loss": [(1, 0.5)]}


def test_a_process_that_never_logs_is_left_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'the site has its own'")
    source = """
        import sitecustomize, sys
        print(sitecustomize.MARK, [name for name in sys.modules if name.startswith(("vissl_tb", "torch"))])
        sys.exit(7)
    """
    twice = ["run", sys.executable, "-m", "vissl_tb", "run", sys.executable, "-c", textwrap.dedent(source)]
    done = cli(*twice, env={"PYTHONPATH": str(tmp_path)}, code=7)
    assert (done.stdout, done.stderr) == ("the site has its own []\n", "")


def test_the_command_gets_default_signals():
    status = cli("run", "--", "cat", "/proc/self/status").stdout
    ignored = int(dict(line.split(":", 1) for line in status.splitlines())["SigIgn"], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


@pytest.mark.parametrize(("name", "code"), [("no-such-program", 127), (os.devnull, 126), ("train.py", 127)])
def test_a_command_that_cannot_run_gets_one_line(name, code):
    (line,) = cli("run", "--", name, code=code).stderr.splitlines()
    assert f"cannot run {name!r}" in line and ("python train.py" in line) == name.endswith(".py")


def test_a_run_goes_on_through_a_dozen_folders_and_a_torn_record(tmp_path):
    source = """
        import os, sys
        from torch.utils.tensorboard import SummaryWriter

        number = int(sys.argv[1])
        writer = SummaryWriter(f"version_{number}")
        for step in range(3 * number, 3 * number + 5):
            writer.add_scalar("loss", step, step)
        writer.flush()
        os._exit(0)
    """
    log = tmp_path / "tb_logs" / "local"
    for number in range(12):
        under_run(source, number, checkpoint_dir=tmp_path, cwd=tmp_path)
        if number == 10:
            next((log / "vissl_tb.folders").iterdir()).with_name("e3b0c44298-11").touch()
    assert curves(log) == {"loss": [(step, step) for step in range(38)]}
    assert [path.parent.name for path in tmp_path.glob("version_*/*")] == ["version_11"]


def test_secrets_among_hyperparameters_are_not_stored(tmp_path):
    source = """
        import tensorboardX
        from torch.utils.tensorboard import SummaryWriter, summary

        given = {"note": "use Zq8xW3mK9pL2", "hub_token": "Zq8xW3mK9pL2", "tokenizer": "gpt2", "lr": 0.5}
        for name, writer_class in (("torch", SummaryWriter), ("x", tensorboardX.SummaryWriter)):
            with writer_class(name) as writer:
                writer.add_hparams(given, {"score": 1})
        with SummaryWriter("lightning") as writer:  # its logger builds the events itself
            for part in summary.hparams(given, {"score": 1}):
                writer.file_writer.add_summary(part)
    """
    under_run(source, cwd=tmp_path)
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(b"gpt2" in it for it in stored) >= 3 and not [it for it in stored if b"Zq8xW3" in it]
    (row,) = json.loads(command("runs", tmp_path / "lightning", "--json"))
    assert row["hparams"] == {"note": "use ***", "hub_token": "***", "tokenizer": "gpt2", "lr": 0.5}


@pytest.mark.parametrize("jobs", ["1 1 1", "1 2 3"], ids=["requeued", "resubmitted"])
@pytest.mark.parametrize("variable", ["RANK", "WORKER"])
def test_processes_that_resume_at_the_same_moment_each_go_on_with_a_run(tmp_path, variable, jobs):
    source = """
        import os, pathlib, sys, time
        from torch.utils.tensorboard import SummaryWriter

        number, rank = int(sys.argv[1]), int(os.getenv("RANK") or os.environ["WORKER"])
        writer = SummaryWriter(f"runs/{number}-host{(rank + number) % 3}")

        def meet(name):
            pathlib.Path(f"{name}-{number}-{rank}").touch()
            while len(list(pathlib.Path().glob(f"{name}-{number}-*"))) < 3:
                time.sleep(0.001)

        meet("ready")
        for step in range(10 * number, 10 * number + 15):
            writer.add_scalar("loss", rank if "RANK" in os.environ else 0, step)
        writer.flush()
        meet("done")
        os._exit(0)
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(source))
    for number, job in enumerate(jobs.split()):
        env = {**os.environ, **swap_variables(tmp_path), "VISSL_TB_JOB_ID": job, "WORLD_SIZE": "3"}
        environments = [{**env, variable: str(rank)} for rank in range(3)]
        assert run_together(TORCH, [script, number], environments, tmp_path / "output", tmp_path) == [0] * 3
    (experiment,) = experiments_under(tmp_path / "tb_logs")
    joined = [CurveReaders(bool).joined(segments_of(runs))["loss"] for runs in experiment.runs.values()]
    assert sorted((list(it.values), list(it.steps)) for it in joined) == [
        ([rank * (variable == "RANK")] * 35, list(range(35))) for rank in range(3)
    ]


@pytest.mark.parametrize("pause_sec", [0, 0.005])
@pytest.mark.parametrize("folder", ["runs/fixed", "runs/{}"])
def test_ranks_that_log_one_tag_to_one_folder_hide_no_point_of_each_other(tmp_path, folder, pause_sec):
    source = """
        import os, pathlib, sys, time
        from torch.utils.tensorboard import SummaryWriter

        number, rank = int(sys.argv[1]), int(os.environ["RANK"])

        def meet(name):
            pathlib.Path(f"{name}-{number}-{rank}").touch()
            while len(list(pathlib.Path().glob(f"{name}-{number}-*"))) < 3:
                time.sleep(0.001)

        meet("ready")
        writer = SummaryWriter(sys.argv[2].format(number))
        for step in range(10 * number, 10 * number + 15):
            writer.add_scalar("loss", 1000 * number + 100 * rank + step, step)
            time.sleep(float(sys.argv[3]))
        writer.flush()
        meet("done")
        os._exit(0)
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(source))
    env = {**os.environ, **swap_variables(tmp_path), "WORLD_SIZE": "3"}
    for number in range(3):
        environments = [{**env, "RANK": str(rank)} for rank in range(3)]
        arguments = [script, number, folder, pause_sec]
        assert run_together(TORCH, arguments, environments, tmp_path / "output", tmp_path) == [0] * 3
    assert sorted({value for _, value in curves(tmp_path / "tb_logs/local")["loss"]}) == [
        1000 * number + 100 * rank + step
        for number in range(3)
        for rank in range(3)
        for step in range(10 * number, 10 * number + (15 if number == 2 else 10))
    ]
