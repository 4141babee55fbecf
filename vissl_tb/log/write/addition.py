"""One event on its way into a run, while it is not yet decided where it goes."""

from collections.abc import Container
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import OnRepeat
from vissl_tb.log.format.entries import Points
from vissl_tb.log.format.events import framed
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.scalars import layout_of


class Addition(NamedTuple):
    """Some `points`, and their `event` unless they are plain scalars."""

    points: Points
    on_repeat: OnRepeat
    event: Event | None = None

    def encode(self) -> bytes:
        if self.event is not None:
            return framed(self.event)
        step, wall_time, tags, values, _ = self.points
        return frame(layout_of(tags).encode(step, wall_time, values))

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
