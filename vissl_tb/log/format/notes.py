"""What the notes in a log say. Each is JSON in a `SessionLog`, with its kind under `event`."""

import time
from dataclasses import dataclass, field
from typing import Any

from vissl_tb.common.typed_json import restored
from vissl_tb.log.format.entries import Note


@dataclass
class Start:
    """An attempt begins. `machine` and `born` tell its process from a later one with the same `pid`."""

    host: str = ""
    pid: int = 0
    machine: str = ""
    born: float | None = None
    csv: bool = False
    again: bool = False
    sound_tags: int | None = None
    since: float | None = None  # when its start-up began
    scheduler: str = ""
    job_id: str = ""
    world_size: int | None = None
    max_steps: int | None = None
    parent: str = ""  # of a branch: the log whose history it begins with, as a relative path
    keeps: list[str] = field(default_factory=list)  # folders for all that came before, not yet filled


@dataclass
class Stop:
    ended: str = "closed"
    cause: str = ""
    last_step: int | None = None


@dataclass
class Spent:
    """An attempt's time so far, where its points cannot tell."""

    checkpoint_sec: float = 0.0
    stalled_sec: float = 0.0
    is_stalled: bool = False
    step_size: int = 1
    uses_gpu: bool = False


@dataclass
class Alert:
    kind: str = ""
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    message: str = ""
    details: str = ""  # stacks, or a traceback
    attempt: int = 0  # the ledger fills it in


@dataclass
class SubRun:
    """A folder that is rewound with this log."""

    name: str = ""


@dataclass
class Kept:
    """A finished run has been copied to this folder."""

    name: str = ""


@dataclass
class Restated:
    """Between one that `begins` and one that does not, points are said again, and are no attempt's work."""

    begins: bool = False


@dataclass
class FirstRewind:
    """The Python server ignores a run's first rewind, so this one goes before the real one."""


Facts = Start | Stop | Spent | Alert | SubRun | Kept | Restated | FirstRewind

_KINDS: dict[str, type[Facts]] = {
    "start": Start,
    "stop": Stop,
    "spent": Spent,
    "alert": Alert,
    "sub_run": SubRun,
    "kept": Kept,
    "restated": Restated,
    "first_rewind": FirstRewind,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def note_of(facts: Facts, rewind_to: int | None = None, wall_time: float | None = None) -> Note:
    fields = {"event": _NAMES[type(facts)], **vars(facts)}
    return Note(rewind_to or 0, wall_time or time.time(), rewinds=rewind_to is not None, facts=fields)


def facts_of(fields: dict[str, Any]) -> Facts | None:
    """None for a kind from a later release, or a damaged note."""
    kind = _KINDS.get(str(fields.get("event")))
    return None if kind is None else restored(fields, kind)
