"""Sums up each tag's points: how many there are, their extremes, and whether the latest ones are finite."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_DENSE_FRACTION = 0.9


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


class TagSummary(NamedTuple):
    """What the index keeps of a tag beside its latest point.

    Once points are superseded, `points` is an estimate, and the extremes may be those of superseded points.
    An extreme is exact again when a new point reaches it.
    """

    lowest: int
    highest: int
    points: int = 0
    attempt: int = 0  # the number of the last attempt that wrote it
    minimum: float = math.inf  # of the finite values
    maximum: float = -math.inf
    is_minimum_exact: bool = True
    is_maximum_exact: bool = True
    non_finite_run: int = 0  # how many of the latest points in a row are not finite
    has_been_finite: bool = False

    def with_points(self, steps: TagStats, values: Sequence[float], attempt: int) -> "TagSummary":
        """Return the summary after these further values, in order. `steps` counts a repeated step once."""
        finite, run = values, 0
        if not math.isfinite(sum(values)):
            finite = [value for value in values if math.isfinite(value)]
            run = next((at for at, it in enumerate(reversed(values)) if math.isfinite(it)), len(values))
        low, high = min(finite, default=math.inf), max(finite, default=-math.inf)
        replaces = steps.points < len(values) or (self.points > 0 and steps.lowest <= self.highest)
        return TagSummary(
            min(self.lowest, steps.lowest),
            max(self.highest, steps.highest),
            self.points + len(values),
            attempt,
            min(self.minimum, low),
            max(self.maximum, high),
            not replaces and (self.is_minimum_exact or low <= self.minimum),
            not replaces and (self.is_maximum_exact or high >= self.maximum),
            run if finite else run + self.non_finite_run,
            self.has_been_finite or bool(finite),
        )

    def after(self, earlier: "TagSummary") -> "TagSummary":
        """Return the summary of some earlier points together with these."""
        return self._replace(
            lowest=min(self.lowest, earlier.lowest),
            points=self.points + earlier.points,
            minimum=min(self.minimum, earlier.minimum),
            maximum=max(self.maximum, earlier.maximum),
            is_minimum_exact=False,
            is_maximum_exact=False,
            has_been_finite=self.has_been_finite or earlier.has_been_finite,
        )

    def rewound_to(self, step: int) -> "TagSummary | None":
        """Return the summary without the points from this step on, or None if no point is left."""
        if step > self.highest:
            return self
        if step <= self.lowest:
            return None
        kept = TagStats(self.lowest, self.highest, self.points).fraction_below(step)
        points = max(1, round(kept * self.points))
        return self._replace(
            highest=step - 1,
            points=points,
            is_minimum_exact=False,
            is_maximum_exact=False,
            non_finite_run=max(0, self.non_finite_run - (self.points - points)),
        )


def dense_tags(stats: Mapping[str, TagStats]) -> set[str]:
    """Return the tags that have about as many points as the most frequent one, such as the loss."""
    moving = {tag: it.points for tag, it in stats.items() if it.highest > it.lowest}
    most = max(moving.values(), default=0)
    return {tag for tag, points in moving.items() if points + 1 >= _DENSE_FRACTION * most}
