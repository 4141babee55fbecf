"""Removing superseded and torn rows from one CSV file, so that a kill at any point does no harm."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from vissl_tb.core.files import replacing
from vissl_tb.log.timeline import Cut

_ROW = re.compile(rb"(-?\d{1,19}),[^,\n\x00]+\n")
_HEADER = re.compile(rb'step,("([^"]|"")*"|[^"\n\x00]*)\r?\n')
_BLOCK = 1 << 16


def rewind_csv(path: Path, cut: Cut | None, *, ordered: bool) -> bool:
    """Keep the whole rows that `cut` leaves, and say whether the file changed.

    If steps are known to ascend, only the tail is read. Each change is one atomic operation: a
    truncation, a rename, or deleting a file with no row left.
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
        end = _tail_start(file, header.end(), size, cut) if ordered else header.end()
        file.seek(end)
        for row in file:
            if not _survives(row, cut):
                break
            end += len(row)
        if any(_survives(row, cut) for row in file):
            file.seek(header.end())
            with replacing(path) as copy:
                copy.write(header[0])
                copy.writelines(_surviving(file, cut))
            return True
    if end == header.end():
        path.unlink()
    elif end < size:
        os.truncate(path, end)
    return end < size


def last_step(path: Path) -> int | None:
    """Of a file that has no torn row."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 200))
        if row := _ROW.fullmatch(b"".join(file.readlines()[-1:])):
            return int(row[1])
    return None


def _survives(row: bytes, cut: Cut | None) -> bool:
    match = _ROW.fullmatch(row)
    return match is not None and not (cut and cut.hides("", int(match[1])))


def _surviving(file: BinaryIO, cut: Cut | None) -> Iterator[bytes]:
    return (row for row in file if _survives(row, cut))


def _tail_start(file: BinaryIO, first_row: int, size: int, cut: Cut | None) -> int:
    """The offset of a surviving row near the end, or of the first row."""
    distance = _BLOCK
    while size - distance > first_row:
        file.seek(size - distance)
        file.readline()
        offset = file.tell()
        if _survives(file.readline(), cut):
            return offset
        distance *= 2
    return first_row
