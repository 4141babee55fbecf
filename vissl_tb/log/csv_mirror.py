"""The CSV mirror: one file per tag, at full precision, on a thread of its own."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.core.files import sync_directory, write_all
from vissl_tb.core.problems import Problems
from vissl_tb.core.text import csv_cell, hide_from_tensorboard, short_hash
from vissl_tb.core.worker import Item, cost_of
from vissl_tb.log.format.entries import Points
from vissl_tb.log.ledger import Ledger
from vissl_tb.log.storage.csv_file import rewind_csv
from vissl_tb.log.storage.worker import StorageWorker

_LONGEST_STEM = 200


@dataclass
class _Folder:
    """The mirror of one run. Tags claim names in the ledger's order, so every attempt agrees."""

    path: Path
    start_step: int | None
    names: dict[str, str] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    unordered: set[str] = field(default_factory=set)
    rewound: bool = False
    rows: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def name_of(self, tag: str) -> str:
        if tag not in self.names:
            stem = hide_from_tensorboard(re.sub(r"[/\\\x00-\x1f]", "_", tag)).encode()
            # Case is folded so that the folder can be copied to a laptop.
            if len(stem) > _LONGEST_STEM or stem.decode().casefold() in self.taken:
                stem = f"{stem[:_LONGEST_STEM].decode(errors='ignore')}-{short_hash(tag)}".encode()
            self.taken.add(stem.decode().casefold())
            self.names[tag] = os.fsdecode(stem + b".csv")
        return self.names[tag]


class CsvMirror(StorageWorker):
    """Fed by the event log's thread. It holds one file open at a time, however many tags there are."""

    def __init__(self, directory: Path, sync_every_sec: float, problems: Problems) -> None:
        super().__init__("CSV mirror", directory, sync_every_sec, problems)
        self._held: list[Item] = []
        self._folders: dict[Path, _Folder] = {}
        self._unsynced: set[Path] = set()
        self._sizes_before_error: dict[Path, int] = {}

    def put_rewind(self, run: Path, start_step: int | None, ledger: Ledger) -> None:
        folder = _Folder(run / "csv", start_step)
        for tag in ledger.latest:
            folder.name_of(tag)
        folder.unordered = {folder.name_of(tag) for tag in ledger.unordered}
        self._held.append((0, run, folder))

    def put_points(self, run: Path, points: Points) -> None:
        self._held.append((cost_of(len(points.tags)), run, points))

    def release_points(self) -> None:
        """Called once the event file has them, so that a writer who was superseded mirrors nothing."""
        held, self._held = self._held, []
        for item in held:
            if isinstance(item[2], _Folder):
                self._inbox.append(item)  # never dropped
            else:
                self.put(item)

    def _absorb(self, items: list[Item]) -> None:
        for _, run, content in items:
            if isinstance(content, _Folder):
                self._folders[run] = content
                continue
            rows, start = self._folders[run].rows, f"{content.step},"
            for tag, value in zip(content.tags, content.values, strict=True):
                rows[tag].append(f"{start}{value!r}\n")

    def _store(self, *, sync: bool) -> None:
        errors: list[OSError] = []
        for folder in self._folders.values():
            if not folder.rewound:
                self._rewind(folder)
            for tag in list(folder.rows):
                try:
                    self._append(folder, tag)
                except OSError as error:  # the other files may be fine
                    errors.append(error)
        if errors:
            raise errors[0]
        if sync:
            self._sync()

    def _rewind(self, folder: _Folder) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(folder.path):
            path = folder.path / name
            if name.endswith(".csv") and path.is_file():
                ordered = name not in folder.unordered
                if rewind_csv(path, folder.start_step, ordered=ordered):
                    self._unsynced.add(path)
        folder.rewound = True

    def _append(self, folder: _Folder, tag: str) -> None:
        path = folder.path / folder.name_of(tag)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            descriptor = os.open(path, flags, 0o666)
        except FileNotFoundError:
            folder.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, flags, 0o666)
        try:
            found = os.fstat(descriptor).st_size
            size = min(found, self._sizes_before_error.setdefault(path, found))
            if size < found:
                os.ftruncate(descriptor, size)
            title = (tag.rpartition("/")[2] or tag).replace("\0", "_")  # a NUL would look like a torn file
            header = "" if size else f"step,{csv_cell(title)}\n"
            write_all(descriptor, (header + "".join(folder.rows[tag])).encode())
        finally:
            os.close(descriptor)
        del folder.rows[tag], self._sizes_before_error[path]
        self._unsynced.add(path)

    def _sync(self) -> None:
        directories = {path.parent for path in self._unsynced}
        for path in list(self._unsynced):
            if path.exists():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            self._unsynced.discard(path)
        for directory in directories:
            sync_directory(directory)

    def _release(self) -> None:
        """No file stays open between writes."""
