"""Reading any writer's log back, with superseded points removed."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vissl_tb.core.problems import logger
from vissl_tb.log.format.entries import Decoder, ForeignFile, Points
from vissl_tb.log.format.framing import RecordReader
from vissl_tb.log.storage.files import event_files, is_event_file, is_held

Curves = dict[str, list[tuple[int, float]]]


class Cut(NamedTuple):
    """Earlier points at or after `step` are superseded: those of `tag`, or with None those of all."""

    step: int
    tag: str | None = None


class Replay:
    """A log as the points and cuts that build it. `attempt` numbers the one just yielded, from 1.

    Other writers resume in a new file and need not say from where. There, as in TensorBoard's
    default server, each tag's first point cuts that tag.
    """

    def __init__(
        self, directory: Path, *, warn: bool = True, on_bytes: Callable[[int], None] | None = None
    ) -> None:
        self.attempt = 0
        self.paths = event_files(directory)
        self._warn = warn
        self._on_bytes = on_bytes

    def __iter__(self) -> Iterator[Points | Cut]:
        decoder = Decoder()
        foreign_tags: set[str] | None = None
        awaiting_points = True
        for payload in chain.from_iterable(self._files()):
            for entry in decoder.decode(payload):
                if isinstance(entry, Points):
                    if awaiting_points:
                        self.attempt, awaiting_points = self.attempt + 1, False
                    if foreign_tags is not None and not foreign_tags.issuperset(entry.tags):
                        yield from (Cut(entry.step, tag) for tag in entry.tags if tag not in foreign_tags)
                        foreign_tags.update(entry.tags)
                    yield entry
                elif isinstance(entry, ForeignFile):
                    foreign_tags, awaiting_points = set(), True
                else:
                    ours = entry.facts.get("event") == "start"
                    if ours or (entry.rewinds and awaiting_points and not entry.facts):
                        self.attempt, awaiting_points, foreign_tags = self.attempt + 1, False, None
                    if entry.rewinds:
                        yield Cut(entry.step)
        if decoder.unreadable and self._warn:
            folder = self.paths[0].parent
            logger.warning(
                "vissl_tb: skipped %d records in %s that are no events", decoder.unreadable, folder
            )

    def _files(self) -> Iterator[Iterable[bytes]]:
        for path in self.paths:
            reader = RecordReader(path)
            yield reader if self._on_bytes is None else _with_progress(reader, self._on_bytes)
            if reader.damage and self._warn:
                warn_of_damage(reader)


def _with_progress(reader: RecordReader, on_bytes: Callable[[int], None]) -> Iterator[bytes]:
    reported = 0
    for payload in reader:
        if reader.offset - reported > 1 << 20:
            on_bytes(reader.offset - reported)
            reported = reader.offset
        yield payload
    on_bytes(reader.size - reported)


def warn_of_damage(reader: RecordReader) -> None:
    if reader.damage == "an incomplete record" and is_held(reader.path):
        return  # it is being written
    logger.warning(
        "vissl_tb: %s has %s at offset %d; its last %d bytes are unreadable",
        *(reader.path, reader.damage, reader.offset, reader.size - reader.offset),
    )


def find_logs(root: Path) -> list[Path]:
    """Every folder at or under `root` that has event files."""
    return sorted(Path(folder) for folder, _, names in os.walk(root) if any(map(is_event_file, names)))


def read_scalars(log_dir: str | os.PathLike[str]) -> Curves:
    """Read `{tag: [(step, value), ...]}` from a folder of event files, of any writer.

    Superseded points are left out, and steps ascend. A damaged file gives its readable part and a
    warning. The log may be live.
    """
    replay = Replay(Path(log_dir))
    if not replay.paths and (nested := find_logs(Path(log_dir))):
        logger.warning("vissl_tb: %s has no event file of its own; did you mean %s?", log_dir, nested[0])
    curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for change in replay:
        if isinstance(change, Points):
            step, tags = change.step, change.tags
            if len(tags) == 1 and change.scalar:  # as all of other writers' are; `zip` would double the time
                curves[tags[0]][step] = change.values[0]
            elif change.scalar:
                for tag, value in zip(tags, change.values, strict=False):
                    curves[tag][step] = value
        else:
            for curve in curves.values() if change.tag is None else [curves[change.tag]]:
                for step in [step for step in curve if step >= change.step]:
                    del curve[step]
    return {tag: sorted(curve.items()) for tag, curve in curves.items() if curve}


def points_at(directory: Path, step: int) -> dict[str, float]:
    """The value of each tag that has a surviving point at `step`."""
    found: dict[str, float] = {}
    for change in Replay(directory, warn=False):
        if isinstance(change, Cut):
            if change.step <= step:
                found = {tag: value for tag, value in found.items() if change.tag not in (None, tag)}
        elif change.step == step:
            found.update(zip(change.tags, change.values, strict=True))
    return found
