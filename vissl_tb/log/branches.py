"""Giving a branch its parent's history, while the branch is being written.

A running TensorBoard never goes back to an earlier file. So the history comes in a new last one, which
rewinds everything, and then has the history and the branch's own points so far.
"""

import math
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from vissl_tb.core.files import sync_directory
from vissl_tb.log.format.entries import (
    HPARAMS_PREFIX,
    framed,
    note_event,
    version_event,
)
from vissl_tb.log.format.framing import frame
from vissl_tb.log.ledger import Attempt, Ledger
from vissl_tb.log.notes import Restated, note_of
from vissl_tb.log.spans import LOWEST
from vissl_tb.log.storage.files import event_files, next_event_file
from vissl_tb.log.storage.index import Index, extent_of
from vissl_tb.log.storage.reader import Batch, Position, read_file
from vissl_tb.log.survivors import Survivors

_DRAFT_NAME = ".history-{}.draft"


@dataclass
class History:
    """A draft of that file, and its ledger."""

    draft: Path
    ledger: Ledger


def draft_history(branch: Path, attempts: list[Attempt]) -> History | None:
    """None if the parent has no log. A resume from an older checkpoint lowers the limit."""
    parent = Path(os.path.normpath(branch / attempts[0].parent))
    if not (parent.is_dir() and event_files(parent)):
        return None
    for stale in branch.glob(_DRAFT_NAME.format("*")):
        stale.unlink(missing_ok=True)
    below = min((it.start_step for it in attempts if it.start_step is not None), default=math.inf)
    history = History(branch / _DRAFT_NAME.format(uuid.uuid4().hex), Ledger())
    with history.draft.open("wb") as file:
        file.write(framed(version_event(time.time())))
        # Twice, since the Python server ignores a run's first rewind.
        file.write(2 * framed(note_event(note_of(Restated(begins=True), rewind_to=0))))
        file.writelines(map(frame, Survivors([parent], below, wanted=_is_inherited)))
    timeline = history.ledger.timeline()
    for part in read_file(history.draft):
        if isinstance(part, Batch):
            for change in timeline.interpret(timeline.decoder.decode(part.payloads)):
                history.ledger.apply(change)
    return history


def adopt_history(branch: Path, history: History, index: Index) -> Position:
    """Complete and publish the file, and bring the `index`, which covers all else, up to its end."""
    with history.draft.open("ab") as file:
        file.writelines(map(frame, Survivors([branch])))
        file.write(framed(note_event(note_of(Restated(begins=False)))))
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    path = next_event_file(branch, after=index.end.file)
    os.replace(history.draft, path)
    sync_directory(branch)
    ledger, old = index.ledger, history.ledger
    ledger.latest.update({tag: point for tag, point in old.latest.items() if tag not in ledger.latest})
    ledger.end = max((end for end in (ledger.end, old.end) if end is not None), default=None)
    ledger.is_restated = ledger.has_rewind = True
    ledger.spans.cover(LOWEST)
    ledger.spans.cover(old.end or 0)
    index.extents.append(extent_of(path, size, size))
    ledger.apply(index.end)
    return index.end


def _is_inherited(tag: str, step: int) -> bool:
    return not tag.startswith((HPARAMS_PREFIX, "Job/"))
