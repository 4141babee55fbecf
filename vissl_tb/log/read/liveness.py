"""Tells whether a log's writer is still alive, from any host, with no lock and no clock in common.

On the writer's own host, its process can be looked up. Other hosts go by the age of its heartbeat file.
"""

import math
import os
import socket
import tempfile
import time
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path

from vissl_tb.common.file_names import CLOCK_PREFIX, HEARTBEAT_NAME
from vissl_tb.common.files import overwrite
from vissl_tb.common.processes import process_status
from vissl_tb.common.text import short_hash
from vissl_tb.log.format.notes import StartNote

BEAT_SEC = 10.0
DEAD_AFTER_SEC = 45.0


class Liveness(Enum):
    ALIVE = "alive"
    FROZEN = "its process is there, but has stopped beating"
    DEAD = "dead"


class HeartbeatFile:
    """Rewrites a small file every few seconds, so that the file server stamps it with its own clock.

    The file holds the log's path, which tells a live log from a copy of it.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._beat_at = -math.inf

    def beat(self) -> bool:
        """Rewrite the file if that is due, and return whether it was."""
        if time.monotonic() - self._beat_at < BEAT_SEC:
            return False
        self._beat_at = time.monotonic()
        with suppress(OSError):
            overwrite(self._directory / HEARTBEAT_NAME, os.fsencode(self._directory.resolve()))
        return True


class LivenessChecker:
    """Judges any number of logs at about one moment. It reads each file server's clock only once."""

    def __init__(self) -> None:
        self._offsets: dict[int, float] = {}  # by device: how far its clock is ahead of ours

    def liveness(self, writer: StartNote, newest_file: Path) -> Liveness:
        """Judge the writer of an attempt that has not closed."""
        log, on_this_host = newest_file.parent, is_alive(writer)
        if on_this_host is False or writer.process_started_at is None:
            return Liveness.ALIVE if on_this_host else Liveness.DEAD
        if writer.is_sub_run:  # its process beats in the main run
            log = next((it for it in log.absolute().parents[:3] if (it / HEARTBEAT_NAME).exists()), log)
        try:
            with open(log / HEARTBEAT_NAME, "rb") as file:  # opening makes NFS ask its server
                status, folder = os.fstat(file.fileno()), file.read(4096)
        except OSError:
            return Liveness.ALIVE if on_this_host else Liveness.DEAD
        if on_this_host and folder not in (b"", os.fsencode(log.resolve())):  # a copy
            return Liveness.DEAD
        if time.time() + self._offset(log, status.st_dev) - status.st_mtime < DEAD_AFTER_SEC:
            return Liveness.ALIVE
        return Liveness.FROZEN if on_this_host else Liveness.DEAD

    def _offset(self, log: Path, device: int) -> float:
        """Return how far the file server's clock is ahead of ours, or 0 if the folder is read-only."""
        if device not in self._offsets:
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=log, prefix=CLOCK_PREFIX) as stamp:
                self._offsets[device] = os.fstat(stamp.fileno()).st_mtime - time.time()
        return self._offsets.get(device, 0.0)


def this_process() -> StartNote:
    """Make a start note that identifies this process."""
    import psutil  # slow to import, and a reader on Linux does without it

    note = StartNote(socket.gethostname(), os.getpid(), _machine(), psutil.Process().create_time())
    note.start_ticks = status.start_ticks if (status := process_status(note.pid)) else None
    return note


def is_alive(writer: StartNote) -> bool | None:
    """Return whether the writer's process exists, or None if it ran where this process cannot look."""
    if writer.process_started_at is None:  # another writer's attempt names no process, and nor does format 1
        return False
    if (writer.host, writer.machine) != (socket.gethostname(), _machine()):
        return None
    if writer.start_ticks is not None:
        status = process_status(writer.pid)
        if status is None:
            return None if _exists(writer.pid) else False  # some sites hide other users' processes
        return status.start_ticks == writer.start_ticks and not status.has_ended
    import psutil

    try:
        process = psutil.Process(writer.pid)
        return (
            abs(process.create_time() - writer.process_started_at) < 2
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.AccessDenied:
        return None
    except (psutil.Error, ArithmeticError, ValueError):
        return False


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


@cache
def _machine() -> str:
    """Return a value that is equal wherever process ids mean the same. Containers may share a host name."""
    with suppress(OSError):
        return short_hash(
            Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        )
    return ""
