"""`read_scalars`, which reads the curves of any writer's log without the superseded points."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vissl_tb.common.reporting import logger
from vissl_tb.log.format.entries import Decoder, Points
from vissl_tb.log.layout import event_files, find_logs
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.liveness import is_alive
from vissl_tb.log.read.records import INCOMPLETE, Damage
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
    log, timeline = Path(log_dir), Timeline(decoder=Decoder(joins_scalars=True))
    if not event_files(log) and (nested := find_logs(log)):
        logger.warning("vissl_tb: %s has no event file of its own; did you mean %s?", log_dir, nested[0])
    curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
    unsorted: set[str] = set()
    top: float = -math.inf  # no point is after this step
    for change in timeline.read(log):
        if type(change) is Points:
            step, _, tags, values, scalar = change
            if not scalar:
                continue
            if step >= top:
                top = step
            else:
                unsorted.update(tag for tag in tags if next(reversed(curves[tag]), step) > step)
            for tag, value in zip(tags, values, strict=False):
                curves[tag][step] = value
        elif isinstance(change, Rewind):
            _sort(curves, unsorted)
            for tag in change.affected(curves):
                curve, first = curves[tag], change.first_superseded(tag)
                while curve and next(reversed(curve)) >= first:
                    curve.popitem()
            top = min(top, change.step)
        elif isinstance(change, Damage):
            warn_of_damage(change)
    _warn_of_foreign_records(timeline, log)
    _sort(curves, unsorted)
    return {tag: list(curve.items()) for tag, curve in curves.items() if curve}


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


def _sort(curves: dict[str, dict[int, float]], tags: set[str]) -> None:
    while tags:
        tag = tags.pop()
        curves[tag] = dict(sorted(curves[tag].items()))
