"""The callback that tells the logger of a `Trainer`'s steps and checkpoints, and stops it at a signal."""

import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from vissl_tb.cluster.guard import (
    PreemptionGuard,
    SignalAgreement,
    entered_guard,
    fewest_over_ranks,
    open_agreement,
    reclaim_signals,
)
from vissl_tb.cluster.signals import install_handler
from vissl_tb.common.file_names import EVALUATION_SUB_RUN, TEST_BATCHES_SUB_RUN, VALIDATION_BATCHES_SUB_RUN
from vissl_tb.common.reporting import logger
from vissl_tb.integrations._framework import STATE_KEY, DataTimer, DeferredHook
from vissl_tb.integrations.lightning import internals
from vissl_tb.integrations.lightning.internals import pl

_COUNTS_KEY = f"{STATE_KEY}_batches"


class StopBetweenSteps:
    """Stops the trainer for a `PreemptionGuard`. With no guard, it delays Lightning's own requeue."""

    def __init__(self) -> None:
        self._requeue: Any = None  # Lightning's own handler, which would save in the middle of a step
        self._agreement: SignalAgreement | None = None
        self._signal = 0
        self._has_saved = False
        self._checks_left = 0  # in this validation

    def prepare(self, trainer: Any) -> None:
        """Take the signals over. Call this after Lightning has set its handlers, which it later restores."""
        if (guard := entered_guard()) is not None:
            reclaim_signals(guard)
        elif (number := internals.auto_requeue_signal(trainer)) is not None:
            self._agreement = open_agreement()
            self._requeue = install_handler([number], self._note_signal)[number]

    def after_step(self, trainer: Any) -> None:
        """Save and stop if any rank has had a signal. This is a collective."""
        if (guard := entered_guard()) is not None:
            if self._save_after_signal(guard, trainer):
                internals.set_exiting(trainer, True)
        elif self._requeue is not None:
            (number,) = (self._agreement or SignalAgreement()).first_signals([self._signal])
            if number:
                requeue, self._requeue = self._requeue, None
                requeue(number, None)

    def before_validation(self, trainer: Any) -> None:
        """Let a validation end even after a signal, because Lightning would skip it on resuming."""
        self._checks_left = 0
        if self._has_saved:
            internals.set_exiting(trainer, False)
        elif (guard := entered_guard()) is not None:
            # Each check for a signal is a collective, so only the batches that all ranks have get one.
            count = sum(trainer.num_val_batches)
            if math.isinf(count):  # the loader has no length
                count = sys.maxsize if trainer.world_size == 1 else 0
            self._checks_left = fewest_over_ranks(guard, int(count))

    def before_validation_batch(self, trainer: Any) -> None:
        """After a signal, save at once, since a kill may come before the validation's end."""
        if self._checks_left and (guard := entered_guard()) is not None:
            self._checks_left -= 1
            self._save_after_signal(guard, trainer)

    def after_validation(self, trainer: Any) -> None:
        self._checks_left = 0
        if self._has_saved:
            internals.save_for_resume(trainer)
            internals.set_exiting(trainer, True)

    def _save_after_signal(self, guard: PreemptionGuard, trainer: Any) -> bool:
        """Save if there was a signal, unless that is done already. Return whether there was one."""
        if not self._has_saved and guard.should_stop():
            self._has_saved = True
            internals.save_for_resume(trainer)
        return self._has_saved

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
        self._requeue = self._agreement = None
        self._has_saved = False

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number


