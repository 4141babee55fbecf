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
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 6:
            signal.raise_signal(signal.SIGUSR2)


def trainer(folder, *callbacks):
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
        folder, use_cpu=True, report_to="none", disable_tqdm=True, **steps
    )
    callbacks = [TensorboardCallback(), *callbacks]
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
