"""`TensorboardHook`, which takes a training loop's values, checks them, and hands them to the attempt."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.tensorboard import SummaryWriter

from vissl_tb.api.attempt import Attempt, LogTarget, error_in_flight
from vissl_tb.api.hook_attempt import HookAttempt
from vissl_tb.api.hook_state import HookState
from vissl_tb.api.short_path import ShortPath
from vissl_tb.api.writer import LogWriter, null_writer, put_hparams, writer_for
from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.common.records import (
    UNIT_WEIGHT,
    CompletionRule,
    Hparam,
    RankScalars,
    Reduction,
    Scalars,
    Tags,
)
from vissl_tb.common.reporting import InputError
from vissl_tb.config.options import Options, takes_options
from vissl_tb.config.schema import options_of
from vissl_tb.device.compiling import is_compiling, never_compiled, run_uncompiled
from vissl_tb.device.cuda import gpu, refuses_capture
from vissl_tb.device.values import read_amount, read_hparams, read_metrics, read_step, read_tag, read_weight
from vissl_tb.probes.probe import Backward, Step, TrainingSetup

_REDUCTIONS = {it.value: it for it in (Reduction.MEAN, Reduction.SUM, Reduction.MIN, Reduction.MAX)}


class TensorboardHook:
    """Logs a job's metrics so that a preempted run reads like an unbroken one. Use it on every rank:

        with TensorboardHook(checkpoint_dir) as hook:
            hook.load_state_dict(checkpoint["hook"])            # when resuming
            hook.on_start(start_step, model=model, optimizer=optimizer)
            for step in range(start_step, max_steps):
                ...                                             # forward, backward, optimizer.step()
                hook.on_step(step, {"Training/Loss": loss})
                if step % 100 == 99:
                    hook.log(step, {"Testing/accuracy": accuracy})
                    save({"next_step": step + 1, "hook": hook.state_dict()})

    Making a hook touches no file and starts no thread. Only rank 0 writes, from `on_start` on.

    Args:
        checkpoint_dir: The job's checkpoint folder. The log goes to `tb_logs/<job id>` inside it.
        enabled: If false, every method does nothing.
        log_frequency: `on_step` writes when the step reaches or crosses a multiple of this.
        aggregate: A list from "mean", "min" and "max". Each metric of `on_step` also gets `<tag>/mean` and so
            on, over the steps since the last written one.
        log_totals: Write `Training/Samples_seen` and `Training/Tokens_seen`, over all ranks and steps.
        log_params: Write histograms of the model's parameters.
        log_params_gradients: Write histograms of their gradients.
        log_params_every_n_iters: Steps between histograms. 0 is never, and -1 is at the end of each epoch,
            which only the framework adapters know.
        log_norms_every_n_iters: Steps between the L2 norms of parameters and gradients. 0 is never.
        peak_tflops: One GPU's peak, for `Speed/MFU`. None looks it up by the GPU's name.
        log_system_every_sec: Seconds between the `System/` tags of CPU, memory and GPU use. 0 is never.
        stall_after_sec: Raise the alert `stall` after this long with no sign of life. 0 is never. None is
            10 minutes or five times the longest pause so far, but before the process group's timeout.
        activations_every_n_iters: Steps between the statistics of each layer's output. 0 is never.
        flush_every_n_min: Minutes between syncs to the disk, besides those at checkpoints. Points reach the
            OS within about a second in any case.
        log_root: Put logs under this folder, in place of `checkpoint_dir`.
        job_id: Name the log with this id, in place of the scheduler's.
        job_resolver: Ask only this scheduler or registered resolver for the job id.
        follow_checkpoint: Go on in the log of the job that saved the loaded state, even under a new job id.
        run_name: Write to a folder of this name inside the job's log, as for a second step axis.
        branch: Write to a folder of this name that begins as a copy of the job's curves below `start_step`.
            Use it to go back to an older checkpoint and keep both curves.
        ordered: If false, steps may come in any order and from several processes, as from evaluation jobs.
        standalone: Write from this process whatever its rank is, and merge with no other rank.
        append: If false, never reopen an event file. Some mounts of object stores need that.
        csv: Also write each scalar tag to a CSV file, at full precision.
        timeout_sec: The longest that `flush`, `state_dict` and `close` wait for the disk and other ranks.
        strict: Raise a storage error from the next call, in place of only warning.

    Raises:
        TypeError: If an option is unknown.
        ValueError: If an option has a bad value.
    """

    _training: HookAttempt | None = None  # it is `_attempt`, unless that only records an early failure
    _short_path: ShortPath | None = None
    _sends_step_values = True  # from `on_step`; an adapter may learn them only later in the step
    _is_users_loop = True  # and not a framework's, whose adapter knows the order of its calls
    _counts_from_one = False  # as some frameworks do

    @takes_options
    def __init__(self, checkpoint_dir: str | os.PathLike[str], **options: Any) -> None:
        self._options = Options.of(checkpoint_dir=checkpoint_dir, **options)
        self._loaded = HookState()
        self._job_id: str | None = None
        self._early_hparams: dict[str, Hparam] = {}
        self._early_hparam_metrics: list[str] = []
        self._attempt: Attempt | None = None
        self._writer: SummaryWriter | None = None

    @classmethod
    def from_config(cls, cfg: Mapping[Any, Any]) -> "TensorboardHook":
        """Make a hook from a config's `HOOKS.TENSORBOARD_SETUP`, `CHECKPOINT.DIR` and `LOG_FREQUENCY`.

        Args:
            cfg: What `load_config` returns, an OmegaConf node or a plain mapping.

        Returns:
            The hook. It is disabled unless `USE_TENSORBOARD` is true.

        Raises:
            ConfigError: If a key is misspelt or has a bad value.
        """
        return cls(**vars(options_of(cfg)))

    @property
    def log_dir(self) -> Path:
        """The log's folder. It is the same on all ranks, and does not change after `on_start`."""
        return self._log_dir_of(self._job_id or self._find_job_id())

    @property
    def branch(self) -> str | None:
        """The option `branch`, by which an `AtomicCheckpointer` keeps its files apart from the parent's."""
        return self._options.branch

    def is_lone_task(self) -> bool:
        """Find out whether this task has its folder to itself, though it is not rank 0. This may flush.

        Returns:
            Whether it is a run of its own, with no process group. An `AtomicCheckpointer` then saves for it.
        """
        attempt = self._attempt
        if attempt is None or attempt.log is None or not attempt.may_be_lone_task:
            return False
        attempt.flush()
        return attempt.log.is_open

    @property
    def writer(self) -> SummaryWriter:
        """A `SummaryWriter` for this log, for images, text and the like. On other ranks it does nothing.

        Raises:
            RuntimeError: If `on_start` has not been called.
        """
        if not self._options.enabled:
            self._writer = self._writer or null_writer(self.log_dir)
        if self._writer is None:
            raise RuntimeError("call on_start before using the hook's writer")
        return self._writer

    def on_start(
        self,
        start_step: int | None,
        *,
        model: nn.Module | None = None,
        optimizer: Any = None,
        max_steps: int | None = None,
    ) -> None:
        """Open the log and begin an attempt. Call this on every rank, after loading a checkpoint.

        Args:
            start_step: The first step that this attempt will log: 0 in a new job, or the step after the
                checkpoint. Earlier attempts' points from this step on are superseded. None keeps them all,
                which suits an evaluation.
            model: The model, for histograms, norms and activation statistics.
            optimizer: The optimizer, for learning rates.
            max_steps: How many steps the job will run in all, for the ETA and to tell whether it finished.

        Raises:
            TypeError: If an argument has the wrong type.
            ValueError: If a step is negative, or a scheduler's variable is malformed.
        """
        if not self._options.enabled:
            return
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must have param_groups, which a {type(optimizer).__name__} has not")
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        start_step = None if start_step is None else read_step(start_step)
        max_steps = None if max_steps is None else read_step(max_steps)
        self._start(TrainingSetup(start_step, model, optimizer, max_steps))

    @never_compiled
    def on_backward(self, step: int) -> None:
        """Measure this step's gradients and learning rates now, before they are clipped. This is optional.

        Without it, they are measured as the optimizer gets them. Call it on every rank, once for each
        optimizer step: after the last `backward()` and any unscaling.

        Args:
            step: The step that the following `on_step` will report.

        Raises:
            RuntimeError: If the hook is not started.
            TypeError, ValueError: If the step is not valid.
        """
        self._on_backward(Backward(read_step(step)))

    def on_step(
        self,
        step: int,
        metrics: Mapping[Any, Any] | None = None,
        *,
        batch_size: Any = None,
        tokens: Any = None,
        flops: Any = None,
    ) -> None:
        """Report one optimizer step. Call this on every rank.

        At each multiple of `log_frequency`, and at the last step, it writes `metrics` and the built-in tags.
        A tag that the last written step lacked is written at once. Several calls for one step give their
        mean. It never waits for the disk, the GPU or another rank.

        Args:
            step: The step that has just been run.
            metrics: Maps tags to numbers or one-element tensors. Nested mappings give tags like `a/b`. Each
                is written as the mean over the ranks, weighted by `batch_size`.
            batch_size: How many samples this rank had in this step.
            tokens: How many tokens this rank had in this step, for `Speed/tokens_per_sec`.
            flops: How many operations this rank did in this step, for `Speed/TFLOPS_per_gpu` and `Speed/MFU`.

        Raises:
            RuntimeError: If the hook is not started.
            TypeError, ValueError: If the step, a tag or a value is not valid.
        """
        if not self._options.enabled:
            return
        if is_compiling():
            amounts = {"batch_size": batch_size, "tokens": tokens, "flops": flops}
            run_uncompiled(TensorboardHook.on_step, self, step, metrics, **amounts)
            return
        short_path = self._short_path
        if (
            short_path is not None
            and tokens is flops is None
            and short_path.on_step(step, metrics, batch_size)
        ):
            return
        attempt, step, now = self._started(), read_step(step), time.time()
        if gpu.is_built and refuses_capture(attempt.reporter):
            return
        images = None if batch_size is None else read_amount("batch_size", batch_size)
        tokens = None if tokens is None else read_amount("tokens", tokens)
        flops = None if flops is None else read_amount("flops", flops)
        status, steps = attempt.status, attempt.steps
        if status.step is None:
            attempt = self._first_step(attempt, step)
            status, steps = attempt.status, attempt.steps
        attempt.clock = step
        is_new = step != status.step
        if is_new:
            steps.begin(step)
        step_values = attempt.step_values if self._sends_step_values else None
        tags: Tags = ()
        if metrics is not None:
            tags, values = read_metrics(metrics)
            weight = UNIT_WEIGHT if batch_size is None else read_weight(images)
            if tags and weight is not None:
                status.inspect(step, tags, values, weight)
                steps.put(step, now, tags, values, weight)
                if step_values is not None:
                    step_values.put_metrics(step, now, tags, values, weight)
        if step_values is not None:
            step_values.put_amounts(step, now, images, tokens)
        if steps.is_written and step > attempt.last_logged:
            attempt.last_logged = step
        attempt.probes.on_step(
            Step(step, now, images, tokens, flops, steps.is_written and is_new, {}, is_new)
        )
        if attempt.exchange is not None:
            attempt.exchange.stepped(step, attempt.probes.last_complete_step(step))
        status.stepped(step, now)
        if self._short_path is not None and gpu.is_built and attempt.probes.uses_gpu():
            self._short_path = None
        if self._short_path is not None:
            self._short_path.expect_steps_like(tags if tokens is flops is None else (), batch_size)

    def section(self, name: str) -> AbstractContextManager[None]:
        """Time a part of the step, as in `with hook.section("data"):`, and compare the ranks' times.

        Args:
            name: Gives the tags `Speed/<name>_ms`, `Speed/<name>_slowest_ms` and `Speed/<name>_slowest_rank`.

        Returns:
            A context manager. Leave collectives out of it, since they make all ranks look equally slow.

        Raises:
            RuntimeError: If the hook is not started.
            TypeError, ValueError: If the name cannot be part of a tag.
        """
        if not self._options.enabled or is_compiling():  # compiled code has no parts to time
            return nullcontext()
        return self._started().probes.section(name if type(name) is str else read_tag(name))

    def log(
        self, step: int, metrics: Mapping[Any, Any], *, weight: Any = 1.0, reduce: str | None = "mean"
    ) -> None:
        """Write metrics at any step, whatever `log_frequency` says. Use this for validation results.

        Args:
            step: The step to write them at.
            metrics: Maps tags to numbers or one-element tensors. Nested mappings give tags like `a/b`.
            weight: This call's weight in the mean, such as its number of samples. 0 leaves the call out.
            reduce: How to combine the ranks and the calls that give a tag at this step: "mean", "sum", "min"
                or "max". None writes rank 0's last value, for metrics that are merged already.

        Raises:
            RuntimeError: If the hook is not started.
            TypeError, ValueError: If an argument, a tag or a value is not valid.
        """
        if not self._options.enabled:
            return
        if is_compiling():
            run_uncompiled(TensorboardHook.log, self, step, metrics, weight=weight, reduce=reduce)
            return
        short_path, is_unit = self._short_path, type(weight) is float and weight == 1.0
        if short_path is not None and is_unit and reduce == "mean" and short_path.log(step, metrics):
            return
        attempt, step = self._started(), read_step(step)
        if reduce is not None and reduce not in _REDUCTIONS:
            raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)} or None; it is {reduce!r}")
        if gpu.is_built and refuses_capture(attempt.reporter):
            return
        weight = UNIT_WEIGHT if is_unit else read_weight(read_amount("weight", weight))
        tags, values = read_metrics(metrics)
        attempt.status.note_work()
        if weight is None:
            return
        if step <= attempt.saved_step and self._is_users_loop and attempt.log is not None:
            attempt.reporter.warn(
                "saved step",
                f"hook.log was called for step {step} after its checkpoint was saved. A resume will not redo "
                "that step, so a kill could lose the point. Log before saving, or call hook.flush() now.",
            )
        if reduce is not None or attempt.log is not None:
            attempt.status.inspect(step, tags, values, weight)
        # Another thread may log a step at any time, so rank 0 cannot go by how far training has come.
        is_in_order = attempt.exchange is None or threading.get_ident() == attempt.status.thread_id
        if tags and reduce is not None:
            reduction, rule = _REDUCTIONS[reduce], CompletionRule.LOG if is_in_order else CompletionRule.GIVEN
            record = RankScalars(step, time.time(), tags, values, weight, reduction, rule)
            record.clock = attempt.clock
            attempt.merge_sink.put(record)
        elif tags and self._is_users_loop:
            attempt.put(RankScalars(step, time.time(), tags, values, reduction=Reduction.LAST))
        elif tags:  # an adapter stands in for a logger that writes every value
            attempt.put(Scalars(step, time.time(), tags, values, on_repeat="write"))
        if attempt.exchange is not None and is_in_order:
            attempt.exchange.logged(step)
        if tags and step > attempt.last_logged:
            attempt.last_logged = step
        if short_path is not None:
            short_path.log_tags = tags

    @never_compiled
    def log_hparams(self, mapping: Any, metrics: Iterable[str] = ()) -> None:
        """Record hyperparameters for TensorBoard's HParams tab. This may be called before `on_start`.

        Calls add up. If a resume changes a value, TensorBoard keeps the first, and our commands show the
        latest. Secrets are masked.

        Args:
            mapping: A mapping, an argparse `Namespace` or a dataclass. Nested ones give names like
                `optimizer/lr`. A value that is not a number or a bool becomes text.
            metrics: The tags to compare jobs by. With none, TensorBoard offers all scalar tags.

        Raises:
            TypeError: If `mapping` is none of these, or a tag is not a string.
        """
        if not self._options.enabled:
            return
        hparams = read_hparams(mapping)
        tags = [read_tag(tag) for tag in ([metrics] if isinstance(metrics, str) else metrics)]
        if self._attempt is None or self._attempt.closed:
            self._early_hparams.update(hparams)
            self._early_hparam_metrics += tags
        elif hparams:
            put_hparams(self._attempt.local_sink, hparams, tags)

    @never_compiled
    def alert(self, message: str) -> None:
        """Raise an alert of your own, from any rank. `vissl-tb why` shows it, and `vissl-tb watch` sends it.

        Args:
            message: What has happened. A rank's repeats of one message within ten minutes are dropped.

        Raises:
            RuntimeError: If the hook is not started.
            TypeError: If the message is not a string.
        """
        if not isinstance(message, str):
            raise TypeError(f"an alert's message must be a string, not a {type(message).__name__}")
        if self._options.enabled:
            self._started().alert(message)

    @never_compiled
    def flush(self) -> None:
        """Wait until all that was logged is synced to the disk. After `timeout_sec`, warn and return.

        Raises:
            OSError: Only with `strict`, if storage has failed.
        """
        if self._attempt is not None:
            self._attempt.flush()
            self._attempt.reporter.raise_pending()

    def state_dict(self) -> dict[str, str]:
        """Flush, and return the state to put into a checkpoint. So the log is never behind the checkpoint.

        Returns:
            A dict with one string, which any checkpoint format can hold.

        Raises:
            OSError: Only with `strict`, if storage has failed.
        """
        if self._training is not None:
            self._training.status.begin_saving()
            self._training.is_saving = True
            if self._training.status.step is not None:
                self._training.saved_step = self._training.status.step
        self.flush()
        return self._state().to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the state from a checkpoint. Call this before `on_start`.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: If it is something else, or comes from a later release.
        """
        if not self._options.enabled:
            return
        self._loaded = HookState.from_dict(state)
        if self._attempt is not None and not self._attempt.closed:
            message = (
                "the hook's state was loaded after on_start; it has no effect until on_start is called again"
            )
            self._attempt.reporter.warn("late state", message)

    def close(self) -> None:
        """Flush and end the attempt. Leaving a `with` block does this too, and so does the process's exit.

        Raises:
            OSError: Only with `strict`, if storage has failed.
        """
        self._close(None)

    def __enter__(self) -> "TensorboardHook":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the hook as an unstarted one, since threads and locks stay with this process."""
        started = {"_attempt": None, "_training": None, "_short_path": None, "_writer": None}
        return {**vars(self), **started, "_loaded": self._state()}

    def _state(self) -> HookState:
        if (attempt := self._training) is None:
            return self._loaded
        last_step, steps = attempt.last_logged if attempt.last_logged >= 0 else None, attempt.steps
        return HookState(self._job_id, last_step, steps.step, list(steps.written_tags), self._options.branch)

    def _start(self, setup: TrainingSetup, *, infers_start: bool = False) -> None:
        if self._attempt is not None:
            self._close(None)
        self._job_id = self._find_job_id()
        # The last step of this log that the loaded checkpoint covers.
        covered = self._loaded.last_step if self._loaded.job_id == self._job_id else None
        target = LogTarget(
            self.log_dir,
            setup.start_step,
            covered,
            infers_start,
            is_told_of_saves=True,
            counts_from_one=self._counts_from_one,
            resumed_from=self._loaded.job_id or "",
        )
        if self._loaded.job_id not in (None, self._job_id):
            saved_in = self._log_dir_of(self._loaded.job_id or "")
            if self._options.branch:  # then its history is in that job's log, or in that job's own branch
                saved_in = log_directory(
                    replace(self._options, branch=self._loaded.branch), self._loaded.job_id or ""
                )
                target = replace(target, parent=os.path.relpath(saved_in, target.directory))
            target = replace(target, checkpoints_log=saved_in)
        self._training = HookAttempt(self._options, target, setup, self._loaded)
        if covered is not None and (setup.start_step is None or setup.start_step > covered):
            self._training.last_logged = covered
        is_alone = self._training.log is not None and self._training.exchange is None
        self._short_path = (
            ShortPath(self._training) if is_alone and self._training.step_values is None else None
        )
        if self._is_users_loop:
            self._training.probes.watch_optimizer()
        self._attempt = attempt = self._training
        if attempt.log is None:
            self._writer = null_writer(attempt.directory)
        else:
            if not isinstance(self._writer, LogWriter):  # keep an earlier one, as the program may hold it
                self._writer = LogWriter(
                    self._options, LogTarget(attempt.directory, None), owns_attempts=False
                )
            self._writer.attach(attempt)
        if self._early_hparams:
            put_hparams(
                attempt.local_sink, self._early_hparams, list(dict.fromkeys(self._early_hparam_metrics))
            )
        self._given_hparams = self._early_hparams, self._early_hparam_metrics
        self._early_hparams, self._early_hparam_metrics = {}, []

    def _first_step(self, attempt: HookAttempt, step: int) -> HookAttempt:
        """Start the clock. If the process group was made after `on_start`, first start again, to join it."""
        if attempt.has_missed_group():
            self._early_hparams, self._early_hparam_metrics = self._given_hparams
            self._start(attempt.setup, infers_start=attempt.target.infers_start)
            attempt = self._started()
        attempt.start_clock(step)
        return attempt

    def _on_backward(self, backward: Backward) -> None:
        if self._options.enabled:
            attempt = self._started()
            attempt.status.note_call()
            if not refuses_capture(attempt.reporter):
                attempt.probes.on_backward(backward)

    def _find_job_id(self) -> str:
        followed = self._loaded.job_id if self._options.follow_checkpoint else None
        return followed or explain_job(os.environ, self._options.job_id, self._options.job_resolver)[0].id

    def _log_dir_of(self, job_id: str) -> Path:
        return log_directory(self._options, job_id)

    def _started(self) -> HookAttempt:
        """Return the open attempt. In strict mode, first raise a storage error if there was one."""
        attempt = self._training
        if attempt is None or attempt.closed:
            raise RuntimeError(f"the hook is {'closed' if attempt else 'not started'}; call on_start first")
        if attempt.reporter.pending_error is not None:
            attempt.reporter.raise_pending()
        return attempt

    def _close(self, error: BaseException | None) -> None:
        if self._attempt is not None:
            self._attempt.close(error)
            if error is None and sys.exc_info()[1] is None:  # or it would hide the program's own error
                self._attempt.reporter.raise_pending()
        elif self._options.enabled and isinstance(error := error or error_in_flight(), Exception):
            self._record_early_failure(error)

    def _record_early_failure(self, error: Exception) -> None:
        """Log an error from before `on_start`, such as a corrupt checkpoint. This supersedes nothing."""
        with suppress(InputError):  # then that is the error, and there is no telling where the log is
            if self._options.standalone or is_primary_rank():
                target = LogTarget(self.log_dir, None, means_to_train=True)
                self._attempt = Attempt(replace(self._options, standalone=True), target)
                self._attempt.close(error)


def open_writer(
    checkpoint_dir: str | os.PathLike[str], *, start_step: int | None, **options: Any
) -> SummaryWriter:
    """Open the job's log as a `SummaryWriter`, with no hook. Call its `flush()` before saving a checkpoint.

    Args:
        checkpoint_dir: The job's checkpoint folder. The log goes to `tb_logs/<job id>` inside it.
        start_step: The first step that this attempt will log. Earlier attempts' points from this step on are
            superseded. None keeps them all.
        **options: The options of `TensorboardHook`.

    Returns:
        The writer. On ranks other than 0 its methods do nothing.

    Raises:
        TypeError: If an option is unknown.
        ValueError: If an option or the step has a bad value.
    """
    hook = TensorboardHook(checkpoint_dir, **options)
    return writer_for(
        hook._options, LogTarget(hook.log_dir, None if start_step is None else read_step(start_step))
    )
