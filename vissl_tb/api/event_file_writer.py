"""Takes the place of the `EventFileWriter` of TensorBoard and of tensorboardX, under `vissl-tb run`."""

import functools
import inspect
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from vissl_tb.api.attempt import Attempt, LogTarget, joining_lock, open_attempt_in
from vissl_tb.api.script_folders import destination_of
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.common.file_names import hparams_sub_run
from vissl_tb.common.records import INT64_LIMIT, Encoded, Scalars
from vissl_tb.common.reporting import InputError
from vissl_tb.common.worker import FlushLevel
from vissl_tb.config.options import Options
from vissl_tb.log.format.events import mask_hparams


class EventFileWriter:
    """Has the methods of both libraries' `EventFileWriter`, and hands each event to an attempt's log.

    The writers of one log and its sub-runs share an attempt, which ends when the last of them is closed.
    """

    def __init__(
        self, logdir: Any, max_queue_size: int = 10, flush_secs: float = 120, filename_suffix: str = ""
    ) -> None:
        self._logdir = str(logdir)
        log, self._sub_run, folder = destination_of(Path(os.path.abspath(self._logdir)))
        target = LogTarget(log, None, infers_start=True, suffix=filename_suffix, is_shared=True)
        self._target = replace(target, joins_scalars=False, script_folder=folder)
        self._attempt: Attempt | None = None
        self.known_tags: set[str] = set()  # for which `add_scalar` may skip the stock class
        with suppress(OSError):  # scripts keep their checkpoints there; a fault is the log's to report
            os.makedirs(self._logdir, exist_ok=True)

    def open_log(self) -> None:
        """Begin the attempt, now that the `SummaryWriter` above is made and has sent its `purge_step`."""
        # Many scripts build a writer on every rank and log on one. The others must leave no file.
        with suppress(InputError):
            if is_primary_rank():
                self.attempt()

    def attempt(self) -> Attempt:
        """Return the attempt, first joining or beginning one if there is none."""
        attempt = self._attempt
        if attempt is None or attempt.closed:
            with joining_lock():
                attempt = open_attempt_in(self._target.directory) if self._target.infers_start else None
                attempt = self._attempt = attempt or Attempt(Options(standalone=True), self._target)
                _open_writers.add(self)
            self._target = replace(self._target, start_step=None, infers_start=True)
            assert attempt.log is not None
            if not self._sub_run:
                self.known_tags, self.put_scalar = attempt.known_tags, attempt.log.put_quickly
        return attempt

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Any) -> None:
        if event.session_log.status == SessionLog.START:
            if not self._sub_run:
                self._target = replace(self._target, start_step=max(0, event.step), infers_start=False)
        elif not event.HasField("file_version"):  # our files begin with their own
            self._put(event)

    def _put(self, event: Any) -> None:
        """Queue an event. Its plain scalars are split off, so that they are treated like all others."""
        attempt, values = self.attempt(), event.summary.value
        scalars = {it.tag: it.simple_value for it in values if it.HasField("simple_value")}
        if len(values) == 1 and values[0].HasField("metadata"):  # it may be for another dashboard
            scalars = {}
        if scalars:
            record = Scalars(
                event.step, event.wall_time, tuple(scalars), tuple(scalars.values()), on_repeat="write"
            )
            record.sub_run, record.keeps_wall_time = self._sub_run, abs(time.time() - event.wall_time) > 1
            attempt.put(record)
            self.known_tags.update(() if self._sub_run else scalars)
        if not scalars or len(values) > len(scalars):
            # A copy, since callers may reuse the event, and tensorboardX has message classes of its own.
            rest = Event.FromString(event.SerializeToString())
            for place in reversed([at for at, value in enumerate(values) if value.tag in scalars]):
                del rest.summary.value[place]
            mask_hparams(rest)
            attempt.put(Encoded(rest, self._sub_run))

    def flush(self) -> None:
        if self._attempt is not None:
            self._attempt.flush(FlushLevel.WRITTEN)

    def close(self) -> None:
        with joining_lock():
            _open_writers.discard(self)
            attempt, self._attempt, self.known_tags = self._attempt, None, set()
            if attempt and attempt.is_shared and not any(it._attempt is attempt for it in _open_writers):
                attempt.close()
        if attempt is not None:
            attempt.flush(FlushLevel.WRITTEN)

    def reopen(self) -> None:
        """Do nothing, because the next event opens the log again."""

    @property
    def _file_name(self) -> str:
        """Return the event file's path, which some frameworks read in order to upload it."""
        log = self.attempt().log
        self.flush()
        assert log is not None
        return str(log.event_file)


@functools.cache
def adapt_summary_writer(module: ModuleType) -> None:
    """Patch the `SummaryWriter` in a module of torch or of tensorboardX, once."""
    is_torchs = module.__name__.startswith("torch")
    _name_hparams_folders(module.SummaryWriter, "run_name" if is_torchs else "name")
    if is_torchs:  # tensorboardX's method also cleans the tag, and feeds Comet
        _speed_up_add_scalar(module)


def _name_hparams_folders(writer_class: Any, parameter: str) -> None:
    """Give `add_hparams` a folder name that a resumed script gets again. Its own default is the time."""
    stock_add_hparams = writer_class.add_hparams

    @functools.wraps(stock_add_hparams)
    def add_hparams(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock_add_hparams).bind(*args, **kwargs)
        writer, hparams, metrics = list(call.arguments.values())[:3]
        if not call.arguments.get(parameter) and type(hparams) is type(metrics) is dict:
            content = [
                (key, it.tolist() if hasattr(it, "tolist") else it) for key, it in (hparams | metrics).items()
            ]
            call.arguments[parameter] = hparams_sub_run(writer._get_file_writer().get_logdir(), content)
        return stock_add_hparams(*call.args, **call.kwargs)

    writer_class.add_hparams = add_hparams


def _speed_up_add_scalar(module: ModuleType) -> None:
    """Let the common call of torch's `add_scalar` skip building an event, which is most of its cost."""
    stock_add_scalar = module.SummaryWriter.add_scalar

    @functools.wraps(stock_add_scalar)
    def add_scalar(
        self: Any,
        tag: Any,
        scalar_value: Any,
        global_step: Any = None,
        walltime: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        below = getattr(getattr(self, "file_writer", None), "event_writer", None)
        if (
            type(below) is EventFileWriter
            and type(scalar_value) is float
            and type(global_step) is int
            and type(tag) is str
            and tag in below.known_tags
            and below._attempt is not None
            and 0 <= global_step < INT64_LIMIT
            and walltime is None
            and not (args or kwargs)
        ):
            below.put_scalar((global_step, time.time(), tag, scalar_value, below._attempt.clock))
        else:
            stock_add_scalar(self, tag, scalar_value, global_step, walltime, *args, **kwargs)

    module.SummaryWriter.add_scalar = add_scalar


_open_writers: "WeakSet[EventFileWriter]" = WeakSet()


def _leave_parents_attempts() -> None:
    """Make a forked child that logs begin an attempt of its own, as tensorboardX lets it log."""
    for writer in _open_writers:
        writer._attempt, writer.known_tags = None, set()
    _open_writers.clear()


os.register_at_fork(after_in_child=_leave_parents_attempts)
