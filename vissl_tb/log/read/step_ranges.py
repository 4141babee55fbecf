"""Which part of a log holds which steps, so that one step can be read without a scan."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vissl_tb.log.format.entries import Points
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.read.timeline import Timeline

LOWEST, HIGHEST = -(1 << 63), 1 << 63
_MOST_SPANS = 48
_KEPT_SMALL = 8  # the latest ones, where a resume looks


class StepRange(NamedTuple):
    """From the span before up to `end`. Its surviving points are within the steps `low` to `high`."""

    end: Position
    low: int
    high: int
    tags: int  # how many the log has by its end
    weight: int = 1  # how many spans were joined into it


@dataclass
class StepRanges:
    closed: list[StepRange] = field(default_factory=list)
    low: int = HIGHEST  # of the points since the last one
    high: int = LOWEST

    def cover(self, step: int) -> None:
        if step < self.low:
            self.low = step
        if step > self.high:
            self.high = step

    def rewind(self, rewind: Rewind) -> None:
        """Note a rewind, so that `points_at` never returns what it has superseded."""
        if rewind.is_for_all_tags:
            last = rewind.step - 1
            self.closed = [it if it.high <= last else it._replace(high=last) for it in self.closed]
        highest = max((it.high for it in self.closed), default=LOWEST)
        if rewind.by_tag and rewind.lowest_step <= highest:
            # Other tags keep those steps. So the open range claims them too, and readers meet the rewind.
            self.cover(rewind.lowest_step)
            self.cover(highest)

    def close(self, end: Position, tags: int) -> None:
        spans = self.closed
        if spans and end <= spans[-1].end:
            return
        spans.append(StepRange(end, self.low, self.high, tags))
        self.low, self.high = HIGHEST, LOWEST
        if len(spans) > _MOST_SPANS:
            at = min(range(len(spans) - _KEPT_SMALL), key=lambda at: spans[at].weight + spans[at + 1].weight)
            first, second = spans[at : at + 2]
            low, high = min(first.low, second.low), max(first.high, second.high)
            spans[at : at + 2] = [StepRange(second.end, low, high, second.tags, first.weight + second.weight)]

    def tags_before(self, position: Position) -> int:
        return max((span.tags for span in self.closed if span.end <= position), default=0)

    def points_at(self, directory: Path, step: int) -> dict[str, float]:
        """The value of each tag that has a surviving point at `step`, in the closed spans."""
        found: dict[str, float] = {}
        for start, stop in self._holding(step):
            for change in Timeline().read(directory, start, stop):
                if isinstance(change, Rewind):
                    found = {tag: value for tag, value in found.items() if not change.supersedes(tag, step)}
                elif isinstance(change, Points) and change.step == step:
                    found.update(zip(change.tags, change.values, strict=True))
        return found

    def _holding(self, step: int) -> Iterator[tuple[Position, Position]]:
        start = BEGINNING
        for span in self.closed:
            if span.low <= step <= span.high:
                yield start, span.end
            start = span.end
