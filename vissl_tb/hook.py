"""The hook: it takes a training loop's values, and wires `cluster`, `metrics` and `events` together."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.tensorboard import SummaryWriter

from vissl_tb.attempt import Outlet, null_writer
from vissl_tb.cluster.jobs import explain_job
from vissl_tb.cluster.paths import log_directory
from vissl_tb.config.checking import options_of
from vissl_tb.config.options import Options
from vissl_tb.core.hparams import Hparam, read_hparams
from vissl_tb.core.problems import Problems
from vissl_tb.core.values import check_metrics, read_amount, read_metrics, read_step, read_tag, read_weight
from vissl_tb.log.event_log import EventLog, LogSettings
from vissl_tb.merge.merger import REDUCERS
from vissl_tb.probes.model import ModelMonitor
from vissl_tb.probes.speed import TOKEN_RATE, ProgressMeter
from vissl_tb.state import State
from vissl_tb.writer import put_hparams

_UNIT_WEIGHT = (1.0,)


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

    docs/configuration.md describes the options. When it is not `enabled`, every method does nothing.
    """

    def __init__(self, checkpoint_dir: str | os.PathLike[str], **options: Any) -> None:
        self._options = Options.of(checkpoint_dir=checkpoint_dir, **options)
        self._loaded = State()
        self._job_id: str | None = None
        self._last_logged = -1
        self._early_hparams: dict[str, Hparam] = {}
        self._early_hparam_metrics: list[str] = []
        self._outlet: Outlet | None = None
        self._writer: SummaryWriter | None = None
        self._monitor: ModelMonitor | None = None
        self._progress = ProgressMeter()

    @classmethod
    def from_config(cls, cfg: Mapping[Any, Any]) -> "TensorboardHook":
        """From a `CfgNode`, an OmegaConf node or a plain mapping."""
        return cls(**vars(options_of(cfg)))

    @property
    def log_dir(self) -> Path:
        """The same on all ranks, and final after `on_start`."""
        return log_directory(self._options, self._job_id or self._find_job_id())

    @property
    def writer(self) -> SummaryWriter:
        """Writes rank 0's own values to this log. On other ranks its methods do nothing."""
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
        """Begin an attempt, which supersedes earlier points at or after `start_step`. None keeps all."""
        if not self._options.enabled:
            return
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must have param_groups, which a {type(optimizer).__name__} has not")
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        start_step = None if start_step is None else read_step(start_step)
        max_steps = None if max_steps is None else read_step(max_steps)
        self.close()
        self._outlet = outlet = self._open(start_step, as_hook=True)
        self._writer = outlet.make_writer(self.flush, self._open_log)
        self._progress = ProgressMeter(optimizer, max_steps)
        if outlet.log is not None and model is not None:
            self._monitor = ModelMonitor(model, start_step, self._options, outlet.log, outlet.problems)
        if self._early_hparams and outlet.log is not None:
            put_hparams(outlet.log, self._early_hparams, list(dict.fromkeys(self._early_hparam_metrics)))
        self._early_hparams, self._early_hparam_metrics = {}, []

    def on_step(
        self,
        step: int,
        metrics: Mapping[Any, Any] | None = None,
        *,
        batch_size: Any = None,
        tokens: Any = None,
    ) -> None:
        """Call once per optimizer step, before the gradients are cleared.

        Every `log_frequency` steps this writes the built-in tags, and `metrics` as a mean over the
        ranks that is weighted by `batch_size`. `batch_size` and `tokens` are this rank's, in this step.
        """
        if not self._options.enabled:
            return
        outlet, step = self._open_outlet(), read_step(step)
        images = None if batch_size is None else read_amount("batch_size", batch_size)
        self._progress.count(images, None if tokens is None else read_amount("tokens", tokens))
        if step % self._options.log_frequency == 0:
            if metrics is not None and (reading := read_metrics(metrics))[0]:
                weight = _UNIT_WEIGHT if images is None else read_weight(images)
                outlet.merge.post(step, *reading, weight, "mean", True)
            self._log_built_ins(outlet, step)
        elif metrics is not None:
            check_metrics(metrics)
        if self._monitor is not None:
            self._monitor.on_step(step)
        outlet.merge.move_to(step, True)
        outlet.last_step = step

    def log(
        self, step: int, metrics: Mapping[Any, Any], *, weight: Any = 1.0, reduce: str | None = "mean"
    ) -> None:
        """Write `metrics`, merged over the ranks that give them with a weight above 0.

        `reduce` is `mean` (weighted), `sum`, `min`, `max`, or None for rank 0's own values.
        """
        if not self._options.enabled:
            return
        outlet, step = self._open_outlet(), read_step(step)
        if reduce is not None and reduce not in REDUCERS:
            raise ValueError(f"reduce must be one of {', '.join(REDUCERS)} or None; it is {reduce!r}")
        is_unit = type(weight) is float and weight == 1.0
        weight = _UNIT_WEIGHT if is_unit else read_weight(read_amount("weight", weight))
        tags, values = read_metrics(metrics)
        if tags and reduce is not None:
            outlet.merge.post(step, tags, values, weight, reduce, False)
        elif tags and outlet.log is not None:
            outlet.log.put_scalars(step, time.time(), tags, values)
        outlet.merge.move_to(step, False)
        if tags and step > self._last_logged:
            self._last_logged = step

    def log_hparams(self, mapping: Mapping[Any, Any], metrics: Iterable[str] = ()) -> None:
        """Let the HParams tab compare jobs by the tags in `metrics`. A log keeps its first values."""
        if not self._options.enabled:
            return
        hparams = read_hparams(mapping)
        tags = [read_tag(tag) for tag in ([metrics] if isinstance(metrics, str) else metrics)]
        if self._outlet is None or self._outlet.closed:
            self._early_hparams.update(hparams)
            self._early_hparam_metrics += tags
        elif self._outlet.log is not None and hparams:
            put_hparams(self._outlet.log, hparams, tags)

    def flush(self) -> None:
        """Return once all that was logged is synced to disk, or at `timeout_sec` with a warning."""
        if self._outlet is not None:
            self._outlet.flush()
            self._outlet.problems.raise_pending()

    def state_dict(self) -> dict[str, str]:
        """Flushes, so that the log is never behind the checkpoint that this goes into."""
        self.flush()
        if self._job_id is None:
            return self._loaded.to_dict()
        return State(self._job_id, self._last_logged if self._last_logged >= 0 else None).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call before `on_start`."""
        if not self._options.enabled:
            return
        self._loaded = State.from_dict(state)
        if self._outlet is not None and not self._outlet.closed:
            message = (
                "the hook's state was loaded after on_start; it has no effect until on_start is called again"
            )
            self._outlet.problems.warn("late state", message)

    def close(self) -> None:
        """Flush and end the attempt. This also runs at exit."""
        self._close(None)

    def __enter__(self) -> "TensorboardHook":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is unstarted, since threads and locks stay with this process."""
        return {
            **vars(self),
            "_outlet": None,
            "_writer": None,
            "_monitor": None,
            "_progress": ProgressMeter(),
        }

    def _find_job_id(self) -> str:
        followed = self._loaded.job_id if self._options.follow_checkpoint else None
        return followed or explain_job(os.environ, self._options.job_id, self._options.job_resolver)[0].id

    def _open(self, start_step: int | None, *, as_hook: bool) -> Outlet:
        options, problems = self._options, Problems(strict=self._options.strict)
        self._job_id = self._find_job_id()
        covered = self._loaded.last_step if self._loaded.job_id == self._job_id else None
        hides = covered is not None and start_step is not None and start_step <= covered
        self._last_logged = -1 if covered is None or hides else covered
        settings = LogSettings(
            start_step,
            options.append,
            options.csv,
            sync_every_sec=60 * options.flush_every_n_min,
            reports_job=as_hook and start_step is not None,
            stride=options.log_frequency,
            expected_end=covered,
        )
        outlet = Outlet(options, self.log_dir, settings, problems, merges=as_hook)
        if hides and outlet.log is not None:
            problems.warn(
                "hides",
                f"start_step={start_step} hides points up to step {covered}, which the loaded checkpoint "
                "covers. start_step is the first step that this attempt will log.",
            )
        return outlet

    def _open_outlet(self) -> Outlet:
        outlet = self._outlet
        if outlet is None or outlet.closed:
            raise RuntimeError(f"the hook is {'closed' if outlet else 'not started'}; call on_start first")
        if outlet.problems.pending is not None:
            outlet.problems.raise_pending()
        return outlet

    def _open_log(self) -> EventLog:
        assert self._outlet is not None and self._outlet.log is not None, "only then is there a LogWriter"
        return self._outlet.log

    def _log_built_ins(self, outlet: Outlet, step: int) -> None:
        tags, values, token_rate = self._progress.read(step, outlet.log is not None)
        if token_rate is not None:
            outlet.merge.post(step, TOKEN_RATE, token_rate, _UNIT_WEIGHT, "sum", True)
        if outlet.log is not None:
            outlet.log.put_scalars(step, time.time(), tags, values)
        if step > self._last_logged:
            self._last_logged = step

    def _close(self, error: BaseException | None) -> None:
        if self._monitor is not None:
            self._monitor.close()
        self._monitor, self._progress = None, ProgressMeter()  # lets the model go
        if self._outlet is not None:
            self._outlet.close(error)
            if error is None:
                self._outlet.problems.raise_pending()


class FrameworkHook(TensorboardHook):
    """The hook as the adapters see it. Not public."""

    @property
    def options(self) -> Options:
        return self._options

    @property
    def job_id(self) -> str:
        return self._job_id or self._find_job_id()

    def on_epoch_end(self, step: int) -> None:
        if self._monitor is not None and self._options.log_params_every_n_iters == -1:
            self._monitor.log_histograms(step)


def open_writer(
    checkpoint_dir: str | os.PathLike[str], *, start_step: int | None, **options: Any
) -> SummaryWriter:
    """What `TensorboardHook.writer` gives, without a hook. It takes the hook's options.

    Call `flush()` on it before saving a checkpoint.
    """
    hook = TensorboardHook(checkpoint_dir, **options)
    if not hook._options.enabled:
        return hook.writer
    hook._outlet = outlet = hook._open(None if start_step is None else read_step(start_step), as_hook=False)

    def reopen() -> EventLog:
        hook._outlet = outlet.reopened()
        return hook._open_log()

    return outlet.make_writer(hook.close, reopen)
