"""Telling from any host whether a log's writer lives, with no lock and no clock in common."""

import math
import os
import tempfile
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path

from vissl_tb.log.notes import Start
from vissl_tb.log.storage.ownership import is_alive

PULSE_NAME = "vissl_tb.pulse"
BEAT_SEC = 10.0
DEAD_AFTER_SEC = 45.0


class Liveness(Enum):
    ALIVE = "alive"
    FROZEN = "its process is there, but has stopped beating"
    DEAD = "dead"


class PulseFile:
    """The log's path, rewritten now and then so that the file server stamps it with its own clock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._beat_at = -math.inf

    def beat(self) -> None:
        if time.monotonic() - self._beat_at > BEAT_SEC:
            self._beat_at = time.monotonic()
            with suppress(OSError):
                (self._directory / PULSE_NAME).write_bytes(os.fsencode(self._directory.resolve()))


class Examiner:
    """For one look at any number of logs."""

    def __init__(self) -> None:
        self._offsets: dict[int, float] = {}  # of each file system's clock from ours

    def liveness(self, writer: Start, newest_file: Path) -> Liveness:
        """Of an attempt that has not closed."""
        log, on_this_host = newest_file.parent, is_alive(writer, newest_file)
        if on_this_host is False or writer.born is None:
            return Liveness.ALIVE if on_this_host else Liveness.DEAD
        try:
            with open(log / PULSE_NAME, "rb") as file:  # opening makes NFS ask its server
                status, folder = os.fstat(file.fileno()), file.read(4096)
        except OSError:
            return Liveness.ALIVE if on_this_host else Liveness.DEAD
        if on_this_host and folder not in (b"", os.fsencode(log.resolve())):  # a copy
            return Liveness.DEAD
        if time.time() + self._offset(log, status.st_dev) - status.st_mtime < DEAD_AFTER_SEC:
            return Liveness.ALIVE
        return Liveness.FROZEN if on_this_host else Liveness.DEAD

    def _offset(self, log: Path, device: int) -> float:
        if device not in self._offsets:
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=log, prefix=".clock-") as stamp:
                self._offsets[device] = os.fstat(stamp.fileno()).st_mtime - time.time()
        return self._offsets.get(device, 0.0)
