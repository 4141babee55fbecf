"""Writes one run, which is one folder of event files: takes it over, rewinds it, and adds points to it."""

import math
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import OnRepeat
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.entries import (
    ALERTS_TAG,
    HPARAMS_PREFIX,
    Points,
    checksum_of,
    framed,
    note_event,
    placeholder_event,
)
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import FirstRewindNote, Note, NoteBody, StartNote, make_note
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.read.index import extent_of, load_index, save_index
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING, Position, first_damage
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.read.step_ranges import StepRanges
from vissl_tb.log.write.appender import Appender, ConcurrentWriteError
from vissl_tb.log.write.history_copy import HistoryCopier, HistoryDraft, adopt_history, archives_to_make
from vissl_tb.log.write.ownership import CHECKED_AT_ONCE_BYTES, OwnerToken, take_over
from vissl_tb.log.write.repeats import RepeatFilter

# Bounds both the records kept for a retry and the tail that the next attempt must scan.
_SYNC_EVERY_BYTES = 1 << 20
_CHECKED_BYTES = 64 << 20
_WHOLE_EVERY_SEC = 60
_DAMAGE_CHECK_AFTER_SEC = 0.5  # so that the first points do not wait for it


@dataclass(frozen=True)
class RunSettings:
    """How an attempt writes its runs. `start` is the note that it begins each with."""

    start_step: int | None
    start: StartNote
    append: bool = True
    sync_every_sec: float = 300.0
    ordered: bool = True
    is_guess: bool = False  # `start_step` is only the first step that was logged, and no checkpoint's
    suffix: str = ""  # of a new event file's name
    is_prompt: bool = False  # write each point at once, because nobody flushes before a checkpoint

    @property
    def rewind(self) -> Rewind:
        return Rewind() if self.start_step is None else Rewind(self.start_step)


