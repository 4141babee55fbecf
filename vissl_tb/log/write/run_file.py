"""One attempt's hold on a run's event files: where it appends, the index, and what to do about damage."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.events import framed, version_event
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.index import extent_of, load_index, save_index
from vissl_tb.log.read.records import BEGINNING, Position, first_damage
from vissl_tb.log.read.tags import StepRanges
from vissl_tb.log.write.appender import Appender, ConcurrentWriteError
from vissl_tb.log.write.copies import HistoryDraft, adopt_history
from vissl_tb.log.write.ownership import CHECKED_AT_ONCE_BYTES, OwnerToken, RunSettings, take_over

# Bounds both the records kept for a retry and the tail that the next attempt must scan.
_SYNC_EVERY_BYTES = 1 << 20
_CHECKED_BYTES = 64 << 20
_WHOLE_EVERY_SEC = 60
_DAMAGE_CHECK_AFTER_SEC = 0.5  # so that the first points do not wait for it


class RunFile:
    """Appends records to a run. It knows bytes, and no tags: its caller keeps `overview` up to date.

    If the file cannot be trusted, the attempt's records go into a new one, as `rewrite` returns them.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        reporter: WarningReporter,
        rewrite: Callable[[bytes], bytes],
        main: "RunFile | None",
    ) -> None:
        self.directory, self.reporter = directory, reporter
        directory.mkdir(parents=True, exist_ok=True)
        self.owner: OwnerToken = main.owner if main else OwnerToken(directory, settings)
        self._index, append_at = take_over(directory, reporter, settings, patient=main is None)
        self.overview = self._index.overview
        self.began_at = self._index.end
        self.previous_step_ranges = StepRanges(list(self.overview.step_ranges.closed))
        is_write_once = not settings.append and main is None
        self._appender = Appender(directory, append_at, is_write_once=is_write_once, suffix=settings.suffix)
        self._rewrite, self._is_shared, self._may_stay_open = rewrite, settings.is_shared, main is None
        self._stored_at = -math.inf
        self._unchecked = append_at if append_at.offset > CHECKED_AT_ONCE_BYTES else None
        self._check_at = time.monotonic() + _DAMAGE_CHECK_AFTER_SEC
        self._is_index_stale = False
        if append_at.file and not any(attempt.ended for attempt in self.overview.attempts[-1:]):
            self.add(framed(version_event(time.time())))  # a kill may have torn a rewind at version 1

    @property
    def written(self) -> Position:
        return self._appender.written

    def add(self, records: bytes) -> None:
        self._appender.unsynced += records

    def has_unknown_files(self) -> bool:
        """Return whether the folder may have records that `overview` lacks."""
        sizes = {extent.name: extent.size for extent in self._index.extents}
        others = [it for it in event_files(self.directory) if it.name != self.written.file]
        has_grown = any(it.stat().st_size != sizes.get(it.name) for it in others[-1:])
        return self._is_index_stale or has_grown or any(it.name not in sizes for it in others)

    def is_as_left(self) -> bool:
        """Return whether this attempt's event file still ends with its last record."""
        with suppress(OSError):
            status = (self.directory / self.written.file).stat()
            return status.st_size == self._appender.synced.offset and status.st_nlink == 1
        return False

    def move_to_new_file(self) -> None:
        self.write(sync=True)
        self._appender.move_to_new_file()

    def write(self, *, sync: bool) -> None:
        """Hand what was added to the OS, and with `sync` to the disk."""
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
        if self._is_shared and file_before and self._stored_at == -math.inf and self.has_unknown_files():
            appender.move_to_new_file()  # a sibling has come first, and its rewind would hide this file's end
        try:
            appender.write(sync=sync, seal=seal)
        except ConcurrentWriteError:
            if self._is_shared:  # a sibling has chosen the same file, and neither may cut the other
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

    def check_for_damage(self, *, is_last_chance: bool) -> None:
        """Look once for damage before this attempt's records, since TensorBoard reads nothing behind it."""
        if self._unchecked is None or not (is_last_chance or time.monotonic() > self._check_at):
            return
        end, self._unchecked = self._unchecked, None
        with suppress(OSError):
            if end.file == self.written.file and (
                damage := first_damage(self.directory / end.file, _CHECKED_BYTES, end.offset)
            ):
                self.overview.limit_readable_tags(
                    self.overview.step_ranges.tags_before(Position(end.file, damage.offset))
                )
                self._start_over(f"{damage.path} has {damage.fault} at offset {damage.offset}")

    def adopt(self, history: HistoryDraft) -> None:
        """Publish a branch's history as the newest event file, and go on in that file."""
        self.write(sync=True)
        self.owner.check()
        self.began_at = adopt_history(self.directory, history, self._index)
        is_write_once = self._appender.is_write_once
        at = BEGINNING if is_write_once else self.began_at
        self._appender = Appender(self.directory, at, is_write_once=is_write_once, may_start_over=False)
        self._unchecked = None
        save_index(self.directory, self._index)

    def close(self) -> None:
        with suppress(OSError):
            self._appender.close()

    def _start_over(self, reason: str) -> None:
        self.reporter.warn("start over", f"{reason}, so this attempt goes on in a new event file")
        self._appender.start_over(self._rewrite)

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
