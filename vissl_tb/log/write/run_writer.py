"""Writes one run, which is one folder of event files: takes it over, rewinds it, and adds points to it."""

import math
import time
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.file_names import ASIDE_PREFIX
from vissl_tb.common.records import OnRepeat
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.decoder import Decoder
from vissl_tb.log.format.entries import ALERTS_TAG, HPARAMS_TAG, TIMED_PREFIXES, Points
from vissl_tb.log.format.events import (
    framed,
    hparams_note,
    note_event,
    placeholder_event,
    tag_rewind_events,
    version_event,
)
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import (
    FirstRewindNote,
    MainAxisNote,
    Note,
    NoteBody,
    RewindNote,
    StartNote,
    make_note,
)
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import Index, extent_of, load_index, read_new_records, save_index
from vissl_tb.log.read.main_axis import MainAxis
from vissl_tb.log.read.records import BEGINNING, Position, first_damage
from vissl_tb.log.read.rewind import NEVER, Rewind
from vissl_tb.log.read.step_ranges import StepRanges
from vissl_tb.log.write.addition import Addition
from vissl_tb.log.write.appender import Appender, ConcurrentWriteError
from vissl_tb.log.write.aside import AsideRun
from vissl_tb.log.write.history_copy import (
    HistoryCopier,
    HistoryDraft,
    adopt_history,
    archives_to_make,
    next_archive_name,
)
from vissl_tb.log.write.ownership import CHECKED_AT_ONCE_BYTES, OwnerToken, take_over
from vissl_tb.log.write.repeats import RepeatFilter
from vissl_tb.log.write.rewinder import Rewinder
from vissl_tb.log.write.run_settings import RunSettings
from vissl_tb.log.write.siblings import living_siblings, tags_of_siblings

# Bounds both the records kept for a retry and the tail that the next attempt must scan.
_SYNC_EVERY_BYTES = 1 << 20
_CHECKED_BYTES = 64 << 20
_WHOLE_EVERY_SEC = 60
_DAMAGE_CHECK_AFTER_SEC = 0.5  # so that the first points do not wait for it


