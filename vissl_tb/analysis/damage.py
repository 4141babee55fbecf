"""Warns of the parts of a log that cannot be read."""

from collections.abc import Iterator
from pathlib import Path

from vissl_tb.common.reporting import logger
from vissl_tb.log.read.attempts import is_alive
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.records import BEGINNING, INCOMPLETE, Damage, Position
from vissl_tb.log.read.timeline import Change, Timeline


def changes_of(log: Path, timeline: Timeline, start: Position = BEGINNING) -> Iterator[Change]:
    """Yield a log's changes, and warn of what cannot be read."""
    for change in timeline.read(log, start):
        if type(change) is Damage:
            warn_of_damage(change)
        yield change
    if timeline.decoder.unreadable:
        logger.warning(
            "vissl_tb: skipped %d records in %s that are no events", timeline.decoder.unreadable, log
        )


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
    return index.end.file == path.name and any(not it.ended and is_alive(it) for it in last)
