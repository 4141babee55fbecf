"""Counts each tag's points, which is what tells the tags of a training loop from the rarer ones."""

from collections.abc import Mapping
from typing import NamedTuple

_DENSE_FRACTION = 0.9


class TagCount(NamedTuple):
    """What the index keeps of a tag beside its latest point. After a rewind, `points` is an estimate."""

    lowest: int
    points: int
    attempt: int  # the number of the last attempt that wrote it


class TagStats(NamedTuple):
    """How many points a tag has, and between which steps."""

    lowest: int
    highest: int
    points: int

    @property
    def stride(self) -> float:
        """Return the mean distance between two points. It is below 1 if steps are repeated."""
        return (self.highest - self.lowest) / (self.points - 1) if self.points > 1 else 1.0

    def fraction_below(self, step: int) -> float:
        """Estimate which fraction of the points lies below this step."""
        if step <= self.lowest or step > self.highest:
            return float(step > self.highest)
        points_below = (step - 1 - self.lowest) // self.stride + 1
        return min(1.0, points_below / self.points)


def dense_tags(stats: Mapping[str, TagStats]) -> set[str]:
    """Return the tags that have about as many points as the most frequent one, such as the loss."""
    moving = {tag: it.points for tag, it in stats.items() if it.highest > it.lowest}
    most = max(moving.values(), default=0)
    return {tag for tag, points in moving.items() if points + 1 >= _DENSE_FRACTION * most}
