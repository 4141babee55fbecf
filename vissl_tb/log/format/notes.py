"""What the notes in a log say. Each is JSON in a `SessionLog`, with its kind under `event`."""

import time
from dataclasses import dataclass, field
from typing import Any

from vissl_tb.common.typed_json import from_json, stored_as, to_json
from vissl_tb.log.format.entries import Note


@dataclass
class StartNote:
    """An attempt begins. `machine` and `born` tell its process from a later one with the same `pid`."""

    host: str = ""
    pid: int = 0
    machine: str = ""
    process_started_at: float | None = stored_as("born", default=None)
    csv: bool = False
    is_rewrite: bool = stored_as("again", default=False)
    readable_tag_count: int | None = stored_as("sound_tags", default=None)
    startup_began_at: float | None = stored_as("since", default=None)
    scheduler: str = ""
    job_id: str = ""
    world_size: int | None = None
    max_steps: int | None = None
    parent: str = ""  # of a branch: the log whose history it begins with, as a relative path
    pending_archives: list[str] = stored_as(
        "keeps", default_factory=list
    )  # folders for all that came before, not yet filled


@dataclass
class StopNote:
    ended: str = "closed"
    cause: str = ""
    last_step: int | None = None


@dataclass
class TimeSpentNote:
    """An attempt's time so far, where its points cannot tell."""

    checkpoint_sec: float = 0.0
    stalled_sec: float = 0.0
    is_stalled: bool = False
    step_size: int = 1
    uses_gpu: bool = False


@dataclass
class AlertNote:
    kind: str = ""
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    message: str = ""
    details: str = ""  # stacks, or a traceback
    attempt: int = 0  # the ledger fills it in


@dataclass
class SubRunNote:
    """A folder that is rewound with this log."""

    name: str = ""


@dataclass
class ArchivedRunNote:
    """A finished run has been copied to this folder."""

    name: str = ""


@dataclass
class CopiedHistoryNote:
    """Between one that `begins` and one that does not, points are said again, and are no attempt's work."""

    begins: bool = False


@dataclass
class FirstRewindNote:
    """The Python server ignores a run's first rewind, so this one goes before the real one."""


NoteBody = (
    StartNote
    | StopNote
    | TimeSpentNote
    | AlertNote
    | SubRunNote
    | ArchivedRunNote
    | CopiedHistoryNote
    | FirstRewindNote
)

_KINDS: dict[str, type[NoteBody]] = {
    "start": StartNote,
    "stop": StopNote,
    "spent": TimeSpentNote,
    "alert": AlertNote,
    "sub_run": SubRunNote,
    "kept": ArchivedRunNote,
    "restated": CopiedHistoryNote,
    "first_rewind": FirstRewindNote,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def make_note(facts: NoteBody, rewind_to: int | None = None, wall_time: float | None = None) -> Note:
    fields = {"event": _NAMES[type(facts)], **to_json(facts)}
    return Note(rewind_to or 0, wall_time or time.time(), rewinds=rewind_to is not None, facts=fields)


def parse_note(fields: dict[str, Any]) -> NoteBody | None:
    """None for a kind from a later release, or a damaged note."""
    kind = _KINDS.get(str(fields.get("event")))
    return None if kind is None else from_json(fields, kind)
