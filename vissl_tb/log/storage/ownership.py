"""Who may write to a log. It takes no lock: hosts may share none, and a lock needs an open file."""

import fcntl
import os
import socket
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from vissl_tb.core.text import short_hash
from vissl_tb.log.notes import Start

OWNER_NAME = "vissl_tb.owner"
_TOKEN_BYTES = 32


class Superseded(Exception):
    """A later attempt has taken the log over."""


class Claim:
    """An attempt that rewinds writes a new token into one file. Any attempt stops when the token changes.

    The file is opened afresh for each look, which is when network file systems ask their server.
    """

    def __init__(self, directory: Path, *, takes_over: bool) -> None:
        self._path = directory / OWNER_NAME
        if takes_over:
            with suppress(PermissionError):  # some mounts never overwrite a file
                self._path.write_bytes(uuid.uuid4().hex.encode())
        self._token = self._read()

    def check(self) -> None:
        if self._read() not in (None, self._token):
            raise Superseded

    def _read(self) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError), open(self._path, "rb", buffering=0) as file:
            token = file.read(_TOKEN_BYTES)
            return token if len(token) == _TOKEN_BYTES else None
        return None


def this_process() -> Start:
    born = psutil.Process().create_time()
    return Start(host=socket.gethostname(), pid=os.getpid(), machine=_machine(), born=born)


def is_alive(writer: Start, newest_file: Path) -> bool | None:
    """None if it ran where this process cannot look."""
    if writer.born is None:  # format 1 has no process, but locks the file
        return _is_locked(newest_file)
    if (writer.host, writer.machine) != (socket.gethostname(), _machine()):
        return None
    try:
        process = psutil.Process(writer.pid)
        return abs(process.create_time() - writer.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.AccessDenied:
        return None
    except (psutil.Error, ArithmeticError, ValueError):
        return False


def format_1_fence(event_file: Path) -> Path:
    """The empty file at which a writer of format 1 stops."""
    return event_file.with_name(f".superseded-{short_hash(event_file.name)}")


@cache
def _machine() -> str:
    """Equal where process ids mean the same: containers share a boot, and may share a host name."""
    with suppress(OSError):
        return short_hash(
            Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        )
    return ""


def _is_locked(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