class RunWriter:
    """One attempt's access to one run. The `add_*` methods only encode, and `store` writes.

    Only the event log's thread uses it. A sub-run is given the `owner` token of the main run.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        reporter: WarningReporter,
        owner: OwnerToken | None = None,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.reporter = reporter
        rewinds = settings.start_step is not None
        directory.mkdir(parents=True, exist_ok=True)
        self.owner = owner or OwnerToken(directory, takes_over=rewinds)
        found = take_over(directory, reporter, fenced=rewinds, patient=owner is None)
        self._index = found.index
        if settings.is_guess:
            self.settings = settings = replace(
                settings, start_step=_likely_start(settings.start_step, found.index.overview)
            )
        append_at = found.append_at if settings.append else BEGINNING
        self._appender = Appender(
            directory, append_at, is_write_once=not settings.append and owner is None, suffix=settings.suffix
        )
        self._may_stay_open = owner is None
        self._stored_at = -math.inf
        self._unchecked = append_at if append_at.offset > CHECKED_AT_ONCE_BYTES else None
        self._check_at = time.monotonic() + _DAMAGE_CHECK_AFTER_SEC
        self._is_index_stale = False
        self.overview = self._index.overview
        self.previous_end = self.overview.end
        self.previous_step_ranges = StepRanges(list(self.overview.step_ranges.closed))
        self.began_at = self._index.end
        self._began = time.time()
        self.archived_as: str | None = None
        if settings.start.parent and any(not it.parent for it in self.overview.attempts[:1]):
            reporter.warn("branch", f"{directory} holds a run that is no branch; give BRANCH another name")
        if owner is None:
            pending_archives, self.archived_as = archives_to_make(
                directory, self.overview, settings.start_step
            )
            self.settings = replace(
                settings, start=replace(settings.start, pending_archives=pending_archives)
            )
        self._opening_bytes = self._begin()
        archives = self.settings.start.pending_archives if owner is None else []  # these cover the sub-runs
        self._copier = HistoryCopier(directory, self.overview, archives, reporter)
        self.history_copies = 0
        self._repeats = RepeatFilter(directory, self.overview, settings.start_step, reporter)

    @property
    def written(self) -> Position:
        return self._appender.written

    @property
    def has_other_hparams(self) -> bool:
        return self._repeats.has_other_hparams

    def add_scalars(self, points: Points, on_repeat: OnRepeat) -> list[Points]:
        """Encode the points that are not repeats, and return them."""
        layout, added = layout_of(points.tags), [points]
        if points.step > self._repeats.top and not layout.has_repeats:
            self._repeats.top = points.step
        else:
            events = self._repeats.fresh(points, self.overview, on_repeat)
            added = [points._replace(tags=tuple(fresh), values=tuple(fresh.values())) for fresh in events]
        for part in added:
            layout = layout if part is points else layout_of(part.tags)
            self._appender.unsynced += frame(layout.encode(part.step, part.wall_time, part.values))
            self.overview.add_points(part)
        return added

    def add_event(self, event: Event, on_repeat: OnRepeat) -> None:
        """Encode an event that holds no scalars, unless it is a repeat."""
        values = event.summary.value
        if values:
            tags = tuple(value.tag for value in values)
            points = Points(event.step, event.wall_time, tags, [checksum_of(v) for v in values], scalar=False)
            if tags[0] != ALERTS_TAG and not self._repeats.fresh(points, self.overview, on_repeat):
                return
            self.overview.add_points(points)
        self._appender.unsynced += framed(event)

    def add_note(self, body: NoteBody) -> None:
        self._appender.unsynced += self._noted(make_note(body))

    def store(self, *, sync: bool = False) -> None:
        """Write what was added, and take in the results of background work."""
        self._write(sync=sync)
        for result in self._copier.results():
            if isinstance(result, HistoryDraft):
                self._adopt(result)
            else:
                self.add_note(result)
            self._write(sync=sync)
        if self._unchecked is not None and time.monotonic() > self._check_at:
            self._check_for_damage()

    def finish(self, seconds: float) -> None:
        """Do the work that cannot be left for later, waiting at most `seconds` for copies."""
        self._check_for_damage()
        self._copier.wait(seconds)

    def _adopt(self, history: HistoryDraft) -> None:
        """Publish a branch's history as the newest event file, and go on in that file."""
        self._write(sync=True)
        self.owner.check()
        self.began_at = adopt_history(self.directory, history, self._index)
        is_write_once = self._appender.is_write_once
        at = BEGINNING if is_write_once else self.began_at
        self._appender = Appender(self.directory, at, is_write_once=is_write_once, may_start_over=False)
        self._unchecked, self.history_copies = None, self.history_copies + 1
        save_index(self.directory, self._index)

    def _write(self, *, sync: bool) -> None:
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
        self.owner.check()
        file_before = appender.written.file
        try:
            appender.write(sync=sync, seal=seal)
        except ConcurrentWriteError:
            self._start_over(f"another process has written to {self.directory / file_before}")
            appender.write(sync=sync, seal=seal)
        finally:
            self._is_index_stale |= file_before not in ("", appender.written.file)
        self._stored_at = time.monotonic()
        if sync:
            with suppress(OSError):  # a stale index costs time, not points
                self._save_index()

    def _check_for_damage(self) -> None:
        """Look once for damage before this attempt's records, since TensorBoard reads nothing behind it."""
        end, self._unchecked = self._unchecked, None
        if end is None or end.file != self.written.file:
            return
        with suppress(OSError):
            if damage := first_damage(self.directory / end.file, _CHECKED_BYTES, end.offset):
                self.overview.limit_readable_tags(
                    self.overview.step_ranges.tags_before(Position(end.file, damage.offset))
                )
                self._start_over(f"{damage.path} has {damage.fault} at offset {damage.offset}")

    def close(self) -> None:
        with suppress(OSError):
            self._appender.close()

    def _begin(self) -> int:
        """Add the records that rewind the run and start the attempt, and return their length."""
        step, overview = self.settings.start_step, self.overview
        # Scripts that walk the records read a placeholder as 0.0, so only tags that need one get one.
        rewind, highest = self.settings.rewind, {tag: overview.highest(tag) for tag in overview.latest}
        opening = self._placeholders(
            {tag for tag, top in highest.items() if top is not None and rewind.supersedes(tag, top)}
        )
        if step is not None and overview.latest and not overview.has_rewind:
            opening += self._noted(make_note(FirstRewindNote(), step))
        opening += self._noted(make_note(self.settings.start, step, self._began))
        self._appender.unsynced += opening
        return len(opening)

    def _start_over(self, reason: str) -> None:
        """Write this attempt's records again in a new file, because the present one cannot be trusted."""
        self.reporter.warn("start over", f"{reason}, so this attempt goes on in a new event file")
        step = self.settings.start_step
        start = replace(
            self.settings.start, is_rewrite=True, readable_tag_count=self.overview.readable_tag_count
        )
        notes = [make_note(FirstRewindNote(), step), make_note(start, step, self._began)]
        opening = self._placeholders(self.overview.latest) + b"".join(
            framed(note_event(note)) for note in notes
        )
        self._appender.start_over(opening, in_place_of=self._opening_bytes)
        self._opening_bytes = len(opening)

    def _placeholders(self, needed: Container[str]) -> bytes:
        """Encode the record that rewinds these tags in TensorBoard's Rust server."""
        step = self.settings.start_step
        known = list(self.overview.latest)[: self.overview.readable_tag_count]
        tags = [tag for tag in known if tag in needed and not tag.startswith(HPARAMS_PREFIX)]
        return framed(placeholder_event(step, self._began, tags)) if step is not None and tags else b""

    def _noted(self, note: Note) -> bytes:
        """Apply a note to the overview, and return it encoded."""
        for change in self.overview.timeline().interpret([note]):
            self.overview.apply(change)
        return framed(note_event(note))

    def _save_index(self) -> None:
        end = self._appender.synced
        if self._is_index_stale:  # records may be lost or doubled, so only the files can tell
            index = load_index(self.directory)
            if index.end != end:
                return
            self._index, self.overview, self._is_index_stale = index, index.overview, False
        else:
            self.overview.apply(end)
            earlier = [extent for extent in self._index.extents if extent.name != end.file]
            self._index.extents = [*earlier, extent_of(self.directory / end.file, end.offset, end.offset)]
        save_index(self.directory, self._index)


def _likely_start(first_step: int | None, overview: LogOverview) -> int | None:
    """Guess `start_step` from the first step logged, for frameworks that do not say where they resume.

    Return 0 if it is at or before the log's first step, which is a fresh start. Return None if the last
    attempt closed cleanly, so that nothing is superseded. Otherwise it is a resume from that step.
    """
    beginning = next((it.start_step for it in overview.attempts if it.start_step is not None), None)
    if first_step is None or beginning is None:
        return first_step
    if first_step <= max(beginning, overview.attempts[0].first_step or 0):
        return 0
    return None if overview.attempts[-1].closed_cleanly else first_step
