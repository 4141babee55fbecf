"""The real Lightning and Hugging Face trainers: killed between checkpoints, resumed, and compared."""

import importlib
import signal
import sys

import pytest
import torch

from vissl_tb import read_scalars
from vissl_tb.log.read.index import load_index

from support.children import Child
from support.commands import command
from support.fork_server import TORCH
from support.logs import accumulator, curves, event_files, histogram_steps, raw_points
from support.processes import PROGRAMS, forked_python
from support.ranks import run_ranks
from support.sharding import FSDP2_ON_CPUS

pytestmark = pytest.mark.slow
RESUMES_ON_CPU_RANKS = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="torch 2.4 cannot load Trainer's optimizer onto cpu:0"
)


@pytest.mark.parametrize(
    ("world_size", "kind"), [(1, "ours"), (2, "ours"), pytest.param(2, "sharded", marks=FSDP2_ON_CPUS)]
)
def test_lightning(tmp_path, world_size, kind):
    def train(name, kill_at, logger=kind, job="7"):
        arguments = (tmp_path / name, world_size, kill_at, logger)
        printed = run_ranks(world_size, "lightning_job.py", *arguments, killed=kill_at >= 0, job=job)
        assert "vissl_tb:" not in printed
        return tmp_path / name / "tb_logs" / ("stock" if logger == "stock" else "7")

    unbroken = train("unbroken", -1)
    train("resumed", 27)
    resumed = train("resumed", -1, job="8")  # a new job, which follows the checkpoint
    found = curves(resumed)
    assert [step for step, _ in found["train/loss_step"]] == list(range(1, 40, 2))
    assert len(raw_points(resumed, "train/loss_step")) == 23
    assert found == curves(unbroken)
    batches = curves(resumed / "validation_batches")
    assert len(batches["val/loss_step"]) == 12
    assert batches == curves(unbroken / "validation_batches")
    assert histogram_steps(resumed, "Parameters/layer.weight") == [9, 19, 29, 39]
    assert {"sanity/text_summary", "_hparams_/session_start_info"} <= set(
        accumulator(resumed).Tags()["tensors"]
    )
    assert len(event_files(resumed)) == 1 and read_scalars(resumed)["Speed/data_ms"]
    if world_size == 1:
        stock = {tag: sorted(set(curve)) for tag, curve in curves(train("stock", -1, "stock")).items()}
        assert stock.items() <= {**found, **batches}.items()


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=RESUMES_ON_CPU_RANKS)])
def test_transformers(tmp_path, world_size):
    def train(name, kill_at, job="7"):
        run_ranks(world_size, "transformers_job.py", tmp_path / name, kill_at, killed=kill_at >= 0, job=job)
        return tmp_path / name / "tb_logs" / "7"

    def without_timings(log_dir):
        unsteady = ("runtime", "per_second", "train/train_loss")  # the last is this attempt's mean
        return {tag: curve for tag, curve in curves(log_dir).items() if not tag.endswith(unsteady)}

    unbroken = train("unbroken", -1)
    train("resumed", 17)
    resumed = train("resumed", -1, job="8")
    found = without_timings(resumed)
    assert [step for step, _ in found["train/loss"]] == list(range(2, 31, 2))
    assert [step for step, _ in found["eval/loss"]] == list(range(0, 31, 5))
    assert "test/loss" in found and read_scalars(resumed)["Speed/data_ms"]
    assert len(raw_points(resumed, "train/loss")) == 18 and " 30/30 " in command("runs", resumed)
    assert found == without_timings(unbroken)
    assert histogram_steps(resumed, "Gradients/classifier.weight") == [10, 20, 30]
    assert [attempt.start_step for attempt in load_index(resumed).overview.attempts] == [0, 11, None]


@pytest.mark.parametrize(
    ("program", "arguments", "tag", "steps", "resumed_at"),
    [
        ("lightning_job.py", "2 {} ours", "train/loss_step", range(1, 40, 2), 14),
        pytest.param(
            "transformers_job.py", "{}", "train/loss", range(2, 31, 2), 15, marks=RESUMES_ON_CPU_RANKS
        ),
    ],
    ids=["lightning", "transformers"],
)
def test_a_signal_to_one_rank_stops_the_trainer_on_all(tmp_path, program, arguments, tag, steps, resumed_at):
    for signal_at, code in ((13, 128 + signal.SIGTERM), (-1, 0)):
        run_ranks(
            2, "guarded.py", PROGRAMS / program, tmp_path, *arguments.format(signal_at).split(), code=code
        )
    log_dir = tmp_path / "tb_logs" / "7"
    assert [step for step, _ in raw_points(log_dir, tag)] == list(steps)
    first, second, *_ = load_index(log_dir).overview.attempts
    assert (first.ended, second.start_step) == ("signalled", resumed_at)


@pytest.mark.parametrize("framework", ["accelerate", "lightning", "transformers", "deepspeed", "vissl"])
def test_a_missing_framework_names_its_extra(framework):
    def main():
        sys.modules[framework] = sys.modules["pytorch_lightning"] = None
        with pytest.raises(ModuleNotFoundError) as raised:
            importlib.import_module(f"vissl_tb.integrations.{framework}")
        return str(raised.value)

    assert f"vissl-tb[{framework}]" in Child(main).result()


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("kind", ["accelerate", "fabric"])
def test_a_loop_of_ones_own(tmp_path, kind, world_size):
    for name, kill_at in (("unbroken", -1), ("resumed", 7), ("resumed", 17), ("resumed", -1)):
        printed = run_ranks(world_size, "loop_job.py", tmp_path / name, kill_at, kind, killed=kill_at > 0)
        assert "vissl_tb:" not in printed
    unbroken, resumed = (tmp_path / name / "tb_logs" / "7" for name in ("unbroken", "resumed"))
    assert len(curves(unbroken)["loss"]) == 15 and len(raw_points(resumed, "loss")) == 21
    assert (curves(resumed), len(event_files(resumed))) == (curves(unbroken), 1)


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_program_that_uses_pytorch_lightning(tmp_path, is_alone):
    source = """
        import pytorch_lightning
        from pytorch_lightning.demos.boring_classes import BoringModel
        from vissl_tb.integrations.lightning import TensorboardLogger
        assert issubclass(TensorboardLogger, pytorch_lightning.loggers.TensorBoardLogger)
        pytorch_lightning.Trainer(logger=TensorboardLogger("."), max_steps=3).fit(BoringModel())
    """
    if is_alone:  # and the adapter is imported first
        hidden = 'import sys; sys.modules["lightning"] = None; import vissl_tb.integrations.lightning'
        source = f"\n        {hidden}{source}"
    forked_python(source, cwd=tmp_path, preloaded=TORCH)
    assert curves(tmp_path / "tb_logs" / "local")["Training/Learning_rate"]


def test_with_no_trainer_calls_with_no_step_are_not_lost(tmp_path):
    source = """
        from vissl_tb.integrations.lightning import TensorboardLogger
        first, second, third = (TensorboardLogger(".", job_id=name) for name in "abc")
        first.log_metrics({"score": 1})
        second.experiment.add_scalar("score", 1)
        third.log_hyperparams({"rate": 0.5})
    """
    forked_python(source, cwd=tmp_path)
    assert "_hparams_/session_start_info" in accumulator(tmp_path / "tb_logs" / "c").Tags()["tensors"]
    assert [curves(tmp_path / "tb_logs" / name) for name in "ab"] == [{"score": [(0, 1)]}] * 2
