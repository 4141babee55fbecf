"""Keeps points on the disk while it is not yet decided where they go."""

from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import OnRepeat
from vissl_tb.log.format.encoding import framed
from vissl_tb.log.format.entries import Points
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.read.records import BEGINNING
from vissl_tb.log.write.appender import Appender

_SYNC_EVERY_BYTES = 1 << 20


class Addition(NamedTuple):
    """Some `points` on their way into a run, and their `event` unless they are plain scalars."""

    points: Points
    on_repeat: OnRepeat
    event: Event | None = None

    def encode(self) -> bytes:
        if self.event is not None:
            return framed(self.event)
        points = self.points
        return frame(layout_of(points.tags).encode(points.step, points.wall_time, points.values))

    def split(self, tags: Container[str]) -> tuple["Addition | None", "Addition | None"]:
        """Return the part that has these tags, and the rest. A finished event stays whole, in the first."""
        pairs = list(zip(self.points.tags, self.points.values, strict=True))
        chosen = [pair for pair in pairs if pair[0] in tags]
        if not chosen:
            return None, self
        if len(chosen) == len(pairs) or self.event is not None:
            return self, None
        return self._with(chosen), self._with([pair for pair in pairs if pair[0] not in tags])

    def _with(self, pairs: list[tuple[str, float]]) -> "Addition":
        tags, values = zip(*pairs, strict=True)
        return self._replace(points=self.points._replace(tags=tags, values=values))


class AsideRun:
    """The sub-run `aside-N`, for points that would hide others if they went into the run itself.

    Its folder is made at the first write, and no resume ever rewinds it. Points that wait for a decision are
    written here too, so that a kill cannot lose them. `withdraw` takes them back.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._appender: Appender | None = None
        self._withdrawn: list[Path] = []

    def add(self, record: bytes) -> None:
        if self._appender is None:
            self._appender = Appender(self.directory, BEGINNING, is_write_once=False)
        self._appender.unsynced += record

    def withdraw(self) -> None:
        """Take back all that was added.

        The next `store` deletes its file, so store the points' new home first.
        """
        if self._appender is not None and self._appender.written.file:
            self._withdrawn.append(self.directory / self._appender.written.file)
        self._appender = None

    def store(self, *, sync: bool) -> None:
        appender = self._appender
        if appender is not None and appender.has_work(sync=sync):
            appender.write(sync=sync or len(appender.unsynced) > _SYNC_EVERY_BYTES, seal=True)
        while self._withdrawn:
            with suppress(OSError):  # then the points are merely there twice
                self._withdrawn.pop().unlink()
                self.directory.rmdir()
