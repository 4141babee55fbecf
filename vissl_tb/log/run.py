"""One folder of event files as one attempt writes it: taking it over, rewinding, adding points."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.core.problems import Problems
from vissl_tb.log.format.entries import (
    ALERTS_TAG,
    HPARAMS_PREFIX,
    Note,
    Points,
    checksum_of,
    note_event,
    placeholder_event,
)
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.notes import Facts, FirstRewind, Start, note_of
from vissl_tb.log.repeats import RepeatFilter
from vissl_tb.log.spans import Spans
from vissl_tb.log.storage.appender import Appender, Intruded
from vissl_tb.log.storage.index import extent_of, load_index, save_index
from vissl_tb.log.storage.ownership import Claim
from vissl_tb.log.storage.reader import BEGINNING, Position, first_damage
from vissl_tb.log.storage.takeover import CHECKED_AT_ONCE_BYTES, take_over
from vissl_tb.log.timeline import Cut

# Bounds both the records kept for a retry and the tail that the next attempt must scan.
_SYNC_EVERY_BYTES = 1 << 20
_CHECKED_BYTES = 64 << 20
_WHOLE_EVERY_SEC = 60


@dataclass(frozen=True)
class RunSettings:
    start_step: int | None
    start: Start
    append: bool = True
    sync_every_sec: float = 300.0

    @property
    def cut(self) -> Cut | None:
        return None if self.start_step is None else Cut(self.start_step)


class Run:
    """Used by the writer thread alone. Adding only encodes; `store` writes.

    A sub-run is given its parent's `claim`.
    """

    def __init__(
        self, directory: Path, settings: RunSettings, problems: Problems, claim: Claim | None = None
    ) -> None:
        self.directory = directory
        self._settings = settings
        self._problems = problems
        rewinds = settings.start_step is not None
        directory.mkdir(parents=True, exist_ok=True)
        self.claim = claim or Claim(directory, takes_over=rewinds)
        found = take_over(directory, problems, fenced=rewinds, patient=claim is None)
        self._index = found.index
        append_at = found.append_at if settings.append else BEGINNING
        self._appender = Appender(directory, append_at, is_write_once=not settings.append and claim is None)
        self._may_stay_open = claim is None
        self._stored_at = -math.inf
        self._unchecked = append_at if append_at.offset > CHECKED_AT_ONCE_BYTES else None
        self._is_index_stale = False
        self.ledger = self._index.ledger
        self.previous_end = self.ledger.end
        self.previous_spans = Spans(list(self.ledger.spans.closed))
        self.began_at = self._index.end
        self._began = time.time()
        self._opening_bytes = self._begin()
        self._repeats = RepeatFilter(directory, self.ledger, settings.start_step, problems)

    @property
    def written(self) -> Position:
        return self._appender.written

    def add_scalars(self, points: Points) -> Points | None:
        """Returns those of the points that were not repeats."""
        layout = layout_of(points.tags)
        if points.step > self._repeats.top and not layout.has_repeats:
            self._repeats.top = points.step
        else:
            fresh = self._repeats.fresh(points, self.ledger)
            if not fresh:
                return None
            points = points._replace(tags=tuple(fresh), values=tuple(fresh.values()))
            layout = layout_of(points.tags)
        self._appender.unsynced += frame(layout.encode(points.step, points.wall_time, points.values))
        self.ledger.add_points(points)
        return points

    def add_event(self, event: Event) -> None:
        """Add anything but scalars."""
        values = event.summary.value
        if values:
            tags = tuple(value.tag for value in values)
            points = Points(event.step, event.wall_time, tags, [checksum_of(v) for v in values], scalar=False)
            if tags[0] != ALERTS_TAG and not self._repeats.fresh(points, self.ledger):
                return
            self.ledger.add_points(points)
        self._appender.unsynced += _framed(event)

    def add_note(self, facts: Facts) -> None:
        self._appender.unsynced += self._noted(note_of(facts))

    def store(self, *, sync: bool = False) -> None:
        appender = self._appender
        # Sub-runs are many, so where a file is written once they wait, and then write it whole.
        writes_whole = appender.is_write_once and not self._may_stay_open
        is_full = len(appender.unsynced) >= _SYNC_EVERY_BYTES
        if writes_whole and not (sync or is_full or time.monotonic() - self._stored_at > _WHOLE_EVERY_SEC):
            return
        seal = sync or not self._may_stay_open
        sync = sync or is_full or writes_whole
        if not appender.has_work(sync=sync):
            return
        self.claim.check()
        file_before = appender.written.file
        try:
            appender.write(sync=sync, seal=seal)
        except Intruded:
            self._start_over(f"another process has written to {self.directory / file_before}")
            appender.write(sync=sync, seal=seal)
        finally:
            self._is_index_stale |= file_before not in ("", appender.written.file)
        self._stored_at = time.monotonic()
        if sync:
            with suppress(OSError):  # a stale index costs time, not points
                self._save_index()

    def check_for_damage(self) -> None:
        """TensorBoard reads nothing that was appended behind damage. This looks once."""
        end, self._unchecked = self._unchecked, None
        if end is None or end.file != self.written.file:
            return
        with suppress(OSError):
            if damage := first_damage(self.directory / end.file, _CHECKED_BYTES, end.offset):
                self.ledger.limit_sound_tags(self.ledger.spans.tags_before(Position(end.file, damage.offset)))
                self._start_over(f"{damage.path} has {damage.fault} at offset {damage.offset}")

    def close(self) -> None:
        with suppress(OSError):
            self._appender.close()

    def _begin(self) -> int:
        step, ledger = self._settings.start_step, self.ledger
        opening = self._placeholders()
        if step is not None and ledger.latest and not ledger.has_rewind:
            opening += self._noted(note_of(FirstRewind(), step))
        opening += self._noted(note_of(self._settings.start, step, self._began))
        self._appender.unsynced += opening
        return len(opening)

    def _start_over(self, reason: str) -> None:
        self._problems.warn("start over", f"{reason}, so this attempt goes on in a new event file")
        step = self._settings.start_step
        start = replace(self._settings.start, again=True, sound_tags=self.ledger.sound_tags)
        notes = [note_of(FirstRewind(), step), note_of(start, step, self._began)]
        opening = self._placeholders() + b"".join(_framed(note_event(note)) for note in notes)
        self._appender.start_over(opening, in_place_of=self._opening_bytes)
        self._opening_bytes = len(opening)

    def _placeholders(self) -> bytes:
        step = self._settings.start_step
        known = list(self.ledger.latest)[: self.ledger.sound_tags]
        tags = [tag for tag in known if not tag.startswith(HPARAMS_PREFIX)]
        return _framed(placeholder_event(step, self._began, tags)) if step is not None and tags else b""

    def _noted(self, note: Note) -> bytes:
        for change in self.ledger.timeline().interpret([note]):
            self.ledger.apply(change)
        return _framed(note_event(note))

    def _save_index(self) -> None:
        end = self._appender.synced
        if self._is_index_stale:  # records may be lost or doubled, so only the files can tell
            index = load_index(self.directory)
            if index.end != end:
                return
            self._index, self.ledger, self._is_index_stale = index, index.ledger, False
        else:
            self.ledger.apply(end)
            earlier = [extent for extent in self._index.extents if extent.name != end.file]
            self._index.extents = [*earlier, extent_of(self.directory / end.file, end.offset, end.offset)]
        save_index(self.directory, self._index)


def _framed(event: Event) -> bytes:
    return frame(event.SerializeToString())
