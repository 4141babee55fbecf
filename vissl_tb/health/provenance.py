"""Records what an attempt runs: its command, commit, source files and packages. Raises `code_changed`."""

import hashlib
import multiprocessing
import os
import platform
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType

from vissl_tb.cluster import slurm
from vissl_tb.cluster.environment import (
    COMMIT_VARIABLE,
    LAUNCH_COMMAND_VARIABLE,
    STDERR_VARIABLE,
    SUBMITTED_IN_VARIABLE,
)
from vissl_tb.common.processes import commit_of, git, process_status
from vissl_tb.common.records import Record
from vissl_tb.common.secrets import masked_command
from vissl_tb.common.worker import in_background
from vissl_tb.injection.pinning import SNAPSHOT_VARIABLE
from vissl_tb.log.format.notes import AlertNote, ProvenanceNote
from vissl_tb.log.layout import mark_as_launched
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_WAIT_AT_CLOSE_SEC = 0.5
_MOST_SOURCES = 500


class Provenance(LogObserver):
    """Writes what is known at once, and the rest when git has answered. It also ends the job's `queued`."""

    _complete: "Future[ProvenanceNote] | None" = None

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        if run.overview.attempts[-1].provenance.command:  # the process has opened the run again
            return ()
        if submitted_in := os.environ.get(SUBMITTED_IN_VARIABLE):
            mark_as_launched(Path(submitted_in), run.directory)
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
            note, self._complete = self._complete.result(), None
            _add_what_is_new(run, note)
        return ()

    def on_close(self, run: RunWriter) -> Iterable[Record]:
        if self._complete is not None:
            wait([self._complete], _WAIT_AT_CLOSE_SEC)
        return self.on_batch(run)


def _add_what_is_new(run: RunWriter, note: ProvenanceNote) -> None:
    *earlier, attempt = run.overview.attempts
    packages = next((it.provenance.packages for it in reversed(earlier) if it.provenance.packages), "")
    sources = next((it.provenance.sources for it in reversed(earlier) if it.provenance.sources), {})
    run.add_note(
        replace(
            note,
            packages="" if note.packages == packages else note.packages,
            sources={} if note.sources == sources else note.sources,
        )
    )
    changed = [name for name, digest in note.sources.items() if sources.get(name, digest) != digest]
    if changed and (attempt.start_step or earlier[-1].was_cut_short):
        files = ", ".join(changed[:5]) + (f" and {len(changed) - 5} more" if changed[5:] else "")
        message = f"this attempt runs other code than the one before, with changes in {files}"
        run.add_note(AlertNote("code_changed", attempt.start_step, message=message))


@cache
def _look_up(pid: int, folder: str, command: str, stderr: str) -> "Future[ProvenanceNote]":
    """Ask git and SLURM once in each process, on a thread of its own, since either may be slow."""

    def ask() -> ProvenanceNote:
        note = ProvenanceNote(command, stderr, packages=_packages())
        if SNAPSHOT_VARIABLE in os.environ:
            note.commit, plus, _ = os.environ.get(COMMIT_VARIABLE, "").partition("+")
            note.has_changes = bool(plus)
        else:
            note.commit = commit_of(folder)
            note.has_changes = bool(
                note.commit and git(folder, "status", "--porcelain", "--untracked-files=no")
            )
            _hash_sources(note, folder)
        jobs_stderr, ends_at = slurm.stderr_and_end_of_this_job()
        return replace(note, stderr=stderr or jobs_stderr, ends_at=ends_at)

    return in_background(ask)


def _packages() -> str:
    """List the versions by the names of their folders, as reading each one's metadata takes long on NFS."""
    versions: dict[str, str] = {}
    for folder in reversed(sys.path):
        with suppress(OSError):
            found = [it.removesuffix(".dist-info") for it in os.listdir(folder) if it.endswith(".dist-info")]
            versions.update(it.partition("-")[::2] for it in found)
    lines = sorted((f"{name}=={version}" for name, version in versions.items()), key=str.lower)
    return " ".join([f"Python=={platform.python_version()}", *lines])


def _hash_sources(note: ProvenanceNote, folder: str) -> None:
    """Note the imported files that are no part of Python, of an installed package or of this one."""
    not_ours = tuple(f"{it}{os.sep}" for it in (os.path.dirname(os.__file__), Path(__file__).parents[2]))
    modules = [it for it in list(sys.modules.values()) if type(it) is ModuleType]
    files = {file for it in modules if isinstance(file := vars(it).get("__file__"), str)}
    files = {
        it for it in files if it.endswith(".py") and not it.startswith(not_ours) and "-packages" not in it
    }
    began = _process_start()
    for file in sorted(files)[:_MOST_SOURCES]:
        with suppress(OSError):
            name = os.path.relpath(file, folder)
            note.sources[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:10]
            if began < os.stat(file).st_mtime:
                note.edited_at_startup = name


def _process_start() -> float:
    """Return the latest time at which this process may have begun. psutil's can be a second early."""
    status = process_status(os.getpid())
    if status is None:
        return time.time()
    age_sec = time.clock_gettime(time.CLOCK_BOOTTIME) - (status.start_ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.time() - age_sec


def _source_folder() -> str:
    """Return the folder of the program's script, or the current one if the main script is a launcher's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if not script or os.path.abspath(script).startswith(sys.prefix + os.sep) or "site-packages" in script:
        return os.getcwd()
    return str(Path(script).absolute().parent)


def _stderr_file() -> str:
    path = os.path.realpath("/dev/fd/2")
    return path if os.path.isfile(path) else ""
