"""Copies a log's events without the superseded ones, in little memory.

Branches, archived runs and `vissl-tb compact` are made with this.
"""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.log.format.decoder import Decoder
from vissl_tb.log.format.entries import Points, Stepless
from vissl_tb.log.format.events import note_event
from vissl_tb.log.format.notes import (
    AlertNote,
    ClockNote,
    ExitNote,
    Note,
    ProvenanceNote,
    ReopenNote,
    RewindNote,
    StartNote,
    StopNote,
    SubRunNote,
)
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import Damage, Position, read_file
from vissl_tb.log.read.timeline import AttemptStart, Change, Rewind, Timeline, UpcomingRewinds

_CHUNK_RECORDS = 256
_ABOUT_ATTEMPTS = (
    StartNote
    | StopNote
    | ReopenNote
    | ExitNote
    | ClockNote
    | RewindNote
    | ProvenanceNote
    | AlertNote
    | SubRunNote
)


class _Chunk(NamedTuple):
    payloads: Sequence[bytes]
    timeline: Timeline


@dataclass
class CurrentEvents:
    """Yields the serialized events that no rewind has superseded, with each tag's steps ascending.

    Notes and placeholders are left out. The `logs` are read as one, and twice: on construction to find
    the rewinds, and again to filter. Iterate only once.
    """

    logs: Sequence[Path]
    limit: Rewind = field(default_factory=Rewind)  # also leave out what this would supersede
    attempt: int | None = None  # give only what this attempt wrote, superseded or not
    stop: Position | None = None  # read no further than this
    wanted: Callable[[str, int], bool] | None = None  # asked once for each surviving point, in order
    on_bytes: Callable[[int], None] = lambda count: None  # for a progress bar
    on_damage: Callable[[Damage], None] = lambda damage: None
    keeps_attempts: bool = False  # also give the notes that say what ran, and how it ended

    def __post_init__(self) -> None:
        self.attempts = 0
        self._ends: dict[Path, int] = {}  # how far each file was read; a live log grows between the passes
        self._tops: list[float] = []  # each chunk's highest step, or infinity if it has more than points
        overview = LogOverview()
        rewinds = self._find_rewinds(overview)
        self._upcoming = UpcomingRewinds(rewinds if self.attempt is None else [])

        self._unordered = set(overview.unordered)

    def __iter__(self) -> Iterator[bytes]:
        keeps_all = self.wanted is None and self.attempt is None and not self._unordered
        safe_below = min(self.limit.lowest_step, self._upcoming.combined.lowest_step)
        # Tags whose steps go backwards are sorted in a database, which is deleted when it is closed.
        with closing(sqlite3.connect("")) as sorter:
            sorter.execute("CREATE TABLE points (step INT, tag TEXT, payload BLOB, PRIMARY KEY (step, tag))")
            for top, chunk in zip(self._tops, self._chunks(Decoder), strict=False):
                if keeps_all and top < safe_below:  # then the chunk need not even be decoded
                    yield from chunk.payloads
                    continue
                yield from self._filter_chunk(chunk, sorter)
                safe_below = min(self.limit.lowest_step, self._upcoming.combined.lowest_step)
            for step, tag, payload in sorter.execute("SELECT * FROM points ORDER BY step, tag"):
                if self.wanted is None or self.wanted(tag, step):
                    yield payload

    def _find_rewinds(self, overview: LogOverview) -> list[Rewind]:
        """Make the first pass, which also fills `overview` and `_tops`."""
        rewinds: list[Rewind] = []
        for payloads, timeline in self._chunks(lambda: Decoder(joins_scalars=True), self.on_damage):
            top = -math.inf
            self._tops.append(math.inf)
            for change in timeline.interpret(timeline.decoder.decode(payloads)):
                top = max(top, change.step) if type(change) is Points else math.inf
                if isinstance(change, Rewind):
                    rewinds.append(change)
                overview.apply(change)
            self._tops[-1] = top
            self.attempts = max(self.attempts, timeline.attempt)
        return rewinds

    def _filter_chunk(self, chunk: _Chunk, sorter: sqlite3.Connection) -> Iterator[bytes]:
        """Yield what survives of a chunk."""
        timeline = chunk.timeline
        for payload in chunk.payloads:
            steps: dict[str, int] = {}
            for change in timeline.interpret(timeline.decoder.decode([payload])):
                if isinstance(change, Points):
                    steps.update(dict.fromkeys(change.tags, change.step))
                elif isinstance(change, Rewind):
                    self._upcoming.pass_one()
                elif isinstance(change, Stepless) and change.is_content and self._is_chosen(timeline):
                    yield payload
                elif self.keeps_attempts and self._is_chosen(timeline):
                    yield from _without_rewind(change)
            if steps and self._is_chosen(timeline):
                yield from self._filter_event(payload, steps, sorter)

    def _is_chosen(self, timeline: Timeline) -> bool:
        if self.attempt is None:
            return True
        return self.attempt == timeline.attempt and not timeline.is_in_copied_history

    def _filter_event(
        self, payload: bytes, steps: dict[str, int], sorter: sqlite3.Connection
    ) -> Iterator[bytes]:
        kept = set()
        for tag, step in steps.items():
            if self._upcoming.combined.supersedes(tag, step) or self.limit.supersedes(tag, step):
                continue
            if tag in self._unordered:
                sorter.execute(
                    "REPLACE INTO points VALUES (?, ?, ?)", (step, tag, _with_only(payload, {tag}))
                )
            elif self.wanted is None or self.wanted(tag, step):
                kept.add(tag)
        if kept:
            yield payload if len(kept) == len(steps) else _with_only(payload, kept)

    def _chunks(
        self, decoder: Callable[[], Decoder], on_damage: Callable[[Damage], None] = lambda damage: None
    ) -> Iterator[_Chunk]:
        """Read all logs. The second pass stops where the first did, so it gets the same chunks."""
        known, known_paths = dict(self._ends), defaultdict(list)
        for path in known:
            known_paths[path.parent].append(path)
        for log in self.logs:
            timeline = Timeline(decoder=decoder())
            paths = known_paths[log] if known else event_files(log)
            for path in paths:
                offset, end = 0, known.get(path)
                if self.stop is not None and path.name >= self.stop.file:
                    end = self.stop.offset if path.name == self.stop.file else 0
                for part in read_file(path, 0, end):
                    if isinstance(part, Damage):
                        on_damage(part)
                        continue
                    self.on_bytes((part.end.offset - offset) // 2)  # each pass is half of the work
                    self._ends[path] = offset = part.end.offset
                    for first in range(0, len(part.payloads), _CHUNK_RECORDS):
                        yield _Chunk(part.payloads[first : first + _CHUNK_RECORDS], timeline)


def _without_rewind(change: Change) -> Iterator[bytes]:
    """Yield a note about an attempt, in a form that hides no point."""
    if isinstance(change, AttemptStart) and change.note is not None:
        change = Note(0, change.wall_time, False, replace(change.note, named_step=change.start_step))
    if isinstance(change, Note) and isinstance(body := change.body, _ABOUT_ATTEMPTS):
        body = RewindNote(start_step=body.start_step) if isinstance(body, RewindNote) else body
        yield note_event(Note(0, change.wall_time, False, body)).SerializeToString()


def _with_only(payload: bytes, tags: set[str]) -> bytes:
    """Return the serialized event without the values of other tags."""
    event = Event.FromString(payload)
    for index in reversed(range(len(event.summary.value))):
        if event.summary.value[index].tag not in tags:
            del event.summary.value[index]
    return bytes(event.SerializeToString())
