"""Records an attempt's command line, the path of its stderr and its git commit."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from vissl_tb.cluster import slurm
from vissl_tb.cluster.environment import LAUNCH_COMMAND_VARIABLE, STDERR_VARIABLE
from vissl_tb.common.records import Record
from vissl_tb.common.secrets import masked_command
from vissl_tb.common.worker import in_background
from vissl_tb.log.format.notes import ProvenanceNote
from vissl_tb.log.submission import remove_submission
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_GIT_TIMEOUT_SEC = 10
_WAIT_AT_CLOSE_SEC = 0.5


class Provenance(LogObserver):
    """Writes what is known at once, and the rest when git has answered. It also ends the job's `queued`."""

    def __init__(self, submitted_in: Path) -> None:
        self._submitted_in = submitted_in
        self._complete: Future[ProvenanceNote] | None = None

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        if run.overview.attempts[-1].provenance.command:  # the process has opened the run again
            return ()
        remove_submission(self._submitted_in, is_in_use=self._submitted_in == run.directory)
        # A spawned process was started with Python's boilerplate, and then given its parent's arguments.
        words = sys.orig_argv if multiprocessing.parent_process() is None else sys.argv
        command = os.environ.get(LAUNCH_COMMAND_VARIABLE) or masked_command(words)
        note = ProvenanceNote(command, os.environ.get(STDERR_VARIABLE) or _stderr_file())
        self._complete = _look_up(os.getpid(), _source_folder(), note.command, note.stderr)
        if not self._complete.done():
            run.add_note(note)
        return self.on_batch(run)

    def on_batch(self, run: RunWriter) -> Iterable[Record]:
        if self._complete is not None and self._complete.done():
            run.add_note(self._complete.result())
            self._complete = None
        return ()

    def on_close(self, run: RunWriter) -> Iterable[Record]:
        if self._complete is not None:
            wait([self._complete], _WAIT_AT_CLOSE_SEC)
        return self.on_batch(run)


@cache
def _look_up(pid: int, folder: str, command: str, stderr: str) -> "Future[ProvenanceNote]":
    """Ask git and SLURM once in each process, on a thread of its own, since either may be slow."""

    def ask() -> ProvenanceNote:
        note = ProvenanceNote(command, stderr, _git(folder, "rev-parse", "HEAD"))
        note.has_changes = bool(note.commit and _git(folder, "status", "--porcelain", "--untracked-files=no"))
        jobs_stderr, ends_at = slurm.stderr_and_end_of_this_job()
        return replace(note, stderr=stderr or jobs_stderr, ends_at=ends_at)

    return in_background(ask)


def _git(folder: str, *arguments: str) -> str:
    """Return what git prints, or "" if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_GIT_TIMEOUT_SEC, check=True)
        return done.stdout.decode(errors="replace").strip()
    return ""


def _source_folder() -> str:
    """Return the folder of the program's script, or the current one if the main script is a launcher's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if not script or os.path.abspath(script).startswith(sys.prefix + os.sep) or "site-packages" in script:
        return os.getcwd()
    return str(Path(script).absolute().parent)


def _stderr_file() -> str:
    path = os.path.realpath("/dev/fd/2")
    return path if os.path.isfile(path) else ""
