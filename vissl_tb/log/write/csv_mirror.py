"""The CSV mirror, which copies scalars to one file for each tag, on a thread of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.common.records import Record, Scalar
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.entries import Points
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.timeline import AttemptStart, Rewind, Timeline
from vissl_tb.log.write.csv_files import CsvFolder
from vissl_tb.log.write.ownership import RunSettings
from vissl_tb.log.write.run_writer import RunWriter
from vissl_tb.log.write.storage_worker import StorageWorker

# A checkpoint should not wait for more fsyncs than this. The next attempt can refill rows from the log.
_MOST_SYNCED_FILES = 100
_WRITE_BACK_SEC = 60  # Linux writes dirty pages back within about 35 s


@dataclass
class _Mirror(Record):
    """The state of one run's mirror. It is also the record that tells the thread that the run was opened."""

    run: Path
    folder: CsvFolder
    began_at: Position
    was_on: bool  # in the attempt before, so rows may be missing
    is_caught_up: bool = False
    rewinds: list[Rewind] = field(default_factory=list)  # not yet applied to the files
    reached: Position | None = None
    saved: Position | None = None
    unsynced: tuple[float, Position] | None = None  # a position that was left to the OS to sync, and when


@dataclass(slots=True)
class _Change(Record):
    run: Path
    change: Points | Rewind

    @property
    def size(self) -> int:
        return 250 + 32 * len(self.change.tags if isinstance(self.change, Points) else self.change.by_tag)


@dataclass(slots=True)
class _Reached(Record):
    """Says that all of a run's points up to this position in its event log have been queued."""

    run: Path
    position: Position


class CsvMirror(StorageWorker):
    """Writes the CSV files of a log and its sub-runs.

    The event log's thread first holds points here, and releases them once its own file has them. So a writer
    that was taken over mirrors nothing, and the next attempt can refill from the event file what a kill cut
    off. That thread calls `follow`, `_hold` and `release`, and owns what they use. `_mirrors` is this
    worker's.
    """

    def __init__(self, directory: Path, settings: RunSettings, reporter: WarningReporter) -> None:
        super().__init__("CSV mirror", directory, settings.sync_every_sec, reporter)
        self._history_copies: dict[Path, int] = {}
        self._held: list[_Change] = []
        self._told: dict[Path, Position] = {}
        self._opening: list[_Mirror] = []
        self._mirrors: dict[Path, _Mirror] = {}

    def follow(self, run: RunWriter) -> None:
        """Mirror a run that was just opened."""
        run.listeners.append(self._hold)
        self._open(run)

    def _open(self, run: RunWriter) -> None:
        folder = CsvFolder(run.directory, run.overview.latest, run.overview.unordered)
        was_on = bool(run.history_copies) or any(attempt.csv for attempt in run.overview.attempts[-2:-1])
        self._opening.append(_Mirror(run.directory, folder, run.file.began_at, was_on))
        self._history_copies[run.directory] = run.history_copies

    def _hold(self, run: Path, change: Points | Rewind) -> None:
        self._held.append(_Change(run, change))

    def release(self, stored: Sequence[RunWriter]) -> None:
        """Queue what is held, now that the event files of the `stored` runs have it."""
        for run in stored:
            if run.history_copies > self._history_copies[run.directory]:  # its files are made anew
                self._held = [rows for rows in self._held if rows.run != run.directory]
                self._open(run)
        while self._opening:
            self._offered += self._opening[0].size
            self._inbox.append(self._opening.pop(0))  # never dropped
        held, self._held = self._held, []
        for rows in held:
            self.put(rows)
        for run in stored:
            if self._told.get(run.directory) != run.file.written and not self.dropped:
                self._told[run.directory] = run.file.written
                self.put(_Reached(run.directory, run.file.written))

    def _absorb(self, records: list[Record | Scalar]) -> None:
        for record in records:
            if isinstance(record, _Change):
                mirror, change = self._mirrors[record.run], record.change
                if isinstance(change, Rewind):
                    mirror.folder.drop_waiting_rows(change)
                    mirror.rewinds.append(change)
                else:
                    for tag, value in zip(change.tags, change.values, strict=True):
                        mirror.folder.rows[tag].append(f"{change.step},{value!r}\n")
            elif isinstance(record, _Reached):
                self._mirrors[record.run].reached = record.position
            elif isinstance(record, _Mirror):
                self._mirrors[record.run] = record

    def _store(self, *, sync: bool) -> None:
        errors: list[OSError] = []
        for mirror in self._mirrors.values():
            try:
                self._store_run(mirror, sync=sync)
            except OSError as error:  # the other runs may be fine
                errors.append(error)
        if errors:
            raise errors[0]

    def _store_run(self, mirror: _Mirror, *, sync: bool) -> None:
        if not mirror.is_caught_up:
            self._catch_up(mirror)
            mirror.folder.sync(_MOST_SYNCED_FILES)
        while mirror.rewinds:
            mirror.folder.rewind(mirror.rewinds[0])
            del mirror.rewinds[0]
            mirror.saved = None
        mirror.folder.write_rows()
        # The first position is saved at once: replaying this attempt's rewind would round its rows.
        if not (sync or (mirror.reached and not mirror.saved)):
            return
        is_synced = mirror.folder.sync(_MOST_SYNCED_FILES)
        position = mirror.reached if is_synced or not mirror.saved else self._written_back(mirror)
        if position is not None and position != mirror.saved:
            mirror.folder.save_position(position)
            mirror.saved = position

    def _written_back(self, mirror: _Mirror) -> Position | None:
        """Return a position whose rows are old enough for the OS to have synced them by itself."""
        since, position = mirror.unsynced or (-math.inf, None)
        if time.monotonic() - since < _WRITE_BACK_SEC or mirror.reached is None:
            return None
        mirror.unsynced = (time.monotonic(), mirror.reached)
        return position

    def _catch_up(self, mirror: _Mirror) -> None:
        """Remove the torn rows from a run's files, and add the rows that a kill has cost them."""
        folder = mirror.folder
        new_rows = dict(folder.rows)
        try:
            folder.rows.clear()
            folder.rewind(Rewind(), visits_all=True)
            position = folder.saved_position()
            if position is not None or mirror.was_on:
                self._refill(mirror, position)
            mirror.is_caught_up = True
        finally:
            folder.rows.clear()
            folder.rows.update(new_rows)

    def _refill(self, mirror: _Mirror, position: Position | None) -> None:
        """Replay what earlier attempts logged after `position`, and add the rows that the files lack."""
        folder, last_steps = mirror.folder, dict[str, int | None]()
        has_begun = is_on = position is not None
        for change in Timeline(attempt=1).read(mirror.run, position or BEGINNING, mirror.began_at):
            if isinstance(change, AttemptStart):
                is_on = change.note is not None and change.note.csv
                has_begun |= is_on
            elif isinstance(change, Rewind) and has_begun:
                folder.write_rows()
                folder.rewind(change)
                last_steps.clear()
            elif isinstance(change, Points) and change.scalar and is_on:
                for tag, value in zip(change.tags, change.values, strict=True):
                    if tag not in last_steps:
                        last_steps[tag] = folder.last_step(tag)
                    if (last := last_steps[tag]) is None or change.step > last:
                        folder.rows[tag].append(f"{change.step},{value!r}\n")
            elif isinstance(change, Position):
                folder.write_rows()

    def _release(self) -> None:
        """Do nothing, because no file stays open between writes."""
