"""Keeps one rank's rows of a `SampleTable` on disk, in sorted runs that can be merged in little memory.

A run is a sequence of blocks. A block is a row count (uint32), that many indices (int64), that many
row lengths (uint32), and the rows.
"""

import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import itemgetter
from pathlib import Path

Row = tuple[int, bytes]

_RUN_BYTES = 32 << 20
_ROW_OVERHEAD = 130  # what Python needs for a row beside its text
_BLOCK_BYTES = 32 << 10


class RowSpool:
    """Buffers rows, and appends them to a file as sorted runs. `runs` has each run's start and end offset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: list[tuple[int, int]] = []
        self._rows: list[Row] = []
        self._bytes = 0
        self._write_at = _RUN_BYTES

    def add(self, indices: list[int], rows: list[bytes]) -> None:
        self._rows += zip(indices, rows, strict=True)
        self._bytes += sum(map(len, rows)) + _ROW_OVERHEAD * len(rows)
        if self._bytes > self._write_at:
            self._write_at = 2 * self._bytes  # so that a full disk does not cause a sort at every call
            self.write_run()

    def write_run(self) -> None:
        """Write the buffered rows as one run. If this raises, they are kept for the next call."""
        if not self._rows:
            return
        self._rows.sort(key=itemgetter(0))
        per_block = max(1, _BLOCK_BYTES * len(self._rows) // self._bytes)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            start = file.tell()
            for first in range(0, len(self._rows), per_block):
                indices, rows = zip(*self._rows[first : first + per_block], strict=True)
                count = len(rows)
                file.write(
                    struct.pack(f"<I{count}q{count}I", count, *indices, *map(len, rows)) + b"".join(rows)
                )
            end = file.tell()
        self.runs.append((start, end))
        self._rows, self._bytes, self._write_at = [], 0, _RUN_BYTES


def read_run(path: Path, offset: int, end: int) -> Iterator[Row]:
    """Yield a run's rows.

    The file is open only for each block, as there may be more runs than descriptors.
    """
    while offset < end:
        with path.open("rb") as file:
            file.seek(offset)
            (count,) = struct.unpack("<I", file.read(4))
            numbers = struct.unpack(f"<{count}q{count}I", file.read(12 * count))
            ends = list(accumulate(numbers[count:], initial=0))
            text = file.read(ends[-1])
            offset = file.tell()
        yield from zip(numbers[:count], [text[start:stop] for start, stop in pairwise(ends)], strict=True)
