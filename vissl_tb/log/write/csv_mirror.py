"""The CSV mirror, which copies scalars to one file for each tag, on a thread of its own.

Only one file is open at a time, however many tags there are.
"""

import json
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from vissl_tb.common.file_names import CSV_FOLDER, CSV_POSITION_NAME, CSV_SUFFIX
from vissl_tb.common.files import replacing, sync_directory, write_all
from vissl_tb.common.records import Record, Scalar
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import csv_cell, hide_from_tensorboard, short_hash
from vissl_tb.common.typed_json import from_json
from vissl_tb.log.format.entries import Points
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.timeline import AttemptStart, Rewind, Timeline
from vissl_tb.log.write.ownership import RunSettings
from vissl_tb.log.write.run_writer import RunWriter
from vissl_tb.log.write.storage_worker import StorageWorker

_LONGEST_STEM = 200
# A checkpoint should not wait for more fsyncs than this. The next attempt can refill rows from the log.
_MOST_SYNCED_FILES = 100
_WRITE_BACK_SEC = 60  # Linux writes dirty pages back within about 35 s


class CsvFolder:
    """One run's `csv/` folder. Add lines to `rows`, and then call `write_rows`.

    Two tags may want the same file name, and the first gets it. So `tags` must be in the log's order, which
    every attempt sees alike.
    """

    def __init__(self, run: Path, tags: Iterable[str], unordered: Iterable[str]) -> None:
        self.rows: defaultdict[str, list[str]] = defaultdict(list)
        self._path = run / CSV_FOLDER
        self._position_path = run / CSV_POSITION_NAME
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        for tag in tags:
            self._name_of(tag)
        self._unordered = set(map(self._name_of, unordered))
        self._unsynced: set[Path] = set()
        self._sizes_before_error: dict[Path, int] = {}

    def drop_waiting_rows(self, rewind: Rewind) -> None:
        """Remove the superseded ones of the rows that are not yet written."""
        for tag in list(rewind.affected(self.rows)):
            self.rows[tag] = [
                row for row in self.rows[tag] if not rewind.supersedes(tag, int(row.split(",")[0]))
            ]

    def rewind(self, rewind: Rewind, *, visits_all: bool = False) -> None:
        """Remove superseded and torn rows from the files that `rewind` affects, or from all files."""
        self._path.mkdir(parents=True, exist_ok=True)
        if not (visits_all or rewind.is_for_all_tags):
            tags = {self._name_of(tag): tag for tag in rewind.by_tag}
        else:  # a file whose tag the log has lost is rewound too
            known = {name: tag for tag, name in self._names.items()}
            tags = {name: known.get(name, "") for name in os.listdir(self._path) if name.endswith(CSV_SUFFIX)}
        for name, tag in tags.items():
            path, is_ordered = self._path / name, name not in self._unordered
            is_own = path.is_file() and not path.is_symlink()
            if is_own and _cut_file(path, rewind.first_superseded(tag), ordered=is_ordered):
                self._unsynced.add(path)

    def last_step(self, tag: str) -> int | None:
        return last_step(self._path / self._name_of(tag))

    def write_rows(self) -> None:
        """Append the waiting rows to their files. Called again after an error, it repeats nothing."""
        errors: list[OSError] = []
        for tag in list(self.rows):
            try:
                self._append(tag)
            except OSError as error:  # the other files may be fine
                errors.append(error)
        if errors:
            raise errors[0]

    def sync(self, at_most: float = math.inf) -> bool:
        """Sync the files that have changed, unless there are more than `at_most`. Return whether it did."""
        if len(self._unsynced) > at_most:
            return False
        for path in list(self._unsynced):
            with suppress(FileNotFoundError), open(path, "rb") as file:
                os.fsync(file.fileno())
            self._unsynced.discard(path)
            if not self._unsynced:
                sync_directory(self._path)
        return True

    def saved_position(self) -> Position | None:
        """Return the position in the event log up to which the files are known to be complete."""
        with suppress(FileNotFoundError, RecursionError, ValueError):
            return from_json(json.loads(self._position_path.read_bytes()), Position)
        return None

    def save_position(self, position: Position) -> None:
        with suppress(OSError), replacing(self._position_path, durable=False) as file:
            file.write(json.dumps(position).encode())

    def _name_of(self, tag: str) -> str:
        if tag not in self._names:
            stem = hide_from_tensorboard(re.sub(r"[/\\\x00-\x1f]", "_", tag)).encode()
            # Case is folded so that the folder can be copied to a laptop.
            if len(stem) > _LONGEST_STEM or stem.decode().casefold() in self._taken:
                stem = f"{stem[:_LONGEST_STEM].decode(errors='ignore')}-{short_hash(tag)}".encode()
            self._taken.add(stem.decode().casefold())
            self._names[tag] = os.fsdecode(stem) + CSV_SUFFIX
        return self._names[tag]

    def _append(self, tag: str) -> None:
        path = self._path / self._name_of(tag)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        try:
            descriptor = os.open(path, flags, 0o666)
        except FileNotFoundError:
            self._path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, flags, 0o666)
        try:
            found = os.fstat(descriptor).st_size
            size = min(found, self._sizes_before_error.setdefault(path, found))
            if size < found:
                os.ftruncate(descriptor, size)
            title = (tag.rpartition("/")[2] or tag).replace("\0", "_")  # a NUL would look like a torn file
            header = "" if size else f"step,{csv_cell(title)}\n"
            write_all(descriptor, (header + "".join(self.rows[tag])).encode())
        finally:
            os.close(descriptor)
        del self.rows[tag], self._sizes_before_error[path]
        self._unsynced.add(path)


