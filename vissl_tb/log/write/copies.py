"""Copies a run: as `earlier-N` before a rewind that no preemption explains, or as a new branch's history.

A running TensorBoard never goes back to an earlier file. So a branch gets its history in a new last file,
which rewinds everything, and then has the parent's points followed by the branch's own so far.

If a kill interrupts a copy, the next attempt makes it.
"""

import itertools
import os
import shutil
import sqlite3
import time
import uuid
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vissl_tb.common.file_names import ARCHIVE_PREFIX, COPIED_EVENT_FILE, HISTORY_DRAFT
from vissl_tb.common.files import sync_directory
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import in_background
from vissl_tb.log.format.entries import HPARAMS_PREFIX
from vissl_tb.log.format.events import framed, note_event, version_event
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import CopiedHistoryNote, make_note
from vissl_tb.log.layout import event_files, find_logs, next_event_file
from vissl_tb.log.read.attempts import AttemptInfo
from vissl_tb.log.read.current_events import CurrentEvents
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import Index, extent_of, load_index
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import Position, RecordBatch, read_file
from vissl_tb.log.read.resume import rewind_to_step
from vissl_tb.log.read.timeline import NEVER
from vissl_tb.log.write.appender import publish
from vissl_tb.log.write.projector import copy_embeddings

_MOST_COPIED_BYTES = 1 << 20  # the new attempt's points wait for the copy


def next_archive(run: Path) -> Path:
    folders = (run / f"{ARCHIVE_PREFIX}{number}" for number in itertools.count(1))
    return next(folder for folder in folders if not find_logs(folder))


def archive_run(run: Path, target: Path, stop: Position) -> bool:
    """Keep the run's points up to `stop`. Return True if `target` shares its files, which must not grow."""
    paths = [path for path in event_files(run) if path.name <= stop.file]
    copy_embeddings(run, target, _link_or_copy)
    if sum(path.stat().st_size for path in paths) <= _MOST_COPIED_BYTES:
        publish(target / COPIED_EVENT_FILE, CurrentEvents([run], stop=stop))
        return False
    target.mkdir(parents=True, exist_ok=True)
    for path in paths:
        _link_or_copy(path, target / path.name)
    sync_directory(target)
    return True


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # mounts of object stores have no links
        shutil.copyfile(source, target)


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
    limit = rewind_to_step(below, History.of(parent, load_index(parent).overview))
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


class BranchCopier:
    """Starts the copy if a branch lacks its history, and hands the result to the writer thread."""

    def __init__(self, log: Path, reporter: WarningReporter) -> None:
        self._log, self._reporter = log, reporter
        self._has_begun = False
        self._copy: Future[HistoryDraft | None] | None = None

    def result(self, overview: LogOverview) -> HistoryDraft | CopiedHistoryNote | None:
        """Return a draft to adopt or a note to write, once the copy has ended."""
        self._begin(overview)
        if self._copy is None or not self._copy.done():
            return None
        copy, self._copy = self._copy, None
        if isinstance(error := copy.exception(), OSError | sqlite3.Error):
            message = f"cannot copy a history in {self._log}: {error}. The next attempt tries again."
            self._reporter.storage_fault("copy failed", message)
            return None
        return copy.result() or CopiedHistoryNote()

    def wait(self, overview: LogOverview, seconds: float) -> None:
        self._begin(overview)
        if self._copy is not None and wait([self._copy], max(0.0, seconds)).not_done:
            message = f"copying a history in {self._log} is left to the next attempt"
            self._reporter.warn("copy unfinished", message)

    def _begin(self, overview: LogOverview) -> None:
        if not self._has_begun and overview.attempts[0].parent and not overview.has_copied_history:
            self._copy = in_background(partial(draft_history, self._log, list(overview.attempts)))
        self._has_begun = True
