"""Looks at other processes on this host, through Linux's `/proc`, and runs git."""

import os
import subprocess
from contextlib import suppress
from typing import NamedTuple

_EXITING_FLAG = 0x4
_TIMEOUT_SEC = 60


class ProcessStatus(NamedTuple):
    start_ticks: int  # since the boot, so unlike a date it does not move when the clock is set
    has_ended: bool  # it is exiting, or its parent has not yet collected it
    ending_signal: int  # the signal that ended it, or 0


def process_status(pid: int) -> ProcessStatus | None:
    """Return a process's status, or None if there is no such process or no `/proc`."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # proc(5) numbers these from 3
        has_ended = fields[0] in b"ZX" or bool(int(fields[6]) & _EXITING_FLAG)
        return ProcessStatus(int(fields[19]), has_ended, int(fields[49]) & 0x7F if has_ended else 0)
    except (OSError, LookupError, ValueError):
        return None


def git(folder: str | os.PathLike[str], *arguments: str, given: bytes = b"", **variables: str) -> bytes:
    """Return what git prints when it reads `given`, or nothing if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", os.fspath(folder), *arguments]
        env = {**os.environ, **variables}
        return subprocess.run(
            command, input=given, env=env, capture_output=True, timeout=_TIMEOUT_SEC, check=True
        ).stdout
    return b""


def commit_of(folder: str | os.PathLike[str]) -> str:
    return git(folder, "rev-parse", "HEAD").decode().strip()
