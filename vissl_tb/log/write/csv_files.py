"""The CSV files of one run: their names, appending rows, and removing superseded and torn rows.

Only one file is open at a time, however many tags there are.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from vissl_tb.common.file_names import CSV_FOLDER, CSV_POSITION_NAME, CSV_SUFFIX
from vissl_tb.common.files import replacing, sync_directory, write_all
from vissl_tb.common.text import csv_cell, hide_from_tensorboard, short_hash
from vissl_tb.common.typed_json import from_json
from vissl_tb.log.read.records import Position
from vissl_tb.log.read.timeline import Rewind

_LONGEST_STEM = 200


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
