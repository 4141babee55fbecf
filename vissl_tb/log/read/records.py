"""Reads a log's records in batches, from any position, and goes on past any damage."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vissl_tb.log.format.framing import HEADER_BYTES, Split, next_header, split
from vissl_tb.log.layout import event_files

INCOMPLETE = "an incomplete record"
_BLOCK = 1 << 20


class Position(NamedTuple):
    """A place between two records of a log. Positions sort in the order in which they are read."""

    file: str = ""
    offset: int = 0


class RecordBatch(NamedTuple):
    """The payloads of about a megabyte of records, and the position after them."""

    payloads: Sequence[bytes]
    end: Position


class Damage(NamedTuple):
    """A stretch of `length` unreadable bytes. TensorBoard also loses what follows it in that file."""

    path: Path
    offset: int
    length: int
    fault: str
    is_tail: bool


BEGINNING = Position()
Splitter = Callable[[bytes], Split]


def read_log(
    directory: Path, start: Position = BEGINNING, stop: Position | None = None, split: Splitter = split
) -> Iterator[RecordBatch | Damage]:
    """Read all of a log's event files, from `start` to `stop`."""
    for path in event_files(directory):
        if path.name >= start.file and (stop is None or path.name <= stop.file):
            offset = start.offset if path.name == start.file else 0
            end = stop.offset if stop and path.name == stop.file else None
            yield from read_file(path, offset, end, split)


def read_file(
    path: Path, offset: int = 0, stop: int | None = None, split: Splitter = split
) -> Iterator[RecordBatch | Damage]:
    """Read a file up to `stop`, or up to the size that it had when it was opened. There is always a batch."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        size, wanted = size if stop is None else min(size, stop), _BLOCK
        while True:
            file.seek(offset)
            asked = max(0, min(wanted, size - offset))
            data = file.read(asked)
            payloads, end, needed, fault = split(data)
            size = size if len(data) == asked else offset + len(data)  # a mount may overstate a size
            is_torn = offset + len(data) + needed > size
            offset, wanted = offset + end, max(_BLOCK, len(data) - end + needed)
            yield RecordBatch(payloads, Position(path.name, offset))
            if offset >= size:
                return
            if fault or is_torn:
                resumed = _next_record(file, offset + 1, size) if fault else size
                yield Damage(path, offset, resumed - offset, fault or INCOMPLETE, is_tail=resumed == size)
                if resumed == size:
                    return
                offset = resumed


def first_damage(path: Path, last_bytes: int, size: int) -> Damage | None:
    """Return the first damage in the `last_bytes` before offset `size`, or None."""
    offset = max(0, size - last_bytes)
    if offset:
        with open(path, "rb") as file:
            offset = _next_record(file, offset, size)
    return next((part for part in read_file(path, offset, size) if isinstance(part, Damage)), None)


def _next_record(file: BinaryIO, offset: int, size: int) -> int:
    """Return the offset of the next record header, or `size` if there is none."""
    for start in range(offset, size, _BLOCK):
        file.seek(start)
        found = next_header(file.read(min(_BLOCK + HEADER_BYTES, size - start)), 0)
        if found is not None:
            return start + found
    return size
