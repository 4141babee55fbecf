"""What a log means. The index, the CSV mirror and every reader follow these changes, so they agree."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vissl_tb.log.format.entries import HPARAMS_PREFIX, Decoder, Entry, ForeignFile, Note, Points, Stepless
from vissl_tb.log.read.records import BEGINNING, Damage, Position, read_log


class Rewind(NamedTuple):
    """Earlier points at or after `step` are superseded: those of `tag`, or with None those of all."""

    step: int
    tag: str | None = None

    def hides(self, tag: str, step: int) -> bool:
        # Both servers keep a run's first hyperparameters, whatever is rewound.
        return step >= self.step and self.tag in (None, tag) and not tag.startswith(HPARAMS_PREFIX)


class AttemptStart(NamedTuple):
    """What follows is the work of attempt `number`, counted from 1. Other writers' have no `facts`.

    A number comes twice if an attempt had to write everything again, in a new file.
    """

    number: int
    wall_time: float
    start_step: int | None
    facts: dict[str, Any]


Change = Points | Rewind | AttemptStart | Note | Stepless | Damage | Position


class Timeline:
    """Turns entries into changes.

    Invariant: applying the changes in order, where a later point replaces an earlier one of its tag and
    step, leaves the curves of an unbroken run. Steps 0-7, a resume at 5, and steps 5-6 give

        Begin(1)  Cut(0)  Points(0) ... Points(7)  Begin(2)  Cut(5)  Points(5)  Points(6)

    Other writers resume in a new file and need not say from where. There, as in TensorBoard's default
    server, each tag's first point cuts that tag.

    To go on from a position in one of our own attempts, give that attempt's number and start time.
    """

    def __init__(
        self, attempt: int = 0, started: float | None = None, decoder: Decoder | None = None
    ) -> None:
        self.attempt = attempt
        self.is_in_copied_history = False
        self.decoder = decoder or Decoder()
        self._started = started
        self._is_between_attempts = not attempt
        self._file_began: float | None = None
        self._foreign_tags: set[str] | None = None  # in another writer's file: those seen so far

    def read(
        self, directory: Path, start: Position = BEGINNING, stop: Position | None = None
    ) -> Iterator[Change]:
        """A `Position` follows about each megabyte, and the end of each file."""
        for part in read_log(directory, start, stop):
            if isinstance(part, Damage):
                yield part
            else:
                yield from self.interpret(self.decoder.decode(part.payloads))
                yield part.end

    def interpret(self, entries: Iterable[Entry]) -> Iterator[Change]:
        for entry in entries:
            if type(entry) is Points:
                if self._is_between_attempts:
                    yield self._begin(self._file_began or entry.wall_time, None, {})
                seen = self._foreign_tags
                if seen is not None and not seen.issuperset(entry.tags):
                    yield from [Rewind(entry.step, tag) for tag in entry.tags if tag not in seen]
                    seen.update(entry.tags)
                yield entry
            elif isinstance(entry, ForeignFile):
                self._file_began, self._foreign_tags, self._is_between_attempts = entry.wall_time, set(), True
            elif isinstance(entry, Note):
                yield from self._changes_of(entry)
            elif isinstance(entry, Stepless):
                yield entry

    def _changes_of(self, note: Note) -> Iterator[Change]:
        facts, start_step = note.facts, note.step if note.rewinds else None
        if facts.get("event") == "start":
            self._foreign_tags = None
            self.attempt -= bool(facts.get("again")) and note.wall_time == self._started
            yield self._begin(note.wall_time, start_step, facts)
        elif facts:
            if facts.get("event") == "restated":
                self.is_in_copied_history, self._foreign_tags = bool(facts.get("begins")), None
            yield note
        elif note.rewinds and self._is_between_attempts:  # another writer's `purge_step`
            yield self._begin(self._file_began or note.wall_time, start_step, {})
        if note.rewinds:
            yield Rewind(note.step)

    def _begin(self, wall_time: float, start_step: int | None, facts: dict[str, Any]) -> AttemptStart:
        self.attempt, self._started, self._is_between_attempts = self.attempt + 1, wall_time, False
        return AttemptStart(self.attempt, wall_time, start_step, facts)