class RunWriter:
    """One attempt's access to one run. The `add_*` methods only encode, and `store` writes.

    Only the event log's thread uses it. A sub-run is given its `main` run.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        reporter: WarningReporter,
        main: "RunWriter | None" = None,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.reporter = reporter
        self.on_change: Callable[[Path, Points | Rewind], None] | None = None  # the CSV mirror listens
        self.owner, self._index, append_at = self._take_over(main)
        self._appender = Appender(
            directory, append_at, is_write_once=not settings.append and main is None, suffix=settings.suffix
        )
        self._may_stay_open = main is None
        self._stored_at = -math.inf
        self._unchecked = append_at if append_at.offset > CHECKED_AT_ONCE_BYTES else None
        self._check_at = time.monotonic() + _DAMAGE_CHECK_AFTER_SEC
        self._is_index_stale = False
        self._decoder = Decoder()
        self._has_given_hparams = False
        self._new_archives: list[str] = []  # to be made once their notes are written

        self.overview = self._index.overview
        self.previous_end = self.overview.end
        self.previous_step_ranges = StepRanges(list(self.overview.step_ranges.closed))
        self.began_at = self._index.end
        self._began = time.time()
        self._main_axis_tags = set(self.overview.main_axis_tags)
        history = History(directory, self.overview)
        self._main_axis: MainAxis | None = None
        self.rewind = Rewind()  # the one that the attempt opens with
        if settings.start_step is not None:
            self._main_axis = (main and main._main_axis) or MainAxis(history, settings.start_step)
            self.rewind = self._main_axis.rewind_of(history, self.overview.latest)

        self.archived_as: str | None = None
        if settings.start.parent and any(not it.parent for it in self.overview.attempts[:1]):
            reporter.warn("branch", f"{directory} holds a run that is no branch; give BRANCH another name")
        archives: list[str] = []
        if main is None:  # its archives cover the sub-runs
            archives, self.archived_as = archives_to_make(directory, self.overview, settings.start_step)
            self.settings = replace(settings, start=replace(settings.start, pending_archives=archives))
        self._opening_bytes = self._begin()
        self._copier = HistoryCopier(directory, self.overview, archives, reporter)
        self.history_copies = 0
        self._repeats = RepeatFilter(directory, self.overview, settings.start_step, reporter)
        self._aside = AsideRun(directory / f"{ASIDE_PREFIX}{self.overview.attempt_count}")
        self._rewinder: Rewinder | None = None
        if settings.start_step or settings.infers_start:
            may_rewind = None if settings.infers_start else self._has_own_axis
            self._rewinder = Rewinder(self, history, self._aside, may_rewind)

    @property
    def written(self) -> Position:
        return self._appender.written

    @property
    def has_other_hparams(self) -> bool:
        return self._repeats.has_other_hparams

    def add_scalars(self, points: Points, on_repeat: OnRepeat) -> None:
        """Encode the points that are not repeats."""
        if self._rewinder is None or self._rewinder.passes(points.tags):
            self._append_scalars(points, on_repeat)
        else:
            layout_of(points.tags)  # raises now, and not after the points were held
            self._rewinder.add(Addition(points, on_repeat))

    def add_event(self, event: Event, on_repeat: OnRepeat) -> None:
        """Encode a finished event, unless it is a repeat."""
        points = next(self._decoder.points_of(event), None)
        if points is None:
            self._appender.unsynced += framed(event)
        elif self._rewinder is None or self._rewinder.passes(points.tags) or points.tags[0] == ALERTS_TAG:
            self.append(Addition(points, on_repeat, event))
        else:
            self._rewinder.add(Addition(points, on_repeat, event))

    def append(self, addition: Addition) -> None:
        """Encode an addition that the rewinder has let through, unless it is a repeat."""
        points, on_repeat, event = addition
        if event is None:
            self._append_scalars(points, on_repeat)
        elif points.tags[0] == ALERTS_TAG or self._repeats.fresh(points, self.overview, on_repeat):
            self.overview.add_points(points)
            self._appender.unsynced += framed(event)
            if hparams := hparams_note(event):
                self.overview.apply(make_note(hparams))
        elif self.settings.start_step == 0 or self.overview.attempts[-1].pending_archives:
            self._replace_hparams(event)
        self._has_given_hparams |= points.tags[0] == HPARAMS_TAG

    def note_main_axis(self, tags: Collection[str]) -> None:
        """Record that these tags count the hook's steps, so that no resume takes them for another axis."""
        if not self._main_axis_tags.issuperset(tags):
            new = [tag for tag in tags if tag not in self._main_axis_tags]
            self._main_axis_tags.update(new)
            if lasting := [tag for tag in new if not tag.startswith(TIMED_PREFIXES)]:
                self.add_note(MainAxisNote(lasting))

    def rewind_tags(
        self, by_tag: Mapping[str, int], start_step: int | None = None, *, archives: bool = False
    ) -> None:
        """Supersede each tag's points from its step on. With `archives`, keep a copy of the run so far."""
        note = RewindNote(self._with_superseded_points(Rewind(by_tag=by_tag)), start_step)
        if archives:
            taken = [*self.overview.archives, *self.overview.attempts[-1].pending_archives]
            note.archive = next_archive_name(self.directory, taken)
            self._new_archives.append(note.archive)
        before = self.overview.training
        if archives and before is not None and before.ended:  # a kill before the first save is routine
            message = f"this run starts from the beginning, so the one before is kept as {note.archive}"
            self.reporter.warn("restart", f"{message} in {self.directory}")
        earlier = self.overview.attempts[-2:-1]
        if not (note.by_tag or archives) and earlier and earlier[0].process == self.settings.start.process:
            return  # the process has only opened its log again
        self._appender.unsynced += self._tag_rewind(note.by_tag) + self._noted(make_note(note))
        self._repeats.top = max(self.overview.top, (self.settings.start_step or 0) - 1)
        if note.by_tag and self.on_change is not None:
            self.on_change(self.directory, Rewind(by_tag=note.by_tag))

    def tags_of_siblings(self) -> set[str] | None:
        """Return the tags that other living processes have written here, or None if there is no other."""
        with suppress(OSError):
            known_files = {extent.name for extent in self._index.extents} | {self.written.file}
            has_new_file = self._is_index_stale or event_files(self.directory)[-1].name not in known_files
            if has_new_file or living_siblings(self.directory, self.overview, self.settings.start):
                self._aside.store(sync=False)  # it may take a second
                return tags_of_siblings(self.directory, self.settings.start)
        return None

    def add_note(self, body: NoteBody) -> None:
        self._appender.unsynced += self._noted(make_note(body))

    def store(self, *, sync: bool = False) -> None:
        """Write what was added, and take in the results of background work."""
        if self._rewinder is not None:
            self._rewinder.poll()
        self._write(sync=sync)
        self._aside.store(sync=sync)
        while self._new_archives:
            self._copier.archive(self._new_archives.pop(), [])
        for result in self._copier.results():
            if isinstance(result, HistoryDraft):
                self._adopt(result)
            else:
                self.add_note(result)
            self._write(sync=sync)
        if self._unchecked is not None and time.monotonic() > self._check_at:
            self._check_for_damage()

    def settle(self) -> None:
        """Decide on the points that are still held, because no more will come."""
        if self._rewinder is not None:
            self._rewinder.poll(is_closing=True)

    def finish(self, seconds: float) -> None:
        """Do the work that cannot be left for later, waiting at most `seconds` for copies."""
        self._check_for_damage()
        if self._new_archives:
            self.store()
        self._copier.wait(seconds)

    def _take_over(self, main: "RunWriter | None") -> tuple[OwnerToken, Index, Position]:
        """Return the owner token, the log's index, and where to append."""
        directory, settings = self.directory, self.settings
        fenced = settings.start_step is not None
        directory.mkdir(parents=True, exist_ok=True)
        owner = main.owner if main else OwnerToken(directory, takes_over=fenced)
        found = take_over(
            directory, self.reporter, fenced=fenced, patient=main is None, may_share=settings.infers_start
        )
        if settings.infers_start and not found.index.overview.is_summarized:
            found.index = read_new_records(directory, Index())
        return owner, found.index, found.append_at if settings.append else BEGINNING

    def _append_scalars(self, points: Points, on_repeat: OnRepeat) -> None:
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
            if self.on_change is not None:
                self.on_change(self.directory, part)

    def _replace_hparams(self, event: Event) -> None:
        """Give a run that has started over its new hyperparameters, if the event has others than the log."""
        hparams = None if self._has_given_hparams else hparams_note(event)
        if hparams is not None and hparams.as_json != self.overview.hparams_json:
            self.add_note(replace(hparams, replaces=True))

    def _has_own_axis(self, tag: str, highest: int) -> bool:
        assert self._main_axis is not None
        return tag not in self._main_axis_tags and self._main_axis.is_another_axis(highest)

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
            if (
                self.settings.infers_start
            ):  # a sibling has chosen the same file, and neither may cut the other
                appender.move_to_new_file()
            else:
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
        if self._rewinder is not None:
            self._rewinder.close()
        with suppress(OSError):
            self._appender.close()

    def _begin(self) -> int:
        """Add the records that rewind the run and start the attempt, and return their length."""
        overview = self.overview
        opening = b""
        if self._appender.written.file and not any(it.ended for it in overview.attempts[-1:]):
            opening = framed(version_event(self._began))  # a kill may have torn a rewind at version 1
        # Scripts that walk the records read a placeholder as 0.0, so only tags that need one get one.
        needed = self._with_superseded_points(self.rewind)
        is_first = bool(overview.latest) and not overview.has_rewind
        records, notes = self._opening(needed, self.settings.start, is_first_rewind=is_first)
        for note in notes:
            self._noted(note)
        self._appender.unsynced += opening + records
        return len(opening + records)

    def _opening(
        self, steps: Mapping[str, int], start: StartNote, *, is_first_rewind: bool
    ) -> tuple[bytes, list[Note]]:
        """Encode the start of the attempt, which rewinds these tags, and return the notes in it too."""
        shared_step = self.rewind.step if self.rewind.is_for_all_tags else None
        shared = [tag for tag in self._readable(steps) if steps[tag] == shared_step]
        records = framed(placeholder_event(self.rewind.step, self._began, shared)) if shared else b""
        notes = (
            [make_note(FirstRewindNote(), shared_step)] if shared_step is not None and is_first_rewind else []
        )
        notes.append(make_note(start, shared_step, self._began))
        records += b"".join(framed(note_event(note)) for note in notes)
        own = {tag: step for tag, step in steps.items() if step != shared_step}
        if own or shared_step != self.settings.start_step:
            notes.append(make_note(RewindNote(own, self.settings.start_step)))
            records += self._tag_rewind(own) + framed(note_event(notes[-1]))
        return records, notes

    def _start_over(self, reason: str) -> None:
        """Write this attempt's records again in a new file, because the present one cannot be trusted."""
        self.reporter.warn("start over", f"{reason}, so this attempt goes on in a new event file")
        readable = self.overview.readable_tag_count
        start = replace(self.settings.start, is_rewrite=True, readable_tag_count=readable)
        steps = {tag: self.rewind.first_superseded(tag) for tag in self.overview.latest}
        steps = {tag: step for tag, step in steps.items() if step != NEVER}
        opening, _ = self._opening(steps, start, is_first_rewind=True)
        self._appender.start_over(opening, in_place_of=self._opening_bytes)
        self._opening_bytes = len(opening)

    def _with_superseded_points(self, rewind: Rewind) -> dict[str, int]:
        """Return the tags that may lose points to this rewind, each with its first superseded step."""
        highest = {tag: self.overview.highest(tag) for tag in rewind.affected(self.overview.latest)}
        tags = [tag for tag, step in highest.items() if step is not None and rewind.supersedes(tag, step)]
        return {tag: rewind.first_superseded(tag) for tag in tags}

    def _readable(self, tags: Container[str]) -> list[str]:
        """Return those of the tags that TensorBoard has seen. A placeholder would hide any other for good."""
        return [tag for tag in list(self.overview.latest)[: self.overview.readable_tag_count] if tag in tags]

    def _tag_rewind(self, by_tag: Mapping[str, int]) -> bytes:
        """Encode what TensorBoard needs to rewind these tags. Our own readers go by the note after it."""
        readable = {tag: by_tag[tag] for tag in self._readable(by_tag)}
        return b"".join(map(framed, tag_rewind_events(readable, time.time())))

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
