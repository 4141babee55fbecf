"""A warning for a process that has a rank only because of how it was started, and a folder of its own."""

import os
import threading
from pathlib import Path

from vissl_tb.common.reporting import WarningReporter

_AFTER_SEC = 60
_WAIT_SEC = 1


class MissingRankZeroWarning:
    """For a rank other than 0 with no process group. On a thread, as the folder may be on a hung mount."""

    def __init__(self, directory: Path, rank: int, reporter: WarningReporter) -> None:
        self._now = threading.Event()
        self._thread = threading.Thread(target=self._look, args=(directory, rank, reporter), daemon=True)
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