class TrainerCallback(pl.Callback):
    """Drives the hook from a trainer's events.

    Lightning knows where it resumes only at the first training batch, so the hook starts there.
    """

    def __init__(
        self,
        deferred: DeferredHook,
        on_started: Callable[[], None],
        with_prefix: Callable[[Mapping[str, Any]], Mapping[str, Any]],
    ) -> None:
        self._deferred, self._hook, self._on_started = deferred, deferred.hook, on_started
        self._is_fitting = True
        self._stepped_at: int | None = None
        self._with_prefix = with_prefix
        self._samples: int | None = 0  # in the batches of this step; None if they cannot be counted
        self._is_accumulated = True  # the latest step's values have gone to `AGGREGATE` and `LOG_TOTALS`
        self._has_saved = False
        self._timer, self._stopping = DataTimer(), StopBetweenSteps()
        self._batch_axis: str | None = None  # set while evaluation batches log by their own count
        self._batch_writers: dict[str, SummaryWriter] = {}

    def join(self, trainer: Any) -> None:
        """Add this callback to the trainer, in place of an earlier one of the same logger."""
        others = [
            it
            for it in trainer.callbacks
            if not (isinstance(it, TrainerCallback) and it._deferred is self._deferred)
        ]
        trainer.callbacks[:] = [*others, self]
        self._deferred.is_driven, self._is_fitting = True, trainer.state.fn == "fit"
        if self._is_fitting:
            self._deferred.counts.clear()
        if checkpoint := internals.loaded_checkpoint(trainer):
            self.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        for callback in others:
            internals.let_cli_overwrite_its_config(callback)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Write the metrics that Lightning has given to the logger."""
        if self._batch_axis is not None:
            self._log_batch(self._batch_axis, metrics)
        elif self._is_fitting:
            self._deferred.log(step, metrics)
        else:
            self._deferred.call(step, partial(self._hook.log_evaluation, step, metrics))

    def close(self) -> None:
        while self._batch_writers:
            self._batch_writers.popitem()[1].close()

    def _count_samples(self, batch: Any) -> None:
        try:
            self._samples = None if self._samples is None else self._samples + internals.batch_size_of(batch)
        except Exception:  # Lightning raises its own kind for a batch that holds no tensor
            self._samples = None
            logger.warning("vissl_tb: Lightning cannot tell the size of a batch, so samples are not counted")

    def _accumulate(self, trainer: Any) -> None:
        if not self._is_accumulated and self._stepped_at is not None:
            metrics = self._with_prefix(internals.metrics_of_batch(trainer))
            self._hook.accumulate(self._stepped_at, metrics, self._samples)
            self._is_accumulated, self._samples = True, None if self._samples is None else 0

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if STATE_KEY in checkpoint:
            self._hook.load_state_dict(checkpoint[STATE_KEY])
        if self._is_fitting:
            self._deferred.counts.update(checkpoint.get(_COUNTS_KEY, {}))

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._accumulate(trainer)  # a checkpoint callback sees a batch's end before we do
        self._flush()
        checkpoint[STATE_KEY], checkpoint[_COUNTS_KEY] = self._hook.state_dict(), dict(self._deferred.counts)
        self._has_saved = True

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._stopping.prepare(trainer)
        internals.watch_fetches(trainer, self._begin_fetch, self._end_fetch)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *others: Any) -> None:
        if self._hook.accumulates:
            self._count_samples(batch)
        if not self._deferred.is_started:
            optimizer, steps = next(iter(trainer.optimizers), None), trainer.estimated_stepping_batches
            model = internals.model_with_parameters(trainer, module)
            max_steps = int(steps) if 0 <= steps < float("inf") else None
            self._deferred.start(
                internals.logging_step(trainer), model=model, optimizer=optimizer, max_steps=max_steps
            )
            self._on_started()
        elif self._has_saved:  # Lightning logs a step after it has saved it
            self._flush()
        self._has_saved = False

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        step = internals.logging_step(trainer)
        if self._deferred.is_started and step != self._stepped_at:  # of several optimizers, only the first
            self._stepped_at = step
            self._hook.on_gradients(internals.describe_gradients(trainer, module, optimizer, step))
            self._hook.mark_step(step)
            self._is_accumulated = not self._hook.accumulates

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        self._accumulate(trainer)
        if not internals.is_accumulating(trainer):
            self._stopping.after_step(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self._stepped_at is not None:
            self._hook.on_epoch_end(self._stepped_at)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if any(
            getattr(it, "stopped_epoch", 0) or getattr(it, "stopping_reason_message", "")
            for it in trainer.callbacks
        ):
            self._hook.note_early_stop()
        self._stepped_at = None
        self._stopping.close()
        internals.stop_watching_fetches(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._deferred.close(exception)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not self._is_fitting:
            self._deferred.start(None)
        elif self._deferred.is_started and not trainer.sanity_checking:
            self._stopping.before_validation(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._stopping.after_validation(trainer)

    def on_test_start(self, trainer: Any, module: Any) -> None:
        self._deferred.start(None)

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        self._deferred.start(None)

    def on_validation_batch_start(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        self._stopping.before_validation_batch(trainer)

    def on_validation_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        self._batch_axis = VALIDATION_BATCHES_SUB_RUN

    def on_test_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        self._batch_axis = TEST_BATCHES_SUB_RUN

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._batch_axis = None

    def on_test_epoch_end(self, trainer: Any, module: Any) -> None:
        self._batch_axis = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batch_writers": {}, "_timer": DataTimer(), "_stopping": StopBetweenSteps()}

    def _begin_fetch(self) -> None:
        self._timer.begin(self._hook)

    def _end_fetch(self) -> None:
        self._timer.end()

    def _log_batch(self, axis: str, metrics: Mapping[str, Any]) -> None:
        """Write one evaluation batch's metrics to a sub-run, with the batch count as the step.

        The count is our own and is checkpointed, because Lightning's starts from 0 at each resume.
        """
        step = self._deferred.counts[axis]
        self._deferred.counts[axis] += 1
        if axis not in self._batch_writers:
            # An evaluation by itself may count from 0 again, which must not supersede the training's.
            is_apart = axis == VALIDATION_BATCHES_SUB_RUN and not self._is_fitting
            name = f"{EVALUATION_SUB_RUN}_{axis}" if is_apart else axis
            self._batch_writers[axis] = self._hook.side_writer(name, step)
        for tag, value in metrics.items():
            self._batch_writers[axis].add_scalar(tag, value, step)

    def _flush(self) -> None:
        for writer in self._batch_writers.values():
            writer.flush()
        self._hook.flush()