_ROW = re.compile(rb"(-?\d{1,19}),[^,\n\x00]+\n")
_HEADER = re.compile(rb'step,("([^"]|"")*"|[^"\n\x00]*)\r?\n')
_BLOCK = 1 << 16


def _cut_file(path: Path, below: int, *, ordered: bool) -> bool:
    """Keep a file's whole rows `below` a step, and return whether it changed.

    If the steps are known to be `ordered`, only the tail is read. A kill at any point does no harm, because
    each change is one atomic operation: a truncation, a rename, or deleting a file that has no row left.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        beginning = file.read(_BLOCK)
        header = _HEADER.match(beginning)
        if header is None:
            if not b"step,".startswith(beginning.rstrip(b"\0")[:5]):
                return False  # not ours
            path.unlink()
            return True
        end = _tail_start(file, header.end(), size, below) if ordered else header.end()
        file.seek(end)
        for row in file:
            if not _survives(row, below):
                break
            end += len(row)
        if any(_survives(row, below) for row in file):
            file.seek(header.end())
            with replacing(path) as copy:
                copy.write(header[0])
                copy.writelines(_surviving(file, below))
            return True
    if end == header.end():
        path.unlink()
    elif end < size:
        os.truncate(path, end)
    return end < size


def last_step(path: Path) -> int | None:
    """Return the step in a file's last row, or None. The file must have no torn row."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 200))
        if row := _ROW.fullmatch(b"".join(file.readlines()[-1:])):
            return int(row[1])
    return None


def _survives(row: bytes, below: int) -> bool:
    match = _ROW.fullmatch(row)
    return match is not None and int(match[1]) < below


def _surviving(file: BinaryIO, below: int) -> Iterator[bytes]:
    return (row for row in file if _survives(row, below))


def _tail_start(file: BinaryIO, first_row: int, size: int, below: int) -> int:
    """Return the offset of a surviving row near the file's end, or else of its first row."""
    distance = _BLOCK
    while size - distance > first_row:
        file.seek(size - distance)
        file.readline()
        offset = file.tell()
        if _survives(file.readline(), below):
            return offset
        distance *= 2
    return first_row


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
