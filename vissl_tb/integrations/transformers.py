"""A callback for the Hugging Face `Trainer`, with the tags of its own `TensorBoardCallback`."""

import os
from numbers import Real
from typing import Any

import torch

from vissl_tb.api.framework_hook import FrameworkHook
from vissl_tb.cluster.guard import entered_guard
from vissl_tb.integrations._framework import DataTimer, importing

with importing("transformers"):
    from transformers import TrainerCallback, TrainerState, TrainingArguments
    from transformers.integrations.integration_utils import rewrite_logs
    from transformers.trainer_callback import ExportableState

__all__ = ["TensorboardCallback"]


class TensorboardCallback(TrainerCallback, ExportableState):
    """Replaces `report_to="tensorboard"`, and keeps curves exact across a resume.

    The log goes to `<output_dir>/tb_logs/<job id>`. Inside a `PreemptionGuard`, it also makes the trainer
    save and stop after a signal.

    Args:
        **options: The options of `vissl_tb.TensorboardHook`.

    Raises:
        TypeError: If an option is unknown.
        ValueError: If an option has a bad value.
    """

    def __init__(self, **options: Any) -> None:
        self._options = {
            key: os.fspath(it) if isinstance(it, os.PathLike) else it for key, it in options.items()
        }
        self._hook = FrameworkHook(".", **options)  # refuses a bad option now
        self._is_training = self._is_open = self._is_stopping = False
        self._timer = DataTimer()

    def state(self) -> dict[str, Any]:
        """Flush, and return the state to checkpoint.

        The trainer asks just before it completes a checkpoint.
        """
        return {"args": self._options, "attributes": {"hook_state": self._hook.state_dict()}}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        states: Any = state.stateful_callbacks
        saved = states.setdefault(type(self).__name__, {})  # the trainer fails to save if it is absent
        saved = saved[-1] if isinstance(saved, list) else saved
        self._make_hook(args, state)
        if state.global_step and saved:
            self._hook.load_state_dict(saved["attributes"]["hook_state"])
        # The trainer counts steps from 1, and a checkpoint covers its own step.
        start_step = state.global_step + 1 if state.global_step else 0
        model = parts.get("model")
        self._hook.on_start(
            start_step, model=model, optimizer=parts.get("optimizer"), max_steps=state.max_steps + 1
        )
        self._is_training = True
        if not start_step:
            self._hook.writer.add_text("args", args.to_json_string())
            if hasattr(config := getattr(model, "config", None), "to_json_string"):
                self._hook.writer.add_text("model_config", config.to_json_string())  # type: ignore[union-attr]

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        """End the section `data`. The trainer loads batches between steps, after it has logged and saved."""
        self._timer.end()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        if (guard := entered_guard()) is not None and guard.should_stop():
            self._is_stopping = control.should_save = True
        self._timer.begin(self._hook)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        self._timer.begin(self._hook)
        if self._is_stopping:  # `train` must not return, or the program would take the model for finished
            self._hook.close()
            self._is_training = self._is_open = self._is_stopping = False
            raise SystemExit(1)  # the guard gives it its code

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        """Report the step now, because by `on_step_end` the gradients are gone."""
        self._hook.on_step(state.global_step + 1)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        self._hook.on_epoch_end(state.global_step)
        self._timer.cancel()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        """Write the trainer's metrics, which it has merged over the ranks already."""
        if not self._is_open:  # an evaluation before or after training
            self._make_hook(args, state)
            self._hook.on_start(None)
        logs = rewrite_logs(parts["logs"])
        scalars = {tag: value for tag, value in logs.items() if _is_scalar(value)}
        if self._is_training:
            self._hook.log(state.global_step, scalars, reduce=None)
        else:
            self._hook.log_evaluation(state.global_step, scalars)
        for tag in logs.keys() - scalars.keys():
            self._hook.writer.add_text(tag, str(logs[tag]), state.global_step)
        if not self._is_training:
            self._hook.writer.flush()
        else:
            self._timer.begin(self._hook)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        self._hook.close()
        self._is_training = self._is_open = False

    def _make_hook(self, args: TrainingArguments, state: TrainerState) -> None:
        self._hook.close()
        trial = {"run_name": state.trial_name} if state.is_hyper_param_search else {}
        followed = self._hook.state_dict()
        self._hook = FrameworkHook(args.output_dir or ".", **{**trial, **self._options})
        if state.global_step:
            self._hook.load_state_dict(followed)
        self._is_open = True


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
