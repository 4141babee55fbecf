"""Warns a process that is not rank 0, and so writes nothing, when no rank 0 writes its log either.

That happens when the tasks of one `srun` are separate runs, each with a folder of its own.
"""

import os
import threading
from pathlib import Path

from vissl_tb.common.reporting import WarningReporter

_AFTER_SEC = 60
_WAIT_SEC = 1


class MissingRankZeroWarning:
    """Looks for the log's folder after a minute or at the close, on a thread, as its mount may hang."""

    def __init__(self, directory: Path, rank: int, reporter: WarningReporter) -> None:
        self._now = threading.Event()
        self._thread = threading.Thread(
            target=self._look, args=(directory, rank, reporter), name="vissl_tb rank check", daemon=True
        )
        self._thread.start()

    def look_now(self) -> None:
        self._now.set()
        self._thread.join(_WAIT_SEC)

    def _look(self, directory: Path, rank: int, reporter: WarningReporter) -> None:
        self._now.wait(_AFTER_SEC)
        if not os.path.isdir(directory):
            reporter.warn(
                "lone",
                f"this process is rank {rank}, so it writes nothing, and no rank 0 writes to {directory} "
                "either. If each task is a run of its own, set standalone.",
            )
