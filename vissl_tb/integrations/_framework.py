"""What the framework adapters share: their kind of hook, and a way to start it once the step is known."""

import inspect
import multiprocessing.util
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from vissl_tb.api.attempt import LogTarget
from vissl_tb.api.hook import TensorboardHook
from vissl_tb.api.writer import writer_for
from vissl_tb.common.file_names import EVALUATION_SUB_RUN
from vissl_tb.common.records import UNIT_WEIGHT, CompletionRule, Scalars
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import path_component
from vissl_tb.config.options import Options
from vissl_tb.device.cuda import UnreadableTensor, refuses_capture
from vissl_tb.device.transfer import copy_to_host
from vissl_tb.device.values import read_amount, read_metrics, read_step, read_weight
from vissl_tb.probes.probe import Backward, TrainingSetup

STATE_KEY = "vissl_tb"  # where the hook's state goes in a framework's checkpoint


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


@contextmanager
def importing(framework: str) -> Iterator[None]:
    """Explain which extra to install if an import in the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"vissl_tb.integrations.{framework} needs {framework} ({error}). "
            f"Install vissl-tb[{framework}], as docs/frameworks.md describes.",
            name=error.name,
        ) from error


class DataTimer:
    """Times the section `data`, for a framework that only tells when loading begins and ends."""

    def __init__(self) -> None:
        self._section: AbstractContextManager[None] | None = None

    def begin(self, hook: FrameworkHook) -> None:
        """Start timing. If it was started already, start again from now."""
        self.cancel()
        if hook.is_open:
            self._section = hook.section("data")
            self._section.__enter__()

    def end(self) -> None:
        self._leave(None)

    def cancel(self) -> None:
        self._leave(InterruptedError)

    def _leave(self, error: type[BaseException] | None) -> None:
        section, self._section = self._section, None
        if section is not None:
            section.__exit__(error, None, None)


class DeferredHook:
    """Holds logging calls until the hook can be started, and then makes them.

    If a trainer drives it (`is_driven`), the trainer's callback starts it. Otherwise the first call does:
    after the last step that a loaded state covers, or with no state wherever the log infers.
    """

    def __init__(self, hook: FrameworkHook) -> None:
        self.hook = hook
        self.is_driven = False
        self.is_started = False
        self.start_step: int | None = None
        self.counts = Counter[str]()  # of the steps on an adapter's other axes
        self._held: list[Callable[[], object]] = []
        self._next_step: int | None = None

    @property
    def writer(self) -> Any:
        """Return the hook's writer, or before the start a stand-in that holds its calls."""
        return self.hook.writer if self.is_started else _HoldingWriter(self)

    def start(self, start_step: int | None, **training: Any) -> None:
        if not self.is_started:
            self.hook.on_start(start_step, **training)
            self.start_step = start_step
            self._release()

    def call(self, step: int | None, call: Callable[[], object]) -> None:
        """Make a call that logs at `step`, or hold it if the hook cannot be started yet."""
        if not self.is_started and not self.is_driven:
            if self._next_step is not None:
                self.start(self._next_step)
            elif step is not None:
                self.hook.start_and_infer()
                self.start_step = None
                self._release()
        if self.is_started:
            call()
            return
        self._held.append(call)
        if len(self._held) == 1:  # Fabric never finalizes a logger
            multiprocessing.util.Finalize(None, _close_if_holding, [weakref.ref(self)], exitpriority=1)

    def log(self, step: int | None, metrics: Mapping[str, Any]) -> None:
        """Log rank 0's own metrics. Those with no step are not held, or they would pile up."""
        metrics = metrics if self.is_started else _snapshot(metrics)
        self.call(step, partial(self.hook.log, step or 0, metrics, reduce=None))
        if not self.is_driven:
            self.release_held()

    def log_hparams(self, mapping: Mapping[Any, Any], metrics: Iterable[str] = ()) -> None:
        self.hook.log_hparams(mapping, metrics)
        if mapping:  # the hook holds them itself, but must be started even if nothing follows
            self.call(None, lambda: None)

    def state_dict(self) -> dict[str, str]:
        """Flush, and return the hook's state together with the step at which to resume."""
        state = self.hook.state_dict()
        end = self.hook.log_end if self.is_started else None
        return {**state, "next_step": str(max(self._next_step or 0, 0 if end is None else end + 1))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_started:
            self.close()
        self.hook.load_state_dict(state)
        self._next_step = int(state["next_step"])

    def release_held(self) -> None:
        """Start the hook without superseding anything, if calls are waiting for it."""
        if self._held:
            self.start(None)

    def close(self, error: BaseException | None = None) -> None:
        self.release_held()
        self.hook.__exit__(None, error, None)
        if self.is_started and self.hook.log_end is not None and not self.is_driven:
            self._next_step = self.hook.log_end + 1  # so that more calls go on from here
        self.is_started = self.is_driven = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "is_started": False, "_held": []}

    def _release(self) -> None:
        self.is_started = True
        held, self._held = self._held, []
        reporter = WarningReporter()
        for call in held:
            # Its caller is long gone, so raising would blame an unrelated call and lose the later ones.
            with reporter.warn_on_error("a logging call from before the start"):
                call()


def _snapshot(value: Any) -> Any:
    """Copy the arguments of a held call, since the program may reuse its tensors. They also leave the GPU."""
    if isinstance(value, torch.Tensor):
        with suppress(UnreadableTensor):  # the call itself will warn
            return copy_to_host(value).clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _snapshot(child) for key, child in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def _close_if_holding(reference: "weakref.ref[DeferredHook]") -> None:
    if (deferred := reference()) is not None and deferred._held:
        deferred.close()


class _HoldingWriter:
    """Has the methods of a `SummaryWriter`, and passes each call to a `DeferredHook`."""

    def __init__(self, owner: DeferredHook) -> None:
        self.log_dir = str(owner.hook.log_dir)
        self._owner = owner

    def get_logdir(self) -> str:
        return self.log_dir

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_") or not hasattr(SummaryWriter, name):
            raise AttributeError(name)
        signature, owner = inspect.signature(getattr(SummaryWriter, name)), self._owner

        def call(*args: Any, **kwargs: Any) -> None:
            step = signature.bind(None, *args, **kwargs).arguments.get("global_step")
            if not owner.is_started and name != "add_graph":  # its input must stay on the model's device
                args, kwargs = _snapshot(args), _snapshot(kwargs)
            owner.call(step, lambda: getattr(owner.hook.writer, name)(*args, **kwargs))
            if name in ("flush", "close") and not owner.is_driven:
                owner.release_held()

        return call
