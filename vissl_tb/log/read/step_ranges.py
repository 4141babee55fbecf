"""Remembers which bytes of a log hold which steps, so that one step can be read without a scan."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vissl_tb.log.format.entries import Points
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.timeline import Rewind, Timeline

LOWEST, HIGHEST = -(1 << 63), 1 << 63
_MOST_RANGES = 48
_KEPT_SMALL = 8  # the latest ones, where a resume looks


class StepRange(NamedTuple):
    """The records from the previous range's end up to `end`. Their surviving steps are `low` to `high`."""

    end: Position
    low: int
    high: int
    tags: int  # how many tags the log has by this range's end
    weight: int = 1  # how many ranges were joined into this one


@dataclass
class StepRanges:
    """A short list of ranges that covers the whole log. When it gets too long, old ranges are joined."""

    closed: list[StepRange] = field(default_factory=list)
    low: int = HIGHEST  # the steps of the open range, which follows the closed ones
    high: int = LOWEST

    def cover(self, step: int) -> None:
        """Widen the open range to include this step."""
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
        """End the open range at this position, and begin a new one."""
        ranges = self.closed
        if ranges and end <= ranges[-1].end:
            return
        ranges.append(StepRange(end, self.low, self.high, tags))
        self.low, self.high = HIGHEST, LOWEST
        if len(ranges) > _MOST_RANGES:
            at = min(
                range(len(ranges) - _KEPT_SMALL), key=lambda at: ranges[at].weight + ranges[at + 1].weight
            )
            first, second = ranges[at : at + 2]
            low, high = min(first.low, second.low), max(first.high, second.high)
            ranges[at : at + 2] = [
                StepRange(second.end, low, high, second.tags, first.weight + second.weight)
            ]

    def tags_before(self, position: Position) -> int:
        """Return how many tags had certainly appeared before this position."""
        return max((step_range.tags for step_range in self.closed if step_range.end <= position), default=0)

    def points_at(self, directory: Path, step: int) -> dict[str, float]:
        """Read the value of each tag that has a surviving point at `step`, in the closed ranges."""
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
        for step_range in self.closed:
            if step_range.low <= step <= step_range.high:
                yield start, step_range.end
            start = step_range.end
