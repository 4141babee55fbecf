"""A log's records without what was superseded, in little memory: for branches, reruns and `compact`."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.log.format.entries import HPARAMS_PREFIX, Decoder, Points, Stepless
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import Damage, read_file
from vissl_tb.log.read.timeline import AttemptStart, Rewind, Timeline

_CHUNK_RECORDS = 256


class _Chunk(NamedTuple):
    payloads: list[bytes]
    timeline: Timeline


@dataclass
class CurrentEvents:
    """Yields the payloads of events, with no marker or placeholder, and with each tag's steps ascending.

    It reads twice: for the cuts, and then for what no later cut hides. The `logs` are read as one.
    """

    logs: Sequence[Path]
    below: float = math.inf
    attempt: int | None = None  # only what this one wrote, superseded or not
    ends_at: Callable[[AttemptStart], bool] = lambda begin: False
    wanted: Callable[[str, int], bool] | None = None  # asked once for each point that survives, in order
    on_bytes: Callable[[int], None] = lambda count: None
    on_damage: Callable[[Damage], None] = lambda damage: None

    def __post_init__(self) -> None:
        self.attempts = 0
        self._ends: dict[Path, int] = {}  # a live log grows between the two readings
        self._tops: list[float] = []  # each chunk's highest step, or infinity if it has more than points
        # For each tag, or None for all: the lowest step of its last cut, of its last two, and so on.
        self._limits: defaultdict[str | None, list[float]] = defaultdict(list)
        self._unordered: set[str] = set()
        self._survey()

    def __iter__(self) -> Iterator[bytes]:
        is_plain = self.wanted is None and self.attempt is None and not self._unordered
        limit = self._lowest_limit()
        with closing(sqlite3.connect("")) as aside:  # deleted when closed
            aside.execute("CREATE TABLE points (step INT, tag TEXT, payload BLOB, PRIMARY KEY (step, tag))")
            for top, chunk in zip(self._tops, self._chunks(Decoder), strict=False):
                if is_plain and top < limit:
                    yield from chunk.payloads
                elif (yield from self._sift(chunk, aside)):
                    break
                else:
                    limit = self._lowest_limit()
            for step, tag, payload in aside.execute("SELECT * FROM points ORDER BY step, tag"):
                if self.wanted is None or self.wanted(tag, step):
                    yield payload

    def _survey(self) -> None:
        overview, cuts = LogOverview(), list[Rewind]()
        for payloads, timeline in self._chunks(lambda: Decoder(joins_scalars=True), self.on_damage):
            top = -math.inf
            self._tops.append(math.inf)
            for change in timeline.interpret(timeline.decoder.decode(payloads)):
                if isinstance(change, AttemptStart) and self.ends_at(change):
                    self._note_cuts(cuts, overview)
                    return
                top = max(top, change.step) if type(change) is Points else math.inf
                if isinstance(change, Rewind):
                    cuts.append(change)
                overview.apply(change)
            self._tops[-1], self.attempts = top, max(self.attempts, timeline.attempt)
        self._note_cuts(cuts, overview)

    def _note_cuts(self, cuts: list[Rewind], overview: LogOverview) -> None:
        self._unordered = set(overview.unordered)
        for cut in reversed(cuts) if self.attempt is None else ():
            limits = self._limits[cut.tag]
            limits.append(min([cut.step, *limits[-1:]]))

    def _lowest_limit(self) -> float:
        return min([self.below, *(limits[-1] for limits in self._limits.values() if limits)])

    def _survives(self, tag: str, step: int) -> bool:
        limit = min([self.below, *self._limits[None][-1:], *self._limits.get(tag, [])[-1:]])
        return step < limit or tag.startswith(HPARAMS_PREFIX)

    def _sift(self, chunk: _Chunk, aside: sqlite3.Connection) -> Generator[bytes, None, bool]:
        """Returns whether it met the end."""
        timeline = chunk.timeline
        for payload in chunk.payloads:
            steps: dict[str, int] = {}
            for change in timeline.interpret(timeline.decoder.decode([payload])):
                is_chosen = self.attempt is None or (
                    self.attempt == timeline.attempt and not timeline.is_in_copied_history
                )
                if isinstance(change, Points):
                    steps.update(dict.fromkeys(change.tags, change.step))
                elif isinstance(change, Rewind) and self._limits.get(change.tag):
                    self._limits[change.tag].pop()
                elif isinstance(change, AttemptStart) and self.ends_at(change):
                    return True
                elif isinstance(change, Stepless) and change.is_content and is_chosen:
                    yield payload
            if steps and is_chosen:
                yield from self._surviving(payload, steps, aside)
        return False

    def _surviving(self, payload: bytes, steps: dict[str, int], aside: sqlite3.Connection) -> Iterator[bytes]:
        kept = set()
        for tag, step in steps.items():
            if not self._survives(tag, step):
                continue
            if tag in self._unordered:
                aside.execute("REPLACE INTO points VALUES (?, ?, ?)", (step, tag, with_only(payload, {tag})))
            elif self.wanted is None or self.wanted(tag, step):
                kept.add(tag)
        if kept:
            yield payload if len(kept) == len(steps) else with_only(payload, kept)

    def _chunks(
        self, decoder: Callable[[], Decoder], on_damage: Callable[[Damage], None] = lambda damage: None
    ) -> Iterator[_Chunk]:
        known = dict(self._ends)
        for log in self.logs:
            timeline = Timeline(decoder=decoder())
            for path in [it for it in known if it.parent == log] if known else event_files(log):
                offset = 0
                for part in read_file(path, 0, known.get(path)):
                    if isinstance(part, Damage):
                        on_damage(part)
                        continue
                    self.on_bytes((part.end.offset - offset) // 2)
                    self._ends[path] = offset = part.end.offset
                    for first in range(0, len(part.payloads), _CHUNK_RECORDS):
                        yield _Chunk(part.payloads[first : first + _CHUNK_RECORDS], timeline)


def with_only(payload: bytes, tags: set[str]) -> bytes:
    event = Event.FromString(payload)
    for place in reversed(range(len(event.summary.value))):
        if event.summary.value[place].tag not in tags:
            del event.summary.value[place]
    return bytes(event.SerializeToString())
