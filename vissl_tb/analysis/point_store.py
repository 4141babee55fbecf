"""Sorts any number of scalars in little memory, with a temporary file of their columns."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from vissl_tb.analysis.curves import as_columns
from vissl_tb.analysis.runs import changes_of
from vissl_tb.common.reporting import InputError
from vissl_tb.log.format.bulk import BulkDecoder
from vissl_tb.log.format.entries import Column, ScalarColumns
from vissl_tb.log.format.notes import CopiedHistoryNote, Note
from vissl_tb.log.read.records import Position
from vissl_tb.log.read.timeline import NEVER, AttemptStart, Rewind, Timeline

_BATCH_POINTS = 50_000
POINT = np.dtype([("step", "i8"), ("tag", "i4"), ("wall_time", "f8"), ("value", "f8"), ("offset", "i8")])
Batch = NDArray[Any]  # of `POINT`


@dataclass(slots=True)
class _Chunk:
    """Some points of one tag in the file. Those from the step `limit` on are superseded."""

    offset: int
    count: int
    lowest: int
    limit: int = NEVER


class PointStore:
    """The surviving points of numbered runs. It keeps the `wanted` tags, and `seen` has all that it met."""

    def __init__(self, file: IO[bytes], wanted: Callable[[str], bool]) -> None:
        self.seen: dict[str, bool] = {}
        self._file, self._wanted = file, wanted
        self._chunks: defaultdict[int, list[tuple[str, _Chunk]]] = defaultdict(list)

    def read(
        self,
        run: int,
        log: Path,
        redone: Rewind | None = None,
        attempt: int | None = None,
        on_bytes: Callable[[int], None] = lambda _: None,
    ) -> int:
        """Add a log's surviving points to a run, or all of one attempt's. Return how many attempts it has."""
        own: defaultdict[str, list[_Chunk]] = defaultdict(list)
        at, current, is_copied = Position(), 0, False
        for change in as_columns(changes_of(log, Timeline(decoder=BulkDecoder()))):
            if isinstance(change, ScalarColumns) and (
                attempt is None or (attempt == current and not is_copied)
            ):
                self.seen.update({tag: self._wanted(tag) for tag in change.by_tag.keys() - self.seen.keys()})
                for tag in filter(self.seen.get, change.by_tag):
                    own[tag].append(self._write(change.by_tag[tag]))
            elif isinstance(change, AttemptStart):
                current = change.number
            elif isinstance(change, Note) and isinstance(change.body, CopiedHistoryNote):
                is_copied = change.body.begins
            elif isinstance(change, Rewind) and attempt is None:
                _rewind(own, change)
            elif isinstance(change, Position):
                on_bytes(change.offset - (at.offset if change.file == at.file else 0))
                at = change
        _rewind(own, redone or Rewind())
        self._chunks[run] += [
            (tag, it) for tag, chunks in own.items() for it in chunks if it.lowest < it.limit
        ]
        return current

    def tags(self) -> list[str]:
        return sorted({tag for chunks in self._chunks.values() for tag, _ in chunks})

    def batches(self, run: int, tags: list[str]) -> Iterator[Batch]:
        """Yield a run's points by step and then by tag, which is its place in `tags`. No step is split."""
        numbers = {tag: number for number, tag in enumerate(tags)}
        waiting: list[Batch] = []
        count = 0
        for tag, chunk in sorted(self._chunks[run], key=lambda it: it[1].lowest):
            if count > _BATCH_POINTS:  # no later chunk has a step below this one's lowest
                points = np.concatenate(waiting, dtype=POINT)
                is_complete = points["step"] < chunk.lowest
                yield _sorted(points[is_complete])
                waiting, count = [points[~is_complete]], 0
            self._file.seek(chunk.offset)
            points = np.frombuffer(bytearray(self._file.read(chunk.count * POINT.itemsize)), POINT)
            points["tag"] = numbers[tag]
            waiting.append(points if chunk.limit == NEVER else points[points["step"] < chunk.limit])
            count += chunk.count
        if waiting:
            yield _sorted(np.concatenate(waiting))

    def _write(self, column: Column) -> _Chunk:
        points, offset = np.zeros(len(column.steps), POINT), self._file.seek(0, 2)
        points["step"], points["value"], points["wall_time"] = column
        points["offset"] = offset
        try:
            self._file.write(points.tobytes())
        except OSError as error:
            raise InputError(
                f"cannot sort in the temporary folder: {error}; set TMPDIR to a larger one"
            ) from None
        return _Chunk(offset, len(points), int(points["step"].min()))


def _rewind(chunks: dict[str, list[_Chunk]], rewind: Rewind) -> None:
    for tag in rewind.affected(chunks):
        step = rewind.first_superseded(tag)
        for chunk in reversed(chunks[tag]):
            if chunk.limit <= step:  # an earlier rewind has cut all before it further
                break
            chunk.limit = step


def _sorted(points: Batch) -> Batch:
    """Sort points, and keep the last one that was written for each step and tag."""
    points = points[np.lexsort((points["offset"], points["tag"], points["step"]))]
    is_last = np.ones(len(points), bool)
    is_last[:-1] = (points["step"][1:] != points["step"][:-1]) | (points["tag"][1:] != points["tag"][:-1])
    return points[is_last]


@contextmanager
def point_store(wanted: Callable[[str], bool]) -> Iterator[PointStore]:
    """Open a store that is deleted at the end of the block."""
    with tempfile.TemporaryFile() as file:
        yield PointStore(file, wanted)
