"""What a log holds, in brief: all that is needed to resume it or to describe it."""

from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeVar

from vissl_tb.log.format.entries import Entry, ForeignFile, Note, Points

HPARAMS_PREFIX = "_hparams_/"
_T = TypeVar("_T")


@dataclass
class Attempt:
    """One process's time as the log's writer. `ended` stays empty if it was killed, or still runs."""

    started: float
    last_write: float
    start_step: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    host: str = ""
    pid: int = 0
    ended: str = ""
    cause: str = ""
    foreign: bool = False


@dataclass
class Ledger:
    """A fold over a log's entries. Writing and scanning both go through `apply`, so they agree.

    `latest` has every tag that has a readable record, in order of first appearance, with the step
    and value of its newest point. After steps 0-7 of `a`, step 2 of `b` and a rewind to 5, it is
    `{"a": None, "b": (2, value)}`: the newest point of `a` is gone, and only a scan finds the next.
    """

    attempts: list[Attempt] = field(default_factory=list)
    latest: dict[str, tuple[int, float] | None] = field(default_factory=dict)
    unordered: list[str] = field(default_factory=list)  # tags whose steps have gone backwards
    sub_runs: list[str] = field(default_factory=list)  # folders that are rewound with this log
    end: int | None = None  # no point that survives is after this step
    stride: int = 1  # the longest pause between two steps of one attempt
    has_rewind: bool = False
    foreign_since: float | None = None  # a foreign file has begun, and has no point yet

    def apply(self, entry: Entry) -> None:
        if isinstance(entry, Points):
            self.add_points(entry)
        elif isinstance(entry, ForeignFile):
            self.foreign_since = entry.wall_time
        else:
            self._add_note(entry)

    def add_points(self, points: Points) -> None:
        step, wall_time, tags, values, _ = points
        if self.end is not None and step < self.end:
            self._note_disorder(step, tags)
        self.latest.update(zip(tags, zip(repeat(step), values, strict=False), strict=True))
        if not tags[0].startswith(HPARAMS_PREFIX):  # these have no place on the step axis
            self._advance(step, wall_time)

    def _note_disorder(self, step: int, tags: tuple[str, ...]) -> None:
        for tag in tags:
            latest = self.latest.get(tag, (step, 0.0))
            if latest is not None and latest[0] > step and tag not in self.unordered:
                self.unordered.append(tag)

    def _advance(self, step: int, wall_time: float) -> None:
        if self.foreign_since is not None or not self.attempts:
            self._begin(Attempt(self.foreign_since or wall_time, wall_time, foreign=True))
        attempt = self.attempts[-1]
        if wall_time > attempt.last_write:
            attempt.last_write = wall_time
        if attempt.start_step is not None and step < attempt.start_step:
            return
        if attempt.last_step is None:
            attempt.first_step = attempt.last_step = step
        elif step > attempt.last_step:
            self.stride = max(self.stride, step - attempt.last_step)
            attempt.last_step = step
        if self.end is None or step > self.end:
            self.end = step

    def _begin(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self.foreign_since = None

    def _add_note(self, note: Note) -> None:
        facts = note.facts
        start_step = note.step if note.rewinds else None
        if note.rewinds:
            self._rewind(note.step)
        if facts.get("event") == "start":
            host, pid = _fact(facts, "host", ""), _fact(facts, "pid", 0)
            self._begin(Attempt(note.wall_time, note.wall_time, start_step, host=host, pid=pid))
        elif facts.get("event") == "stop" and self.attempts:
            attempt = self.attempts[-1]
            attempt.last_write = max(attempt.last_write, note.wall_time)
            attempt.ended, attempt.cause = _fact(facts, "ended", "closed"), _fact(facts, "cause", "")
            if type(facts.get("last_step")) is int:
                self._advance(facts["last_step"], note.wall_time)
        elif facts.get("event") == "sub_run":
            self.sub_runs.append(_fact(facts, "name", ""))
        elif note.rewinds and self.foreign_since is not None and not facts:
            self._begin(Attempt(self.foreign_since, note.wall_time, start_step, foreign=True))

    def _rewind(self, step: int) -> None:
        self.has_rewind = True
        if self.end is not None:
            self.end = min(self.end, step - 1)
        for tag, latest in self.latest.items():
            # Both servers keep a run's first hyperparameters, whatever is rewound.
            if latest is not None and latest[0] >= step and not tag.startswith(HPARAMS_PREFIX):
                self.latest[tag] = None


def _fact(facts: dict[str, Any], name: str, default: _T) -> _T:
    value = facts.get(name)
    return value if isinstance(value, type(default)) else default
