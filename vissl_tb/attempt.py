"""Where a process's values go during one attempt. The rank is decided here, once."""

import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from torch.utils.tensorboard import SummaryWriter

from vissl_tb.cluster.guard import latest_signal
from vissl_tb.cluster.ranks import detect_ranks
from vissl_tb.config.options import Options
from vissl_tb.core.counting import count_values
from vissl_tb.core.distributed import group_store, process_group
from vissl_tb.core.hparams import read_hparams
from vissl_tb.core.problems import Problems
from vissl_tb.core.text import short_hash
from vissl_tb.core.values import read_metrics, read_tag
from vissl_tb.core.worker import Goal
from vissl_tb.log.event_log import EventLog, LogSettings
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.exchange import Alone, Exchange, Place
from vissl_tb.merge.sender import Sender
from vissl_tb.writer import LogWriter, NullWriter, Readers

_READERS = Readers(read_tag, read_metrics, read_hparams, count_values)
_OPEN_WAIT_SEC = 0.05  # on a healthy disk, the log exists and has warned by the time `on_start` returns
_SHARE_FOR_RANKS = 0.9  # of a timeout; the rest is for the disk
_RANKS_WAIT_AFTER_ERROR_SEC = 2.0  # the others may be stuck in a collective until this process exits


class Outlet:
    """`log` is None on ranks other than the primary. It closes at exit, if it has not before."""

    def __init__(
        self, options: Options, directory: Path, settings: LogSettings, problems: Problems, *, merges: bool
    ) -> None:
        self.directory = directory
        self.problems = problems
        self.closed = False
        self.last_step: int | None = None  # the last that was run, which may not be one that was logged
        self._options = options
        self._settings = settings
        primary = options.standalone or detect_ranks().rank == 0
        self.log = EventLog(directory, settings, problems) if primary else None
        self.exchange = self._make_exchange() if merges and not options.standalone else None
        self.merge: Exchange | Alone = self.exchange or Alone(self.log.put_scalars if self.log else None)
        for worker in filter(None, (self.log, self.exchange)):
            worker.start()
        if self.log is not None:
            self.log.ask(Goal.WRITTEN, _OPEN_WAIT_SEC).wait()
        # Unlike `atexit`, this also runs when a child of `multiprocessing` ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def make_writer(self, on_close: Callable[[], None], reopen: Callable[[], EventLog]) -> SummaryWriter:
        if self.log is None:
            return null_writer(self.directory)
        return LogWriter(self.log, self.problems, _READERS, self._options.timeout_sec, on_close, reopen)

    def reopened(self) -> "Outlet":
        """Goes on in the same log, and supersedes nothing."""
        settings = replace(self._settings, start_step=None, expected_end=None, reports_job=False)
        return Outlet(self._options, self.directory, settings, self.problems, merges=False)

    def flush(self) -> None:
        if not self.closed:
            seconds_left = self._settle_ranks(Goal.SYNCED, self._options.timeout_sec)
            if self.log is not None:
                self.log.flush(Goal.SYNCED, seconds_left)

    def close(self, error: BaseException | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        self._at_exit.cancel()
        signal = latest_signal() or ("SIGINT" if isinstance(error, KeyboardInterrupt) else None)
        failed = error is not None and not (isinstance(error, SystemExit) and (signal or not error.code))
        wait = min(self._options.timeout_sec, _RANKS_WAIT_AFTER_ERROR_SEC if failed else float("inf"))
        seconds_left = self._settle_ranks(Goal.CLOSED, wait)
        if self.log is not None:
            cause = signal or (type(error).__name__ if failed else "")
            self.log.close(seconds_left, "signalled" if signal else "closed", cause, self.last_step)

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))

    def _settle_ranks(self, goal: Goal, wait: float) -> float:
        """Returns how much of the timeout is left."""
        started = time.monotonic()
        self.merge.settle(goal, wait if self.log is None else _SHARE_FOR_RANKS * wait)
        return max(0.0, self._options.timeout_sec - (time.monotonic() - started))

    def _make_exchange(self) -> Exchange | None:
        group, options, log = process_group(), self._options, self.log
        if group is None or group.size() == 1:
            return None
        name = short_hash(
            repr((options.checkpoint_dir, options.run_name, os.getenv("TORCHELASTIC_RESTART_COUNT")))
        )
        place = Place(group_store(), name, group.rank(), group.size())
        if log is None:
            return Sender(place, self.problems)
        return Collector(
            place,
            log.put_scalars,
            lambda wait: log.flush(Goal.SYNCED, wait),
            options.timeout_sec,
            self.problems,
        )


def null_writer(directory: Path) -> SummaryWriter:
    return cast(SummaryWriter, NullWriter(directory))
