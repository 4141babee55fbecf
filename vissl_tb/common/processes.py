"""Looks at other processes on this host, through Linux's `/proc`, waits for descendants, and runs git."""

import os
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

_EXITING_FLAG = 0x4
_TIMEOUT_SEC, _POLL_SEC = 60, 0.1
_PR_SET_CHILD_SUBREAPER = 36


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


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends. This needs Linux."""
    import ctypes  # seldom needed

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wait_among_orphans(child: "subprocess.Popen[bytes]") -> int:
    """Return a child's exit code once it ends. Orphans that end before it are collected too."""
    while (ended := os.wait())[0] != child.pid:
        pass
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    return child.returncode


def wait_for_orphans(seconds: float) -> None:
    """Wait until this process has no child left, but for `seconds` at most."""
    deadline = time.monotonic() + seconds
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(_POLL_SEC)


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
