import os
import pickle
import signal
import sys
from argparse import Namespace
from contextlib import nullcontext

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

import vissl_tb
from vissl_tb.integrations.lightning import TensorboardLogger
from vissl_tb.testing import fake_job

from support.health import job_in
from support.lightning_model import Model
from support.logs import accumulator, curves, raw_points
from support.processes import wait_for

pytestmark = pytest.mark.slow
QUIET = {
    "log_every_n_steps": 1,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def trainer(folder, logger=None, epochs=3, **options):
    logger, last = logger or TensorboardLogger(folder), ModelCheckpoint(save_last=True)
    return lightning.Trainer(
        logger=logger, default_root_dir=folder, max_epochs=epochs, callbacks=[last], **QUIET, **options
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer(folder := tmp_path_factory.mktemp("unbroken"), TensorboardLogger(folder, job_id="1")).fit(Model())
    found = curves(folder / "tb_logs" / "1")
    assert len(found["loss"]) == 30
    return found


@pytest.mark.parametrize(
    "arguments",
    [
        {"version": 3},
        {"name": "own", "version": "v", "sub_dir": "sub", "prefix": "p"},
        {"name": None, "version": 0},
    ],
)
def test_the_stock_arguments_give_the_stock_files(tmp_path, arguments):
    found = []
    for kind in (TensorboardLogger, TensorBoardLogger):
        logger = kind(save_dir=tmp_path / kind.__name__, log_graph=True, flush_secs=5, **arguments)
        trainer(tmp_path, logger, epochs=1).fit(Model())
        log_dir = tmp_path / logger.log_dir
        loss = [curve for tag, curve in curves(log_dir).items() if tag.endswith("loss")]
        hparams = yaml.safe_load((log_dir / "hparams.yaml").read_text())
        checkpoints = [
            str(it.relative_to(logger.save_dir)) for it in (tmp_path / kind.__name__).rglob("last.ckpt")
        ]
        found.append(
            (
                log_dir.relative_to(logger.save_dir),
                loss,
                hparams,
                checkpoints,
                accumulator(log_dir).Tags()["graph"],
            )
        )
    assert all(found[0]) and found[0] == found[1]
    assert TensorboardLogger(save_dir=tmp_path).log_dir == str(tmp_path / "lightning_logs" / "local")


def test_evaluations_and_folds_leave_each_others_curves(tmp_path, log_dir, unbroken):
    logger = TensorboardLogger(tmp_path)
    for scale in (2.0, 3.0, 1.0):
        (fitted := trainer(tmp_path, logger)).fit(model := Model(scale))
    logger.log_hyperparams({0.5: 1, "": {None: 2}})
    for _ in range(2):
        fitted.test(model, verbose=False)
        model.weight.data += 1
    trainer(tmp_path).validate(Model(), ckpt_path=fitted.checkpoint_callback.last_model_path, verbose=False)
    assert [curves(log_dir / name)["loss"][0] for name in ("earlier-1", "earlier-2", "")] == [
        (0, 4),
        (0, 9),
        (0, 1),
    ]
    assert curves(log_dir)["val_epoch"] == unbroken["val_epoch"] and len(raw_points(log_dir, "test")) == 2
    assert len(curves(log_dir / "evaluation")["val_epoch"]) == 1
    assert len(curves(log_dir / "validation_batches")["val_step"]) == 6


class RestoresLate(SingleDeviceStrategy):
    restore_checkpoint_after_setup = True


@pytest.mark.parametrize("strategy", [SingleDeviceStrategy, RestoresLate])
def test_a_resubmitted_job_finds_the_last_checkpoint_and_follows_it(tmp_path, unbroken, strategy):
    for job_id, epochs in (("1", 1), ("2", 2), ("3", 3)):
        logger = TensorboardLogger(tmp_path, job_id=job_id, follow_checkpoint=True)
        trainer(tmp_path, logger, epochs, strategy=strategy("cpu")).fit(Model(), ckpt_path="last")
    assert curves(tmp_path / "tb_logs" / "1") == with_last_steps(unbroken, 9, 19)
    assert len(curves(tmp_path / "tb_logs" / "1" / "validation_batches")["val_step"]) == 6


def test_the_cli_starts_again_under_one_job_id(tmp_path, log_dir, unbroken, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    logger = {"class_path": "vissl_tb.integrations.lightning.TensorboardLogger"}
    logger["init_args"] = {"checkpoint_dir": str(tmp_path), "csv": True}
    last = {"class_path": "ModelCheckpoint", "init_args": {"save_last": True}}
    for epochs in (1, 3):
        settings = {"logger": logger, "callbacks": [last], "max_epochs": epochs, **QUIET}
        LightningCLI(Model, args={"subcommand": "fit", "fit": {"trainer": settings, "ckpt_path": "last"}})
    assert curves(log_dir) == with_last_steps(unbroken, 9)
    assert (log_dir / "config.yaml").exists() and (log_dir / "csv").exists()


@pytest.mark.parametrize("guarded", ["SIGTERM", "SIGUSR1", None])
def test_a_signal_in_the_middle_of_a_step(tmp_path, unbroken, monkeypatch, guarded):
    """With no guard it is Lightning's own auto-requeue, and SLURM's TERM follows that."""
    requeued = tmp_path / "requeued"
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n[ $1 != requeue ] || {{ touch {requeued}; kill $PPID; }}")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for signal_at in (4, 13, None):
        model = Model()
        model.mid_step = lambda step, at=signal_at: (
            step == at and signal.raise_signal(signal.Signals[guarded or "SIGUSR1"])
        )
        with (
            fake_job("slurm", 1),
            pytest.raises(SystemExit) if signal_at else nullcontext(),
            vissl_tb.PreemptionGuard() if guarded else nullcontext(),
        ):
            trainer(tmp_path, plugins=[SLURMEnvironment()]).fit(model)
    assert curves(tmp_path / "tb_logs" / "1") == unbroken
    assert requeued.exists() == (guarded != "SIGTERM")
    assert [it["start_step"] for it in job_in(tmp_path / "tb_logs")["attempts"]] == [0, 5, 14]


def test_an_exit_on_term_under_launch_is_no_success(tmp_path):
    def train(cfg):
        model = Model()
        model.mid_step = lambda step: signal.raise_signal(signal.SIGTERM)
        trainer(tmp_path).fit(model)

    job = vissl_tb.launch(train, {"CHECKPOINT": {"DIR": str(tmp_path)}})
    wait_for(job.done, 200)
    assert not job.paths.result_pickle.exists() and job_in(tmp_path / "tb_logs")["state"] == "signalled"


@pytest.mark.parametrize("kind", [TensorboardLogger, TensorBoardLogger])
def test_with_no_trainer_the_folder_is_there_once_it_is_used(tmp_path, kind):
    kind(save_dir=tmp_path, name="own", version="used").experiment  # noqa: B018
    logger = kind(save_dir=tmp_path, name="own", version="v")
    logger.log_hyperparams({"rate": 0.5, 3.5: "key"})
    assert sorted(os.listdir(tmp_path / "own")) == ["used", "v"]
    logger.save()
    assert yaml.safe_load((tmp_path / "own/v/hparams.yaml").read_text()) == {"rate": 0.5, 3.5: "key"}
    logger.finalize("success")


def test_hyperparameters_that_yaml_cannot_hold_cost_a_warning(tmp_path, log_dir, warned):
    logger = TensorboardLogger(tmp_path)
    logger.log_hyperparams({5j: 1})
    trainer(tmp_path, logger, epochs=1).fit(Model())
    assert len(curves(log_dir)["loss"]) == 10 and warned() == warned("hparams.yaml") != []


def test_a_held_call_that_fails_costs_only_itself(tmp_path, log_dir, warned):
    logger = TensorboardLogger(tmp_path)
    logger.experiment.add_scalar("bad", "text")
    logger.experiment.add_scalar("good", 1.0)
    logger.log_metrics({"loss": 2.0}, 0)
    with pytest.raises(TypeError, match="'now'"):
        logger.log_metrics({"now": "text"}, 1)
    logger.finalize("success")
    assert curves(log_dir) == {"good": [(0, 1)], "loss": [(0, 2)]}
    assert len(warned()) == len(warned("'bad'")) == 1


class Sloped(lightning.LightningModule):
    def __init__(self, fused=False):
        super().__init__()
        self.weight, self.fused = torch.nn.Parameter(torch.ones(4)), fused

    def training_step(self, batch):
        return (self.weight * 0.25).sum()  # the gradient's norm is 0.5

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_norms_are_unscaled_and_unclipped(tmp_path, log_dir, warned, fused):
    fp16 = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    logger, clipping = TensorboardLogger(tmp_path, log_norms_every_n_iters=1), None if fused else 0.1
    trainer(tmp_path, logger, 1, plugins=[fp16], gradient_clip_val=clipping).fit(Sloped(fused), [0, 1])
    assert curves(log_dir)["Training/Gradient_norm"] == [(0, 0.5), (1, 0.5)]
    has_histogram = "Gradients/weight" in accumulator(log_dir).Tags()["histograms"]
    assert (has_histogram, len(warned("loss scale"))) == (not fused, fused)


def test_under_manual_optimization_there_are_no_gradient_norms(tmp_path, log_dir, warned):
    class Manual(Sloped):
        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.clip_gradients(self.optimizers(), 0.1)
            self.optimizers().step()

    (model := Manual()).automatic_optimization = False
    trainer(tmp_path, TensorboardLogger(tmp_path, log_norms_every_n_iters=1), 1).fit(model, [0, 1])
    assert "Training/Gradient_norm" not in curves(log_dir) and len(warned("manual optimization")) == 1


@pytest.mark.parametrize("batch", [-1, 2], ids=["just before", "inside"])
@pytest.mark.parametrize("interval", [1.0, 5], ids=["at the epoch's end", "in mid-epoch"])
def test_a_signal_in_a_validation_saves_within_a_batch_and_loses_no_point(tmp_path, log_dir, batch, interval):
    class Validating(Model):
        def val_dataloader(self):
            return DataLoader(range(8))

        def validation_step(self, value, index):
            super().validation_step(value)
            if self.global_step == signal_step:
                saved.append(bool(list(tmp_path.glob("hpc_ckpt_*"))))
                if index == batch:
                    signal.raise_signal(signal.SIGTERM)

    saved, signal_step, model = [], 15 if interval == 5 else 20, Validating()
    model.mid_step = lambda step: (
        (step, batch) == (signal_step - 1, -1) and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit), vissl_tb.PreemptionGuard():
        trainer(tmp_path, val_check_interval=interval).fit(model)
    assert saved == [index > batch for index in range(8)]
    resumed_at, signal_step = signal_step, None
    trainer(tmp_path, val_check_interval=interval).fit(Validating(), ckpt_path="last")
    trainer(tmp_path / "unbroken", val_check_interval=interval).fit(Validating())
    assert [attempt["start_step"] for attempt in job_in(log_dir)["attempts"]] == [0, resumed_at]
    unbroken = tmp_path / "unbroken" / "tb_logs" / "local"
    assert len(curves(unbroken)["val_epoch"]) >= 3 and curves(log_dir) == curves(unbroken)
    assert curves(log_dir / "validation_batches") == curves(unbroken / "validation_batches")


def test_a_test_run_logs_at_once_and_held_calls_keep_their_values(tmp_path, log_dir):
    class Reusing(Model):
        def setup(self, stage):
            self.value = torch.tensor(7.0)
            self.logger.experiment.add_scalar("early", self.value, 0)
            self.value.fill_(-1)

        def test_step(self, batch, index):
            self.logger.experiment.add_scalar("value", self.value.fill_(index), index)
            self.logger.experiment.flush()
            assert len(curves(log_dir)["value"]) == index + 1

    trainer(tmp_path).test(Reusing(), DataLoader(range(3)), verbose=False)
    assert curves(log_dir) == {"early": [(0, 7)], "value": [(0, 0), (1, 1), (2, 2)]}


@pytest.mark.parametrize("name", ["version", "name", "log_dir"])
def test_a_subclass_that_names_its_own_folder(tmp_path, name):
    found = []
    for base in (TensorBoardLogger, TensorboardLogger):

        def own(logger, base=base):
            return f"{base.log_dir.fget(logger)}/{logger.own}" if name == "log_dir" else logger.own

        logger = type("Own", (base,), {name: property(own)})(
            save_dir=(root := tmp_path / base.__name__), version=1
        )
        logger.own = "abc"
        trainer(tmp_path, logger, 1).fit(Model())
        found.append(
            [next(root.rglob(it)).parent.relative_to(root) for it in ("*tfevents*", "*.ckpt", "*.yaml")]
        )
    assert found[0] == found[1] and "abc" in str(found[0][0])


@pytest.mark.parametrize("kind", [lightning.fabric.loggers.TensorBoardLogger, TensorboardLogger])
def test_what_fabrics_own_logger_does(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("LOGS", str(tmp_path))
    logger = kind(root_dir="$LOGS", name="own", version=2, sub_dir="sub", prefix="p")
    assert (logger.root_dir, logger.log_dir) == ("$LOGS", str(tmp_path / "own" / "version_2" / "sub"))
    monkeypatch.chdir(tmp_path)
    logger.log_graph(torch.nn.Linear(2, 2), torch.ones(1, 2))
    for example, text in ((None, "is not set"), ({"a": 1}, "can't be traced")):
        with pytest.warns(UserWarning, match=text):
            logger.log_graph(torch.nn.Linear(2, 2), example)
    logger.log_hyperparams(
        Namespace(layer=torch.nn.Linear, array=torch.ones(2, 2), nested={"a": [1]}), {"m": 1}
    )
    logger.log_metrics({"float": 0.5, "tensor": torch.tensor(1), "dict": {"a": 2}}, 3)
    with pytest.raises(ValueError):
        logger.log_metrics({"text": "words"}, 3)
    pickle.dumps(logger)
    logger.finalize("success")
    assert accumulator(logger.log_dir).Tags()["graph"]
    assert curves(logger.log_dir) == {"p-m": [(0, 1)], "p-float": [(3, 0.5)], "p-tensor": [(3, 1)]}


def test_a_second_experiment_in_one_folder_gets_its_own_hparams_file(tmp_path):
    for scale in (2.0, 3.0):
        trainer(tmp_path, logger := TensorboardLogger(save_dir=tmp_path), 1).fit(Model(scale))
    files = [tmp_path / logger.log_dir / name for name in ("hparams-earlier-1.yaml", "hparams.yaml")]
    assert [yaml.safe_load(path.read_text()) for path in files] == [{"scale": 2}, {"scale": 3}]


@pytest.mark.parametrize("accumulated", [1, 2])
def test_aggregates_and_totals_are_exact_across_a_resume(tmp_path, accumulated):
    def fit(folder, epochs, **resume):
        logger = TensorboardLogger(folder, aggregate=["max"], log_totals=True, log_frequency=4)
        trainer(folder, logger, epochs, accumulate_grad_batches=accumulated).fit(Model(), **resume)
        return curves(folder / "tb_logs" / "local")

    expected = fit(tmp_path / "unbroken", 3)
    fit(tmp_path, 1)
    found = fit(tmp_path, 3, ckpt_path="last")
    assert expected["Training/Samples_seen"][:2] == [(0, accumulated), (4, 5 * accumulated)]
    assert expected["loss/max"][1] == (4, max(value for _, value in expected["loss"][1:5]))
    assert found["Training/Samples_seen"][-3:] == expected["Training/Samples_seen"][-3:]
    assert found["loss/max"][-2:] == expected["loss/max"][-2:]


def with_last_steps(unbroken, *steps):
    """Add the rate at the last step of each shorter `fit`, since that step is always written."""
    rates = unbroken["Training/Learning_rate"]
    return {**unbroken, "Training/Learning_rate": sorted([*rates, *((step, rates[0][1]) for step in steps)])}
