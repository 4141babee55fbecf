"""The index: a ledger saved beside the event files, so that only their tail has to be read.

It is a cache. If it is missing, damaged, of another version, or does not match the event files,
they are scanned instead.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from google_crc32c import value as crc32c

from vissl_tb.core.files import replacing
from vissl_tb.log.format.entries import FORMAT_VERSION, Decoder
from vissl_tb.log.format.framing import RecordReader
from vissl_tb.log.ledger import Attempt, Ledger
from vissl_tb.log.storage.files import event_files

INDEX_NAME = "vissl_tb.index"
_LARGEST_INDEX = 64 << 20
_FINGERPRINT_BYTES = 64


class Extent(NamedTuple):
    """How much of an event file a ledger covers: whole records up to `offset`, out of `size` bytes."""

    name: str
    size: int
    offset: int
    fingerprint: int


@dataclass
class Index:
    ledger: Ledger = field(default_factory=Ledger)
    extents: list[Extent] = field(default_factory=list)


def extent_of(path: Path, size: int, offset: int) -> Extent:
    with open(path, "rb") as file:
        file.seek(max(0, offset - _FINGERPRINT_BYTES))
        return Extent(path.name, size, offset, crc32c(file.read(min(offset, _FINGERPRINT_BYTES))))


def load_index(directory: Path, on_damage: Callable[[RecordReader], None] = lambda _: None) -> Index:
    """The log as it is now: the saved index, if it can be trusted, and whatever was written after it."""
    paths = event_files(directory)
    index = _read(directory / INDEX_NAME)
    if index is None or not _matches(index.extents, paths):
        index = Index()
    offset = index.extents.pop().offset if index.extents else 0
    decoder = Decoder()
    for path in paths[len(index.extents) :]:
        reader = RecordReader(path, offset)
        for payload in reader:
            for entry in decoder.decode(payload):
                index.ledger.apply(entry)
        if reader.damage:
            on_damage(reader)
        index.extents.append(extent_of(path, reader.size, reader.offset))
        offset = 0
    return index


def save_index(directory: Path, index: Index) -> None:
    """Write two lines: a header with the second line's checksum, and the index as JSON."""
    ledger = {**vars(index.ledger), "attempts": [vars(attempt) for attempt in index.ledger.attempts]}
    body = json.dumps({"ledger": ledger, "extents": index.extents}).encode()
    with replacing(directory / INDEX_NAME, durable=False) as file:
        file.write(_header_of(body) + b"\n" + body)


def _header_of(body: bytes) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, "crc32c": crc32c(body)}).encode()


def _read(path: Path) -> Index | None:
    try:
        with open(path, "rb") as file:
            header, _, body = file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_INDEX)).partition(b"\n")
        return _restored(json.loads(body), Index) if header == _header_of(body) else None
    except (OSError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def _restored(saved: Any, kind: Any) -> Any:
    """JSON as the type `kind`. Raises if it has another shape."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `X | None`
        return None if saved is None else _restored(saved, arguments[0])
    if origin is list and isinstance(saved, list):
        return [_restored(item, arguments[0]) for item in saved]
    if origin is dict:
        return {key: _restored(item, arguments[1]) for key, item in saved.items()}
    if origin is tuple:
        return tuple(_restored(*pair) for pair in zip(saved, arguments, strict=True))
    if kind in (Index, Ledger, Attempt, Extent):
        fields = saved if kind is not Extent else dict(zip(Extent._fields, saved, strict=True))
        return kind(**{name: _restored(fields[name], hint) for name, hint in kind.__annotations__.items()})
    if kind is float and type(saved) is int:
        return float(saved)
    if type(saved) is not kind or (kind is int and abs(saved) > 1 << 64):
        raise TypeError(kind)
    return saved


def _matches(extents: list[Extent], paths: list[Path]) -> bool:
    """Whether these files begin with what was indexed. Only the last indexed one may have grown."""
    if not extents or [extent.name for extent in extents] != [path.name for path in paths[: len(extents)]]:
        return False
    for extent, path in zip(extents, paths, strict=False):
        size = path.stat().st_size
        same_size = size == extent.size or (extent is extents[-1] and size > extent.size)
        if not (same_size and 0 <= extent.offset <= size):
            return False
        if extent_of(path, extent.size, extent.offset) != extent:
            return False
    return True
