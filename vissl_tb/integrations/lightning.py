"""A Lightning logger, in place of `TensorBoardLogger`."""

import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from vissl_tb.core.problems import logger
from vissl_tb.hook import FrameworkHook, open_writer
from vissl_tb.integrations._framework import STATE_KEY, importing

with importing("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loggers import TensorBoardLogger

__all__ = ["TensorboardLogger"]

_COUNTS_KEY = f"{STATE_KEY}_batches"


class TensorboardLogger(TensorBoardLogger):
    """Takes the options of `TensorboardHook`. Like Lightning's own, it logs rank 0's values.

    Lightning knows where it resumes only at the first training batch, so earlier calls are held.
    """

    def __init__(self, checkpoint_dir: str | os.PathLike[str], **options: Any) -> None:
        self._hook = FrameworkHook(checkpoint_dir, **options)
        super().__init__(self._hook.options.checkpoint_dir, default_hp_metric=False)
        self._held: list[Callable[[], object]] | None = []  # None while the hook is started
        self._has_trainer = False
        self._batch_axis: str | None = None  # set while evaluation batches log by their own count
        self._batch_writers: dict[str, SummaryWriter] = {}
        self._batch_counts: dict[str, int] = {}

    @property
    def name(self) -> str:
        return "tb_logs"

    @property
    def version(self) -> str:
        log_dir = self._hook.log_dir
        return (log_dir.parent if self._hook.options.run_name else log_dir).name

    @property
    def log_dir(self) -> str:
        return str(self._hook.log_dir)

    @property
    def experiment(self) -> Any:
        return self._hook.writer if self._held is None else _HoldingWriter(self)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._held is not None and not self._has_trainer:
            logger.warning(
                "vissl_tb: no Trainer told TensorboardLogger where it resumes, so nothing is rewound"
            )
            self._start(None)
        if self._batch_axis is None:
            self._when_started(partial(self._hook.log, step or 0, dict(metrics), reduce=None))
        else:
            self._log_batch(self._batch_axis, metrics)

    def log_hyperparams(
        self, params: dict[str, Any] | Namespace, metrics: Any = None, step: int | None = None
    ) -> None:
        """Of `metrics`, only the names count: the HParams tab shows those tags' real curves."""
        self.hparams = {**dict(self.hparams), **(vars(params) if isinstance(params, Namespace) else params)}
        self._hook.log_hparams(self.hparams, metrics if isinstance(metrics, Mapping) else ())

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The one call that gives a logger its trainer, at the start of each fit or evaluation."""
        callbacks = model.trainer.callbacks
        if not any(isinstance(other, _Steps) and other.logger is self for other in callbacks):
            callbacks.append(_Steps(self))
        self._has_trainer = True
        checkpoint = model.trainer._checkpoint_connector._loaded_checkpoint
        if STATE_KEY in checkpoint:
            self._hook.load_state_dict(checkpoint[STATE_KEY])
        if model.trainer.state.fn == "fit":
            self._batch_counts.update(checkpoint.get(_COUNTS_KEY, {}))

    def save(self) -> None:
        """Lightning calls this after every `log_metrics`; the writer thread needs no reminder."""

    def finalize(self, status: str) -> None:
        if status == "finished":  # from Lightning's signal handler, after which training may go on
            self._flush()
            return
        if self._held:
            self._start(None)
        while self._batch_writers:
            self._batch_writers.popitem()[1].close()
        self._hook.close()
        self._held, self._has_trainer, self._batch_axis = [], False, None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": [], "_batch_writers": {}}

    def _log_batch(self, axis: str, metrics: Mapping[str, Any]) -> None:
        """In a sub-run, by a count that is checkpointed: Lightning's own starts from 0 at each resume."""
        step = self._batch_counts.get(axis, 0)
        self._batch_counts[axis] = step + 1
        if axis not in self._batch_writers:
            options = {**vars(self._hook.options), "job_id": self._hook.job_id}
            options["run_name"] = "_".join(filter(None, [options["run_name"], axis]))
            self._batch_writers[axis] = open_writer(start_step=step, **options)
        for tag, value in metrics.items():
            self._batch_writers[axis].add_scalar(tag, value, step)

    def _start(self, start_step: int | None, **training: Any) -> None:
        if self._held is not None:
            self._hook.on_start(start_step, **training)
            held, self._held = self._held, None
            for call in held:
                call()

    def _when_started(self, call: Callable[[], object]) -> None:
        if self._held is None:
            call()
        else:
            self._held.append(call)

    def _flush(self) -> dict[str, str]:
        for writer in self._batch_writers.values():
            writer.flush()
        return self._hook.state_dict()


class _HoldingWriter:
    """`experiment` before the start."""

    def __init__(self, owner: TensorboardLogger) -> None:
        self.log_dir = owner.log_dir
        self._owner = owner

    def get_logdir(self) -> str:
        return self.log_dir

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or not hasattr(SummaryWriter, name):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> None:
            self._owner._when_started(lambda: getattr(self._owner._hook.writer, name)(*args, **kwargs))

        return call


class _Steps(Callback):
    def __init__(self, owner: TensorboardLogger) -> None:
        self.logger = owner
        self._stepped_at: int | None = None
        self._saved = False

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *batch: Any) -> None:
        if self.logger._held is not None:
            optimizer = trainer.optimizers[0] if trainer.optimizers else None
            self.logger._start(
                _step_of(trainer), model=module, optimizer=optimizer, max_steps=_max_steps(trainer)
            )
        elif self._saved:  # Lightning logs a step after it has saved it
            self.logger._flush()
        self._saved = False

    def on_before_optimizer_step(self, trainer: Trainer, *others: Any) -> None:
        if (
            self.logger._held is None and _step_of(trainer) != self._stepped_at
        ):  # of several optimizers, the first
            self._stepped_at = _step_of(trainer)
            self.logger._hook.on_step(self._stepped_at)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._stepped_at is not None:
            self.logger._hook.on_epoch_end(self._stepped_at)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._stepped_at = None

    def on_validation_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        self.logger._batch_axis = "validation_batches"

    def on_test_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        self.logger._batch_axis = "test_batches"

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.logger._batch_axis = None

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.logger._batch_axis = None

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[STATE_KEY] = self.logger._flush()
        checkpoint[_COUNTS_KEY] = dict(self.logger._batch_counts)
        self._saved = True


def _step_of(trainer: Trainer) -> int:
    """The step that Lightning logs at. `global_step` counts each optimizer."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _max_steps(trainer: Trainer) -> int | None:
    steps = trainer.estimated_stepping_batches
    return int(steps) if 0 <= steps < float("inf") else None
