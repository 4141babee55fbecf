"""Loads and saves the index: a `LogOverview` kept beside the event files, so that only their tail is read.

It is a cache. If it is missing, damaged, of another version, or does not match the event files,
they are scanned instead.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from google_crc32c import value as crc32c

from vissl_tb.common.file_names import HEARTBEAT_NAME, INDEX_NAME, OWNER_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.typed_json import from_json, stored_as, to_json
from vissl_tb.log.format.notes import FORMAT_VERSION
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING, Damage, Position
from vissl_tb.log.read.timeline import Change

_LARGEST_INDEX = 64 << 20
_FINGERPRINT_BYTES = 64
_BULK_BYTES = 1 << 15
_SHORT_SCAN_BYTES = 4 << 20


class Extent(NamedTuple):
    """How much of an event file the index covers: the records up to `offset`, out of `size` bytes.

    The `fingerprint` is a checksum of the last bytes before `offset`. It shows if the file was replaced.
    """

    name: str
    size: int
    offset: int
    fingerprint: int
    is_undamaged: bool = True


@dataclass
class Index:
    """An overview of a log, and which bytes of which event files it covers."""

    overview: LogOverview = stored_as("ledger", default_factory=LogOverview)
    extents: list[Extent] = field(default_factory=list)

    @property
    def end(self) -> Position:
        return Position(self.extents[-1].name, self.extents[-1].offset) if self.extents else BEGINNING


def extent_of(path: Path, size: int, offset: int) -> Extent:
    with open(path, "rb") as file:
        file.seek(max(0, offset - _FINGERPRINT_BYTES))
        return Extent(path.name, size, offset, crc32c(file.read(min(offset, _FINGERPRINT_BYTES))))


def load_index(
    directory: Path, on_damage: Callable[[Damage], None] = lambda _: None, known: Index | None = None
) -> Index:
    """Return the log as it is now: the `known` or saved index if it fits, plus all later records."""
    paths = event_files(directory)
    index = known or _read(directory / INDEX_NAME)
    if index is None or not _matches(index.extents, paths):
        index = Index()
    elif len(index.extents) == len(paths) and paths[-1].stat().st_size == index.extents[-1].offset:
        return index
    return read_new_records(directory, index, on_damage)


def needs_long_scan(directory: Path) -> bool:
    """Return whether `load_index` would take more than a moment."""
    paths = event_files(directory) if directory.is_dir() else []
    size = sum(path.stat().st_size for path in paths)
    index = _read(directory / INDEX_NAME) if size > _SHORT_SCAN_BYTES else None
    if index is not None and _matches(index.extents, paths):
        size -= sum(extent.size for extent in index.extents)
    return size > _SHORT_SCAN_BYTES


def read_new_records(
    directory: Path,
    index: Index,
    on_damage: Callable[[Damage], None] = lambda _: None,
    kept: list[Change] | None = None,
) -> Index:
    """Add to `index` the records that it does not cover yet, and return it. `kept` gets their changes."""
    ends: dict[str, int] = {}
    tails: dict[str, int] = {}
    damaged = {extent.name for extent in index.extents if not extent.is_undamaged}
    timeline = index.overview.timeline()
    if not index.extents and is_long_and_foreign(directory):
        from vissl_tb.log.format.bulk import BulkDecoder  # NumPy is slow to import

        timeline.decoder = BulkDecoder()
    for change in timeline.read(directory, index.end):
        index.overview.apply(change)
        if kept is not None:
            kept.append(change)
        if isinstance(change, Position):
            ends[change.file] = change.offset
        elif isinstance(change, Damage):
            on_damage(change)
            damaged.add(change.path.name)
            tails[change.path.name] = change.length if change.is_tail else 0
    index.extents = [extent for extent in index.extents if extent.name not in ends] + [
        extent_of(directory / name, end + tails.get(name, 0), end)._replace(is_undamaged=name not in damaged)
        for name, end in ends.items()
    ]
    return index


def is_long_and_foreign(directory: Path) -> bool:
    """Return whether to read in bulk, which loses the clock.

    Each writer of ours leaves a file beside its log.
    """
    if any((directory / name).exists() for name in (HEARTBEAT_NAME, OWNER_NAME, INDEX_NAME)):
        return False
    size = sum(path.stat().st_size for path in event_files(directory))
    return size > (_BULK_BYTES if "numpy" in sys.modules else 8 * _BULK_BYTES)


def save_index(directory: Path, index: Index) -> None:
    """Write two lines: a header with the second line's checksum, and the index as JSON."""
    body = json.dumps(index, default=to_json).encode()
    with replacing(directory / INDEX_NAME, durable=False) as file:
        file.write(_header_of(body) + b"\n" + body)


def _header_of(body: bytes) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, "crc32c": crc32c(body)}).encode()


def _read(path: Path) -> Index | None:
    try:
        with open(path, "rb") as file:
            header, _, body = file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_INDEX)).partition(b"\n")
        return from_json(json.loads(body), Index) if header == _header_of(body) else None
    except (OSError, RecursionError, ValueError):
        return None


def _matches(extents: list[Extent], paths: list[Path]) -> bool:
    """Return whether these files begin with what was indexed. Only the last indexed one may have grown."""
    if not extents or [extent.name for extent in extents] != [path.name for path in paths[: len(extents)]]:
        return False
    for extent, path in zip(extents, paths, strict=False):
        size = path.stat().st_size
        same_size = size == extent.size or (extent is extents[-1] and size > extent.size)
        if not (same_size and 0 <= extent.offset <= size):
            return False
        if extent_of(path, extent.size, extent.offset).fingerprint != extent.fingerprint:
            return False
    return True
