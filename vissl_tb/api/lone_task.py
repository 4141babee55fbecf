"""Finds out whether a task that is not rank 0, and has no process group, is a run of its own.

That is so when each task of one `srun` has its own folder. Until it is known, its points wait in memory.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from vissl_tb.cluster.ranks import process_group
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.resume import NewSteps
from vissl_tb.log.write.ownership import AnotherRanksLogError

_PATIENCE_SEC = 60
_LAST_PATIENCE_SEC = 1.0  # at a checkpoint, or at the close
_TRAINING_LAUNCHERS = {"RANK", "LOCAL_RANK", "HOROVOD_RANK"}


def may_be_a_lone_task() -> bool:
    return process_group() is None and _TRAINING_LAUNCHERS.isdisjoint(os.environ)


class LoneTask:
    """The `Locator` of such a task's log. It gives the folder unless a lower rank comes to it."""

    def __init__(self, directory: Path, rank: int) -> None:
        self._directory, self._rank = directory, rank
        self._deadline = time.monotonic() + _PATIENCE_SEC

    def locate(self, new: Mapping[str, NewSteps], *, is_final: bool) -> Path | None:
        if is_final:  # a higher rank waits longer, so that the lowest gets a folder that several share
            self._deadline = min(self._deadline, time.monotonic() + _LAST_PATIENCE_SEC * min(self._rank, 3))
        while True:
            has_log = self._directory.is_dir() and event_files(self._directory)
            ranks = [it.rank for it in load_index(self._directory).overview.attempts] if has_log else []
            if process_group() is not None or min(ranks, default=self._rank) < self._rank:
                raise AnotherRanksLogError
            if ranks[-1:] == [self._rank] or time.monotonic() > self._deadline:
                return self._directory
            if not is_final:
                return None
            time.sleep(0.05)

    def link(self, directory: Path, files: list[Path]) -> None:
        """Do nothing, because the log is where the program has asked for it."""
