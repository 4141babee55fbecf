"""`read_scalars`, which reads the curves of any writer's log without the superseded points."""

import os
from array import array
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vissl_tb.analysis.damage import changes_of
from vissl_tb.common.reporting import logger
from vissl_tb.log.format.bulk_decoder import BulkDecoder
from vissl_tb.log.format.entries import Column, Points, ScalarColumns
from vissl_tb.log.format.notes import Note
from vissl_tb.log.layout import event_files, find_logs
from vissl_tb.log.read.columns import columns_of
from vissl_tb.log.read.records import Position
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.read.timeline import Timeline

Curves = dict[str, list[tuple[int, float]]]


def read_scalars(log_dir: str | os.PathLike[str]) -> Curves:
    """Read all scalar curves from a folder of event files. Any writer may have made it, and may still run.

    A damaged file gives its readable part, and a warning.

    Args:
        log_dir: The folder that holds the event files, such as `hook.log_dir`.

    Returns:
        `{tag: [(step, value), ...]}`, with ascending steps and without superseded points.

    Raises:
        OSError: If the folder cannot be read.
    """
    log = Path(log_dir)
    if not event_files(log) and (nested := find_logs(log)):
        message = "vissl_tb: %s has no event file of its own; did you mean %s? read_dataframe reads all runs."
        logger.warning(message, log_dir, nested[0])
    curves: Curves = {}
    packed_steps, steps = None, list[int]()
    for tag, column in read_columns(log).items():
        if column.steps != packed_steps:  # most tags have the same steps, and can share those objects
            packed_steps, steps = column.steps, list(column.steps)
        curves[tag] = list(zip(steps, column.values, strict=True))
    return curves


def read_columns(
    log: Path,
    wanted: Callable[[str], bool] = lambda tag: True,
    *,
    joins_scalars: bool = True,
    abandoned: dict[str, list[Column]] | None = None,
    on_note: Callable[[Note], None] = lambda note: None,
) -> dict[str, Column]:
    """Read the `wanted` scalar tags of a log, each with its surviving points in the order of their steps.

    With `joins_scalars`, which is faster, a step's points may all get the first one's wall time. The
    stretches that rewinds have superseded are added to `abandoned`.
    """
    timeline, curves = Timeline(decoder=BulkDecoder(joins_scalars=joins_scalars)), dict[str, _Curve]()
    events: list[Points] = []

    def extend(columns: dict[str, Column]) -> None:
        for tag, column in columns.items():
            if tag not in curves and wanted(tag):
                curves[tag] = _Curve()
            if tag in curves:
                curves[tag].extend(column)

    for change in changes_of(log, timeline):
        if type(change) is Points:
            if change.scalar:
                events.append(change)
        elif isinstance(change, Note):
            on_note(change)
        elif isinstance(change, ScalarColumns | Rewind | Position):
            extend(columns_of(events))
            events = []
        if isinstance(change, ScalarColumns):
            extend(change.by_tag)
        elif isinstance(change, Rewind):
            for tag in change.affected(curves):
                tail = curves[tag].cut(change.first_superseded(tag))
                if abandoned is not None and tail.steps:
                    abandoned.setdefault(tag, []).append(tail)
    return {tag: curve.sorted() for tag, curve in curves.items() if curve.steps}


class _Curve:
    """One tag's points so far. They are sorted only when a step has repeated or gone backwards."""

    def __init__(self) -> None:
        self.steps, self._values, self._wall_times = array("q"), array("d"), array("d")
        self._sorted_count = 0  # so many of the first points are known to have ascending steps

    def extend(self, column: Column) -> None:
        self.steps.frombytes(np.asarray(column.steps, np.int64).tobytes())
        self._values.frombytes(np.asarray(column.values, np.float64).tobytes())
        self._wall_times.frombytes(np.asarray(column.wall_times, np.float64).tobytes())

    def cut(self, step: int) -> Column:
        """Remove the points from this step on, and return them."""
        place = self._sorted_count = bisect_left(self.sorted().steps, step)
        tail = Column(self.steps[place:], self._values[place:], self._wall_times[place:])
        del self.steps[place:], self._values[place:], self._wall_times[place:]
        return tail

    def sorted(self) -> Column:
        """Return the points by step, with the last one of each step."""
        unchecked = np.array(self.steps[max(0, self._sorted_count - 1) :])
        if (unchecked[1:] <= unchecked[:-1]).any():
            steps, values, wall_times = self.steps, self._values, self._wall_times
            last = len(steps) - 1 - np.unique(steps[::-1], return_index=True)[1]
            self.steps = array("q", np.take(steps, last).tobytes())
            self._values = array("d", np.take(values, last).tobytes())
            self._wall_times = array("d", np.take(wall_times, last).tobytes())
        self._sorted_count = len(self.steps)
        return Column(self.steps, self._values, self._wall_times)
