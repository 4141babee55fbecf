"""The hook as the framework adapters use it, with a few methods that are not public."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from vissl_tb.api.attempt import LogTarget
from vissl_tb.api.hook import TensorboardHook
from vissl_tb.api.writer import writer_for
from vissl_tb.common.file_names import EVALUATION_SUB_RUN
from vissl_tb.common.records import UNIT_WEIGHT, CompletionRule, Scalars
from vissl_tb.common.text import path_component
from vissl_tb.config.options import Options
from vissl_tb.device.cuda import refuses_capture
from vissl_tb.device.values import read_amount, read_metrics, read_step, read_weight
from vissl_tb.probes.probe import Backward, TrainingSetup


class FrameworkHook(TensorboardHook):
    """A `TensorboardHook` that also knows of epochs, evaluations and a framework's own folders."""

    folder_of: Callable[[str], Path] | None = None  # maps a job id to the log's folder, in place of ours
    _is_users_loop = False

    def _log_dir_of(self, job_id: str) -> Path:
        return super()._log_dir_of(job_id) if self.folder_of is None else self.folder_of(job_id)

    @property
    def accumulates(self) -> bool:
        """Return whether `AGGREGATE` or `LOG_TOTALS` needs each step's values."""
        return bool(self._options.enabled and (self._options.aggregate or self._options.log_totals))

    def accumulate(self, step: int, metrics: Mapping[Any, Any], samples: Any, tokens: Any = None) -> None:
        """Give a step's values to `AGGREGATE` and `LOG_TOTALS` alone, after a `mark_step` for it."""
        attempt = self._started()
        if attempt.step_values is None or refuses_capture(attempt.reporter):
            return
        samples = None if samples is None else read_amount("batch_size", samples)
        tokens = None if tokens is None else read_amount("tokens", tokens)
        tags, values = read_metrics(metrics)
        weight = UNIT_WEIGHT if samples is None else read_weight(samples)
        if tags and weight is not None:
            attempt.step_values.put_metrics(step, time.time(), tags, values, weight, CompletionRule.LOG)
        attempt.step_values.put_amounts(step, time.time(), samples, tokens, CompletionRule.LOG)

    def start_counting_from_one(self, steps_done: int, max_steps: int, **training: Any) -> None:
        """Call `on_start` for a framework whose steps run from 1 to `max_steps`."""
        self._counts_from_one = True
        self.on_start(steps_done + 1 if steps_done else 0, max_steps=max_steps + 1, **training)

    def mark_step(self, step: int) -> None:
        """Call `on_step` for a framework that logs its metrics by itself. `accumulate` may follow."""
        self._sends_step_values = False
        self.on_step(step)

    @property
    def is_open(self) -> bool:
        return self._attempt is not None and not self._attempt.closed

    @property
    def log_end(self) -> int | None:
        """Return the log's last step, as of the last flush. It is None on ranks that do not write."""
        return self._attempt.log.end if self._attempt is not None and self._attempt.log is not None else None

    @property
    def options(self) -> Options:
        return self._options

    @property
    def job_id(self) -> str:
        return self._job_id or self._find_job_id()

    def log_evaluation(self, step: int, metrics: Mapping[Any, Any]) -> None:
        """Write rank 0's own values from a run that does not train.

        If the training has come further than `step`, they go to a sub-run, so that its curves stay as they
        are.
        """
        if self._options.enabled:
            record = Scalars(read_step(step), time.time(), *read_metrics(metrics), on_repeat="write")
            record.sub_run, record.only_below_end = EVALUATION_SUB_RUN, True
            self._started().put(record)

    def on_gradients(self, backward: Backward) -> None:
        """Call `on_backward`, together with what the adapter knows about the gradients."""
        self._on_backward(backward)

    def note_early_stop(self) -> None:
        """Say that the framework is ending the training on purpose, so that the job counts as finished."""
        if self._attempt is not None:
            self._attempt.is_early_stop = True

    def on_epoch_end(self, step: int) -> None:
        """Tell the probes that `step` was an epoch's last. Only a framework knows about epochs."""
        if self._training is not None:
            self._training.on_epoch_end(step)

    def side_writer(self, name: str, start_step: int) -> SummaryWriter:
        """Open a writer for a folder in the log that has its own step axis."""
        run_name = self._options.run_name
        options = replace(self._options, run_name=f"{run_name}_{name}" if run_name else name)
        directory = (self.log_dir.parent if run_name else self.log_dir) / path_component(
            options.run_name or ""
        )
        return writer_for(options, LogTarget(directory, start_step))

    def start_and_infer(self) -> None:
        """Start a run that has loaded no state, so that only its first points can show a resume."""
        if self._options.enabled:
            self._start(TrainingSetup(None), infers_start=True)
