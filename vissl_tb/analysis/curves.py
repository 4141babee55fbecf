"""`read_scalars`, which reads the curves of any writer's log without the superseded points."""

import operator
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pathlib import Path

from vissl_tb.common.reporting import logger
from vissl_tb.log.format.entries import Decoder, Points
from vissl_tb.log.format.notes import Note
from vissl_tb.log.layout import event_files, find_logs
from vissl_tb.log.read.columns import Column, columns_of
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.liveness import is_alive
from vissl_tb.log.read.records import INCOMPLETE, Damage, Position
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.read.timeline import Change, Timeline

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
    columns = read_columns(log)
    return {tag: list(zip(it.steps, it.values, strict=True)) for tag, it in columns.items()}


def read_columns(
    log: Path,
    wanted: Callable[[str], bool] = lambda tag: True,
    *,
    joins_scalars: bool = True,
    abandoned: dict[str, list[Column]] | None = None,
    on_note: Callable[[Note], None] = lambda note: None,
) -> dict[str, Column]:
    """Read the `wanted` scalar tags of a log, each with its surviving points in the order of their steps.

    With `joins_scalars`, which is faster, a step's points all get the first one's wall time. The stretches
    that rewinds have superseded are added to `abandoned`.
    """
    timeline, curves = Timeline(decoder=Decoder(joins_scalars=joins_scalars)), dict[str, _Curve]()
    events: list[Points] = []
    for change in changes_of(log, timeline):
        if type(change) is Points:
            if change.scalar:
                events.append(change)
        elif isinstance(change, Note):
            on_note(change)
        elif isinstance(change, Rewind | Position):
            for tag, column in columns_of(events).items():
                if tag in curves or wanted(tag):
                    curves.setdefault(tag, _Curve()).extend(column)
            events = []
        if isinstance(change, Rewind):
            for tag in change.affected(curves):
                tail = curves[tag].cut(change.first_superseded(tag))
                if abandoned is not None and tail.steps:
                    abandoned.setdefault(tag, []).append(tail)
    return {tag: curve.sorted() for tag, curve in curves.items() if curve.steps}


class _Curve:
    """One tag's points so far. They are sorted only when a step has repeated or gone backwards."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._values: list[float] = []
        self._wall_times: list[float] = []
        self._is_sorted = True

    def extend(self, column: Column) -> None:
        steps = column.steps
        follows = not self.steps or steps[0] > self.steps[-1]
        self._is_sorted = self._is_sorted and follows and all(map(operator.lt, steps, steps[1:]))
        self.steps += steps
        self._values += column.values
        self._wall_times += column.wall_times

    def cut(self, step: int) -> Column:
        """Remove the points from this step on, and return them."""
        place = bisect_left(self.sorted().steps, step)
        tail = Column(self.steps[place:], self._values[place:], self._wall_times[place:])
        del self.steps[place:], self._values[place:], self._wall_times[place:]
        return tail

    def sorted(self) -> Column:
        """Return the points by step, with the last one of each step."""
        if not self._is_sorted:
            last = sorted({step: place for place, step in enumerate(self.steps)}.items())
            self.steps, self._is_sorted = [step for step, _ in last], True
            self._values = [self._values[place] for _, place in last]
            self._wall_times = [self._wall_times[place] for _, place in last]
        return Column(self.steps, self._values, self._wall_times)


def changes_of(log: Path, timeline: Timeline) -> Iterator[Change]:
    """Yield a log's changes, and warn of what cannot be read."""
    for change in timeline.read(log):
        if type(change) is Damage:
            warn_of_damage(change)
        yield change
    _warn_of_foreign_records(timeline, log)


def warn_of_damage(damage: Damage) -> None:
    """Warn of unreadable bytes, unless they are just the record that a living writer is appending."""
    if damage.fault == INCOMPLETE and _is_being_written(damage.path):
        return
    logger.warning(
        "vissl_tb: %s has %s at offset %d; %d bytes are unreadable",
        *(damage.path, damage.fault, damage.offset, damage.length),
    )


def _is_being_written(path: Path) -> bool:
    index = load_index(path.parent)
    last = index.overview.attempts[-1:]
    return index.end.file == path.name and any(not it.ended and is_alive(it, path) for it in last)


def _warn_of_foreign_records(timeline: Timeline, log: Path) -> None:
    if timeline.decoder.unreadable:
        logger.warning(
            "vissl_tb: skipped %d records in %s that are no events", timeline.decoder.unreadable, log
        )
