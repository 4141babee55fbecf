"""A callback for the Hugging Face `Trainer`, with the tags of its own `TensorBoardCallback`."""

import os
import sys
import traceback
from collections.abc import Sequence
from numbers import Real
from types import FrameType
from typing import Any

import torch

from vissl_tb.cluster.guard import entered_guard, reclaim_signals
from vissl_tb.integrations._framework import DataTimer, FrameworkHook, importing
from vissl_tb.probes.probe import Backward

with importing("transformers"):
    from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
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

    _trainer: Any = None  # while it trains
    _has_seen_gradients = False
    _batches: tuple[tuple[Any, Any, Any], ...] = ()  # of this step: each one's loss, samples and tokens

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
        model, optimizer = parts.get("model"), parts.get("optimizer")
        self._hook.start_counting_from_one(
            state.global_step, state.max_steps, model=model, optimizer=optimizer
        )
        self._is_training = True
        self._watch_trainer(sys._getframe(1))
        if not state.global_step:
            self._hook.writer.add_text("args", args.to_json_string())
            if hasattr(config := getattr(model, "config", None), "to_json_string"):
                self._hook.writer.add_text("model_config", config.to_json_string())  # type: ignore[union-attr]

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        """End the section `data`. The trainer loads batches between steps, after it has logged and saved."""
        self._timer.end()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        if self._is_stopping or ((guard := entered_guard()) is not None and guard.should_stop()):
            self._is_stopping = control.should_save = True
        self._timer.begin(self._hook)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        self._timer.begin(self._hook)
        if self._is_stopping:  # `train` must not return, or the program would take the model for finished
            self._end_training()
            raise SystemExit(1)  # the guard gives it its code

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        """Report the gradients, unless that was done when the trainer unscaled them in order to clip."""
        if not self._has_seen_gradients:
            is_untouched = not (args.max_grad_norm or args.fp16 or args.deepspeed)
            why = (
                "" if is_untouched else "this trainer shows only clipped or scaled ones; see train/grad_norm"
            )
            self._hook.on_gradients(Backward(state.global_step + 1, why_no_norms=why))
        self._has_seen_gradients = False

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        """After a signal, save at once, since a kill may come before the evaluation's end.

        Then save again.
        """
        guard = entered_guard()
        if self._trainer is not None and guard is not None and not self._is_stopping and guard.should_stop():
            self._is_stopping = True
            self._trainer._save_checkpoint(self._trainer.model, self._trainer._trial)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any) -> None:
        if self._is_stopping:
            control.should_save = True

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        """Report the step. The trainer counts it only afterwards."""
        self._hook.mark_step(state.global_step + 1)
        if self._batches:
            losses, samples, tokens = zip(*self._batches, strict=True)
            self._hook.accumulate(
                state.global_step + 1, {"train/loss": sum(losses)}, _sum_of(samples), _sum_of(tokens)
            )
            self._batches = ()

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
        stoppers = self._trainer.callback_handler.callbacks if self._trainer is not None else ()
        if any(
            getattr(it, "early_stopping_patience_counter", 0) >= getattr(it, "early_stopping_patience", 1)
            for it in stoppers
        ):
            self._hook.note_early_stop()
        self._end_training()

    def _end_training(self) -> None:
        self._hook.close()
        if self._trainer is not None:
            vars(self._trainer.accelerator).pop("unscale_gradients", None)
            if self._hook.accumulates:
                self._trainer.training_step = self._training_step
        self._trainer = None
        self._is_training = self._is_open = self._is_stopping = False

    def _watch_trainer(self, caller: FrameType) -> None:
        """Find the trainer. It gives callbacks neither itself nor an event just before it clips."""
        if (guard := entered_guard()) is not None:
            reclaim_signals(guard)  # from `enable_jit_checkpoint`, which exits with 0
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(caller))
        self._trainer = next((it for it in callers if isinstance(it, Trainer)), None)
        if self._trainer is not None:
            self._trainer.accelerator.unscale_gradients = self._unscale_and_report
        # Callbacks see no batch and no loss. After a `train` that raised, ours is still in place.
        if (
            self._trainer is not None
            and self._hook.accumulates
            and self._trainer.training_step != self._train_and_count
        ):
            self._training_step, self._trainer.training_step = (
                self._trainer.training_step,
                self._train_and_count,
            )
        self._batches = ()

    def _train_and_count(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one batch. The trainer scales its loss so that the batches of a step add up to the step's."""
        amounts = _samples_and_tokens(inputs)  # first, since a loss function may take entries out
        loss = self._training_step(model, inputs, *args, **kwargs)
        self._batches += ((loss.detach(), *amounts),)
        return loss

    def _unscale_and_report(self, *args: Any, **kwargs: Any) -> None:
        accelerator = self._trainer.accelerator
        type(accelerator).unscale_gradients(accelerator, *args, **kwargs)
        if not self._has_seen_gradients:
            self._has_seen_gradients = True
            self._hook.on_backward(self._trainer.state.global_step + 1)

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


def _samples_and_tokens(inputs: Any) -> tuple[Any, Any]:
    """Count a batch's samples, and its tokens without padding. None stands for what it does not show."""
    tensors = {name: it for name, it in dict(inputs).items() if isinstance(it, torch.Tensor) and it.ndim}
    first = tensors.get("input_ids", next(iter(tensors.values()), None))
    samples = None if first is None else len(first)
    if "attention_mask" in tensors and tensors["attention_mask"].ndim == 2:
        return samples, tensors["attention_mask"].ne(0).sum()
    return samples, tensors["input_ids"].numel() if "input_ids" in tensors else None


def _sum_of(amounts: Sequence[Any]) -> Any:
    return None if any(amount is None for amount in amounts) else sum(amounts)
