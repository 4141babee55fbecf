"""Copies a log's history in the background: into a new branch, or into `earlier-N` when a run starts over.

A running TensorBoard never goes back to an earlier file. So a branch gets its history in a new last file,
which rewinds everything, and then has the parent's points followed by the branch's own so far.

If a kill interrupts a copy, the next attempt makes it.
"""

import itertools
import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from vissl_tb.common.file_names import ARCHIVE_PREFIX, COPIED_EVENT_FILE, HISTORY_DRAFT
from vissl_tb.common.files import sync_directory
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import wake_all_workers
from vissl_tb.log.format.entries import HPARAMS_PREFIX
from vissl_tb.log.format.events import framed, note_event, version_event
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import ArchivedRunNote, CopiedHistoryNote, Note, RewindNote, make_note
from vissl_tb.log.layout import event_files, next_event_file, safe_names
from vissl_tb.log.read.attempt_info import AttemptInfo
from vissl_tb.log.read.current_events import CurrentEvents
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import Index, extent_of, load_index
from vissl_tb.log.read.main_axis import MainAxis
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import Position, RecordBatch, read_file
from vissl_tb.log.read.rewind import NEVER
from vissl_tb.log.read.timeline import AttemptStart, Change
from vissl_tb.log.write.appender import publish


@dataclass
class HistoryDraft:
    """A branch's history file before it is published, and an overview of the points in it."""

    draft: Path
    overview: LogOverview


def draft_history(branch: Path, attempts: list[AttemptInfo]) -> HistoryDraft | None:
    """Copy the parent's points below the branch's lowest start step. Return None if the parent has no log."""
    parent = Path(os.path.normpath(branch / attempts[0].parent))
    if not (parent.is_dir() and event_files(parent)):
        return None
    for stale in branch.glob(HISTORY_DRAFT.format("*")):
        stale.unlink(missing_ok=True)
    below = min((it.start_step for it in attempts if it.start_step is not None), default=NEVER)
    overview = load_index(parent).overview
    parent_history = History(parent, overview)
    limit = MainAxis(parent_history, below).rewind_of(parent_history, overview.latest)
    history = HistoryDraft(branch / HISTORY_DRAFT.format(uuid.uuid4().hex), LogOverview())
    with history.draft.open("wb") as file:
        file.write(framed(version_event(time.time())))
        # Twice, since the Python server ignores a run's first rewind.
        file.write(2 * framed(note_event(make_note(CopiedHistoryNote(begins=True), rewind_to=0))))
        file.writelines(map(frame, CurrentEvents([parent], limit, wanted=_is_inherited)))
    timeline = history.overview.timeline()
    for part in read_file(history.draft):
        if isinstance(part, RecordBatch):
            for change in timeline.interpret(timeline.decoder.decode(part.payloads)):
                history.overview.apply(change)
    return history


def adopt_history(branch: Path, history: HistoryDraft, index: Index) -> Position:
    """Add the branch's own points to the draft and publish it. Update `index`, and return its new end."""
    with history.draft.open("ab") as file:
        file.writelines(map(frame, CurrentEvents([branch])))
        file.write(framed(note_event(make_note(CopiedHistoryNote(begins=False)))))
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    path = next_event_file(branch, after=index.end.file)
    os.replace(history.draft, path)
    sync_directory(branch)
    index.overview.inherit(history.overview)
    index.extents.append(extent_of(path, size, size))
    index.overview.apply(index.end)
    return index.end


def _is_inherited(tag: str, step: int) -> bool:
    return not tag.startswith((HPARAMS_PREFIX, "Job/"))


