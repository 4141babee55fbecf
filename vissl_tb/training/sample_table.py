"""`SampleTable`, which collects per-sample outputs from all ranks into one sorted CSV file.

A rank keeps its rows on disk in sorted *runs*, which merge in little memory. A run is a sequence of blocks.
A block is a row count (uint32), that many indices (int64), that many row lengths (uint32), and the rows.
"""

import glob
import heapq
import json
import operator
import os
import struct
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vissl_tb.cluster.ranks import detect_ranks, is_primary_rank, process_group
from vissl_tb.common.file_names import TABLE_PART
from vissl_tb.common.files import replacing
from vissl_tb.common.records import INT64_LIMIT
from vissl_tb.common.text import csv_cell
from vissl_tb.config.options import refuse_url
from vissl_tb.training.gather import gather_results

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


class SampleTable:
    """Collects a row for each sample, such as its prediction.

    Each rank calls `add`, and then all call `merge`.

    Args:
        path: The CSV file, in a folder that all ranks share. None makes every method do nothing.

    Raises:
        ValueError: If `path` is a URL.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        refuse_url("path", path or "")
        self._path = None if path is None else Path(os.path.abspath(path))
        self._columns: list[str] | None = None
        self._spool: RowSpool | None = None

    def add(self, indices: Any, **columns: Any) -> None:
        """Add a batch of rows.

        Args:
            indices: Each sample's index in the dataset.
            **columns: For each column, a list, tensor or array with one value for each sample.

        Raises:
            TypeError, ValueError: If a column does not fit the indices, or the columns differ from earlier
                ones.
        """
        if self._path is None:
            return
        if "index" in columns:
            raise ValueError("a column cannot be named 'index'")
        names = list(columns) if self._columns is None else self._columns
        if set(names) != set(columns):
            raise ValueError(f"the columns are {list(columns)}, but earlier rows have {names}")
        numbers = read_indices(indices)
        rows = csv_rows(numbers, {name: columns[name] for name in names})
        self._columns = names
        # Its name is new, so what a killed attempt left behind is never read.
        self._spool = self._spool or RowSpool(
            self._path.with_name(TABLE_PART.format(table=self._path.name, token=uuid.uuid4().hex))
        )
        with suppress(OSError):  # raising on one rank would hang the others; `merge` tries again
            self._spool.add(numbers, rows)

    def merge(self, expected: int | None = None) -> None:
        """Write the file, sorted and with each sample once, and empty the table. All ranks must call this.

        If it raises, it does so on every rank, and nothing is deleted.

        Args:
            expected: How many samples there must be.

        Raises:
            ValueError: If there are fewer or more than `expected`, or the ranks have different columns.
            OSError: If rank 0 cannot read a rank's rows or write the file.
            RuntimeError: If there are several ranks but no process group.
        """
        path, group = self._path, process_group()
        if path is None:
            return
        if group is None and detect_ranks().world_size > 1:
            raise RuntimeError("this job has several ranks, so SampleTable.merge needs a process group")
        spills = gather_results(self._spill_rows)

        gather_results(lambda: _write_table(path, spills, expected) if is_primary_rank() else None)
        self._columns = self._spool = None

    def _spill_rows(self) -> dict[str, Any] | None:
        """Write this rank's remaining rows, and return where rank 0 can find them all."""
        if self._spool is None:
            return None
        self._spool.write_run()
        return {"path": str(self._spool.path), "runs": self._spool.runs, "columns": self._columns}


def _write_table(path: Path, spills: list[Any], expected: int | None) -> None:
    """Merge all ranks' runs into the CSV file, and delete their parts. Only rank 0 calls this."""
    given = {rank: spill for rank, spill in enumerate(spills) if spill is not None}
    columns: list[str] = next((spill["columns"] for spill in given.values()), [])
    runs: list[Iterator[Row]] = []
    for rank, spill in given.items():
        if spill["columns"] != columns:
            raise ValueError(
                f"rank {rank} has the columns {spill['columns']}, but rank {min(given)} has {columns}"
            )
        part = Path(spill["path"])
        if spill["runs"] and not _is_visible(part, spill["runs"][-1][1]):
            raise FileNotFoundError(
                f"rank {rank}'s rows in {part} cannot be seen here; is the folder shared?"
            )
        runs += (read_run(part, *run) for run in spill["runs"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write((",".join(map(csv_cell, ["index", *columns])) + "\n").encode())
        count, previous, first_gap = 0, -1, None
        # If a sample comes twice, as padding makes it, the lowest rank's row is kept.
        for index, row in heapq.merge(*runs, key=operator.itemgetter(0)):
            if index != previous:
                if index != count and first_gap is None:
                    first_gap = count
                file.write(row)
                count, previous = count + 1, index
        if expected is not None and count != operator.index(expected):
            missing = (
                f"; index {count if first_gap is None else first_gap} is missing" if count < expected else ""
            )
            raise ValueError(f"{path.name} would have {count} samples, but {expected} were expected{missing}")
    leftovers = path.parent.glob(TABLE_PART.format(table=glob.escape(path.name), token="[0-9a-f]" * 32))
    for part in {*leftovers, *(Path(spill["path"]) for spill in given.values())}:
        with suppress(OSError):
            part.unlink()


def _is_visible(part: Path, size: int) -> bool:
    try:
        os.listdir(part.parent)  # makes an NFS client forget that the file was not there
        with part.open("rb") as file:
            return os.fstat(file.fileno()).st_size >= size
    except OSError:
        return False


_PLAIN = {int, float, bool}


def read_indices(indices: Any) -> list[int]:
    numbers = _as_list("indices", indices)
    if not set(map(type, numbers)) <= {int}:
        numbers = list(map(_plain, numbers))
    if not set(map(type, numbers)) <= {int} or (
        numbers and not 0 <= min(numbers) <= max(numbers) < INT64_LIMIT
    ):
        raise ValueError("indices must be whole numbers that are not negative")
    return numbers


def csv_rows(indices: list[int], columns: Mapping[str, Any]) -> list[bytes]:
    """Format a batch as CSV lines, each beginning with its sample's index."""
    cells: list[Iterable[str]] = [map(str, indices)]
    for name, column in columns.items():
        values = _as_list(name, column)
        if len(values) != len(indices):
            raise ValueError(f"the column {name!r} has {len(values)} values for {len(indices)} indices")
        cells.append(map(str if set(map(type, values)) <= _PLAIN else _cell, values))
    return [f"{','.join(row)}\n".encode(errors="backslashreplace") for row in zip(*cells, strict=True)]


def _as_list(name: str, column: Any) -> list[Any]:
    values = _plain(column)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name!r} must hold one value for each sample, but is one {type(values).__name__}")
    return list(values)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _cell(value: Any) -> str:
    value = _plain(value)
    if isinstance(value, int | float) or value is None:
        return "" if value is None else str(value)
    if isinstance(value, list | tuple | dict):
        value = json.dumps(
            value, ensure_ascii=False, default=lambda item: getattr(item, "tolist", item.__str__)()
        )
    return csv_cell(str(value))
