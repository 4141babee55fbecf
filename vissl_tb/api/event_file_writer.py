"""Takes the place of the `EventFileWriter` below torch's and tensorboardX's writers, under `vissl-tb run`."""

import functools
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from vissl_tb.api.attempt import Attempt, LogTarget, open_attempt_in
from vissl_tb.api.script_folders import destination_of
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.common.records import Encoded, Scalars
from vissl_tb.common.reporting import InputError
from vissl_tb.common.worker import FlushLevel
from vissl_tb.config.options import Options
from vissl_tb.log.write.event_log import EventLog

_STEP_LIMIT = 1 << 63


class EventFileWriter:
    """Has the methods of both libraries' `EventFileWriter`, and hands each event to an attempt's log.

    The writers of one log and its sub-runs share an attempt, which ends when the last of them is closed.
    """

    def __init__(
        self, logdir: Any, max_queue_size: int = 10, flush_secs: float = 120, filename_suffix: str = ""
    ) -> None:
        self._logdir = str(logdir)
        log, self._sub_run = destination_of(Path(os.path.abspath(self._logdir)))
        self._target = LogTarget(log, None, infers_start=True, suffix=filename_suffix, is_shared=True)
        self._attempt: Attempt | None = None
        self._purge_step: int | None = None
        self.known_tags: set[str] = set()  # for which `add_scalar` may skip the stock class
        with suppress(OSError):  # scripts keep their checkpoints there; a fault is the log's to report
            os.makedirs(self._logdir, exist_ok=True)

    def open_log(self) -> None:
        """Begin the attempt, now that the `SummaryWriter` above is made and has sent its `purge_step`."""
        if self._purge_step is not None and not self._sub_run:
            self._target = replace(self._target, start_step=max(0, self._purge_step), infers_start=False)
        # Many scripts build a writer on every rank and log on one. The others must leave no file.
        with suppress(InputError):
            if is_primary_rank():
                self.log()

    def log(self) -> EventLog:
        """Return the attempt's log, first joining or beginning an attempt if there is none."""
        attempt = self._attempt
        if attempt is None or attempt.log is None or attempt.closed:
            attempt = open_attempt_in(self._target.directory) if self._target.infers_start else None
            attempt = self._attempt = attempt or Attempt(Options(standalone=True), self._target)
            self._target = replace(self._target, start_step=None, infers_start=True)
            _open_writers.add(self)
            assert attempt.log is not None
            if not self._sub_run:
                self.known_tags, self.put_scalar = attempt.known_tags, attempt.log.put_scalar
        return attempt.log

    def get_logdir(self) -> str:
        return self._logdir

    def add_event(self, event: Any) -> None:
        if event.session_log.status == SessionLog.START:
            self._purge_step = event.step
        elif event.HasField("file_version"):
            pass  # our files begin with their own
        elif (value := _lone_scalar(event)) is None:
            # A copy, since callers may reuse the event, and tensorboardX has message classes of its own.
            self.log().put(Encoded(Event.FromString(event.SerializeToString()), self._sub_run))
        else:
            record = Scalars(
                event.step, event.wall_time, (value.tag,), (value.simple_value,), on_repeat="write"
            )
            record.sub_run, record.keeps_wall_time = self._sub_run, abs(time.time() - event.wall_time) > 1
            self.log().put(record)
            if not self._sub_run:
                self.known_tags.add(value.tag)

    def flush(self) -> None:
        if self._attempt is not None:
            self._attempt.flush(FlushLevel.WRITTEN)

    def close(self) -> None:
        _open_writers.discard(self)
        attempt, self._attempt, self.known_tags = self._attempt, None, set()
        if attempt is None:
            return
        if attempt.is_shared and not any(writer._attempt is attempt for writer in _open_writers):
            attempt.close()
        else:
            attempt.flush(FlushLevel.WRITTEN)

    def reopen(self) -> None:
        """Do nothing, because the next event opens the log again."""

    @property
    def _file_name(self) -> str:
        """Return the event file's path, which some frameworks read in order to upload it."""
        log = self.log()
        self.flush()
        return str(log.event_file)


def _lone_scalar(event: Any) -> Any:
    """Return the event's value if it is one plain scalar, and otherwise None."""
    values = event.summary.value
    if len(values) == 1 and values[0].HasField("simple_value") and not values[0].HasField("metadata"):
        return values[0]
    return None


@functools.cache
def speed_up_add_scalar(module: ModuleType) -> None:
    """Let the common call of torch's `add_scalar` skip building an event, which is most of its cost."""
    if module.__name__.startswith("tensorboardX"):  # its method also cleans the tag, and feeds Comet
        return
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
            and 0 <= global_step < _STEP_LIMIT
            and walltime is None
            and not (args or kwargs)
        ):
            below.put_scalar((global_step, time.time(), tag, scalar_value))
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