def archives_to_make(
    log: Path, overview: LogOverview, start_step: int | None
) -> tuple[list[str], str | None]:
    """Return the archives that a new attempt must make, and the one for the run that it starts over, if any.

    A run is archived if it ended by itself, even short of `max_steps`, or if its user ended it with Ctrl-C.
    """
    owed = [
        name
        for attempt in overview.attempts[-1:]
        for name in attempt.pending_archives
        if name not in overview.archives
    ]
    owed = [name for name in owed if name.removeprefix(ARCHIVE_PREFIX).isdecimal()]  # they come from disk
    last = overview.training
    if start_step != 0 or last is None or not (last.closed_cleanly or last.cause == "SIGINT"):
        return owed, None
    if overview.end is None or overview.end < 0:
        return owed, None
    name = next_archive_name(log, [*overview.archives, *owed])
    return [*owed, name], name


def next_archive_name(log: Path, taken: list[str]) -> str:
    names = (f"{ARCHIVE_PREFIX}{number}" for number in itertools.count(1))
    return next(name for name in names if name not in taken and not (log / name).exists())


def archive_run(log: Path, name: str, sub_runs: list[str]) -> None:
    """Copy what came before the attempt that named this archive.

    Event files only grow, so it is all there.
    """

    def is_the_rerun(change: Change) -> bool:
        if isinstance(change, AttemptStart):
            return change.note is not None and name in change.note.pending_archives
        return (
            isinstance(change, Note) and isinstance(change.body, RewindNote) and change.body.archive == name
        )

    for part in ["", *sub_runs]:
        target = log / name / part / COPIED_EVENT_FILE
        if (log / part).is_dir() and event_files(log / part) and not target.exists():
            events = iter(CurrentEvents([log / part], ends_at=is_the_rerun))
            if (first := next(events, None)) is not None:
                publish(target, itertools.chain([first], events))


_T = TypeVar("_T")


class _Copier:
    """Runs all copies on one daemon thread. An executor's thread would keep the process from exiting."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._pid = 0

    def submit(self, work: Callable[[], _T]) -> "Future[_T]":
        if self._pid != os.getpid():
            self._pid, self._jobs = os.getpid(), SimpleQueue()
            threading.Thread(target=self._run, name="vissl_tb copier", daemon=True).start()
        future: Future[_T] = Future()
        self._jobs.put((future, work))
        return future

    def _run(self) -> None:
        while True:
            future, work = self._jobs.get()
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
            wake_all_workers()  # the one that takes the result may be asleep


in_background = _Copier().submit


class HistoryCopier:
    """Starts the copies that an attempt has to make, and hands their results to the writer thread."""

    def __init__(
        self, log: Path, overview: LogOverview, pending_archives: list[str], reporter: WarningReporter
    ) -> None:
        self._log, self._reporter = log, reporter
        # Each copy, with the note that records its end unless it returns a draft to adopt.
        self._under_way: dict[Future[HistoryDraft | None], ArchivedRunNote | CopiedHistoryNote] = {}
        for name in pending_archives:
            self.archive(name, safe_names(overview.sub_runs))
        if overview.attempts[0].parent and not overview.has_copied_history:
            copy = in_background(partial(draft_history, log, list(overview.attempts)))
            self._under_way[copy] = CopiedHistoryNote()

    def archive(self, name: str, sub_runs: list[str]) -> None:
        """Start to copy the run that was started over, and these sub-runs of it, to the folder `name`."""
        self._under_way[in_background(partial(archive_run, self._log, name, sub_runs))] = ArchivedRunNote(
            name
        )

    def results(self) -> Iterator[HistoryDraft | ArchivedRunNote | CopiedHistoryNote]:
        """Yield for each copy that has ended either a draft to adopt or a note to write."""
        for copy in [copy for copy in self._under_way if copy.done()]:
            note = self._under_way.pop(copy)
            if isinstance(error := copy.exception(), OSError | sqlite3.Error):
                message = f"cannot copy a history in {self._log}: {error}. The next attempt tries again."
                self._reporter.storage_fault("copy failed", message)
            else:
                yield copy.result() or note

    def wait(self, seconds: float) -> None:
        if wait(self._under_way, max(0.0, seconds)).not_done:
            self._reporter.warn(
                "copy unfinished", f"copying a history in {self._log} is left to the next attempt"
            )
