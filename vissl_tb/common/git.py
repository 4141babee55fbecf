"""Runs git, which may be missing, slow, or outside any repository."""

import os
import subprocess
from contextlib import suppress

_TIMEOUT_SEC = 60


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
