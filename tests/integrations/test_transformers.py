import signal

import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import vissl_tb
from vissl_tb.integrations.transformers import TensorboardCallback

from support.logs import curves, raw_points

pytestmark = pytest.mark.slow


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


class Signal(transformers.TrainerCallback):
    def __init__(self, number=signal.SIGUSR2):
        self.number = number

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 6:
            signal.raise_signal(self.number)


def trainer(folder, *callbacks, hook=None, **options):
    torch.manual_seed(0)
    data = [{"inputs": torch.ones(2), "labels": 1.0}] * 8
    steps = {
        "max_steps": 12,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 100,
    }
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to="none", disable_tqdm=True, **steps, **options
    )
    callbacks = [TensorboardCallback(**hook or {}), *callbacks]
    return transformers.Trainer(
        Model(2, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )


def test_inside_a_guard_it_saves_and_stops_at_the_next_step(tmp_path, log_dir):
    requeued = []
    with pytest.raises(SystemExit) as leaving, vissl_tb.PreemptionGuard(requeue=lambda: requeued.append(1)):
        trainer(tmp_path, Signal()).train()
    assert (leaving.value.code, requeued) == (128 + signal.SIGUSR2, [1])
    assert get_last_checkpoint(tmp_path).endswith("checkpoint-7")
    trainer(tmp_path).train(resume_from_checkpoint=True)
    trainer(tmp_path / "unbroken").train()
    assert len(expected := curves(tmp_path / "unbroken" / "tb_logs" / "local")["train/loss"]) == 12
    assert raw_points(log_dir, "train/loss") == expected


def test_later_evaluations_leave_the_training_curve(tmp_path, log_dir):
    (trained := trainer(tmp_path)).train()
    trained.model.weight.data += 1  # as when the best model is loaded
    trained.evaluate()
    trainer(tmp_path).evaluate()
    assert [step for step, _ in curves(log_dir)["eval/loss"]] == [4, 8, 12, 12]
    assert [step for step, _ in curves(log_dir / "evaluation")["eval/loss"]] == [0]


class Spiking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.sizes = torch.nn.Parameter(torch.ones(1)), iter([3.0, 3.0, 500.0, 3.0])

    def forward(self, inputs, labels):
        return {"loss": self.weight.sum() * next(self.sizes)}


@pytest.mark.parametrize("max_grad_norm", [1.0, 0.0])
def test_gradient_norms_are_from_before_clipping(tmp_path, log_dir, max_grad_norm):
    options = {"max_steps": 4, "max_grad_norm": max_grad_norm, "use_cpu": True, "report_to": "none"}
    data, callback = [{"inputs": 0.0, "labels": 0.0}] * 8, TensorboardCallback(log_norms_every_n_iters=1)
    arguments = transformers.TrainingArguments(tmp_path, **options)
    (trained := transformers.Trainer(Spiking(), arguments, train_dataset=data, callbacks=[callback])).train()
    assert curves(log_dir)["Training/Gradient_norm"] == [(1, 3), (2, 3), (3, 500), (4, 3)]
    assert "unscale_gradients" not in vars(trained.accelerator)


def test_a_signal_in_an_evaluation_saves_at_once_and_loses_no_point(tmp_path, log_dir):
    class SignalInEvaluation(transformers.TrainerCallback):
        def on_prediction_step(self, args, state, control, **_):
            saved.append(get_last_checkpoint(tmp_path) is not None)
            signal.raise_signal(signal.SIGTERM)

    saved = []
    with pytest.raises(SystemExit), vissl_tb.PreemptionGuard():
        trainer(tmp_path, SignalInEvaluation(), per_device_eval_batch_size=2).train()
    assert saved == [False, True, True, True]
    trainer(tmp_path).train(resume_from_checkpoint=True)
    assert [step for step, _ in raw_points(log_dir, "eval/loss")] == [4, 8, 12]


@pytest.mark.skipif(not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="too old")
def test_with_jit_checkpoints_a_stopped_job_does_not_look_finished(tmp_path):
    with pytest.raises(SystemExit) as leaving, vissl_tb.PreemptionGuard():
        trainer(tmp_path, Signal(signal.SIGTERM), enable_jit_checkpoint=True).train()
    assert leaving.value.code == 128 + signal.SIGTERM and get_last_checkpoint(tmp_path).endswith("-7")


def test_aggregates_and_totals_are_exact_across_a_resume(tmp_path, log_dir):
    hook = {"aggregate": ["mean"], "log_totals": True, "log_frequency": 4}
    options = {"hook": hook, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    with pytest.raises(SystemExit), vissl_tb.PreemptionGuard(requeue=False):
        trainer(tmp_path, Signal(), **options).train()
    trainer(tmp_path, **options).train(resume_from_checkpoint=True)
    found = curves(log_dir)
    assert found["Training/Samples_seen"] == [(4, 16), (8, 32), (12, 48)]
    mean = sum(value for _, value in found["train/loss"][4:8]) / 4
    assert found["train/loss/mean"][1] == (8, pytest.approx(mean, rel=1e-3))
