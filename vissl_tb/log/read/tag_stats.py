"""Sums up each tag's points, and finds the tags that a training loop logs most often."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from operator import sub
from typing import NamedTuple

from vissl_tb.log.format.entries import Column

_DENSE_FRACTION = 0.9


class StepSpread(NamedTuple):
    """Describes the steps of some points."""

    lowest: int
    highest: int
    distinct: int
    longest_stride: int

    @classmethod
    def of(cls, steps: Sequence[int]) -> "StepSpread":
        return cls(min(steps), max(steps), len(set(steps)), max(map(sub, steps[1:], steps), default=0))


class TagSummary(NamedTuple):
    """What the index keeps of a tag beside its latest point.

    Once points are superseded, `points` is an estimate, `highest` and `last_time` are upper limits, and the
    extremes may be those of superseded points. An extreme is exact again when a new point reaches it.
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
    first_time: float = 0.0  # its lifetime, in wall time
    last_time: float = math.inf
    longest_stride: int = 0  # between two points of one attempt
    is_on_clock: bool = False  # each point's step was the clock
    first_step: int = 0  # in the last attempt that wrote it
    first_write: float = 0.0  # when that step was logged
    minimum_step: int | None = None
    maximum_step: int | None = None

    @classmethod
    def before(cls, column: Column) -> "TagSummary":
        """Make the summary of a tag that is about to get these points as its first."""
        return cls(column.steps[0], column.steps[0], first_time=column.wall_times[0], is_on_clock=True)

    @property
    def stride(self) -> float:
        """Return the mean distance between two points. It is below 1 if steps are repeated."""
        return (self.highest - self.lowest) / (self.points - 1) if self.points > 1 else 1.0

    @property
    def usual_stride(self) -> int:
        """Return a distance that two of its points in a row are seldom further apart than."""
        return self.longest_stride or max(1, math.ceil(self.stride))

    def overlaps(self, other: "TagSummary") -> bool:
        """Return whether the two tags were logged during the same time."""
        return self.first_time <= other.last_time and other.first_time <= self.last_time

    def with_points(self, column: Column, steps: StepSpread, attempt: int, is_on_clock: bool) -> "TagSummary":
        """Return the summary after these further points, in order."""
        finite = values = column.values
        run = 0
        if not math.isfinite(sum(values)):
            finite = [value for value in values if math.isfinite(value)]
            run = next((at for at, it in enumerate(reversed(values)) if math.isfinite(it)), len(values))
        low, high = min(finite, default=math.inf), max(finite, default=-math.inf)
        replaces = steps.distinct < len(values) or (self.points > 0 and steps.lowest <= self.highest)
        goes_on = attempt == self.attempt and self.first_step <= self.highest
        return TagSummary(
            min(self.lowest, steps.lowest),
            max(self.highest, steps.highest),
            self.points + len(values),
            attempt,
            min(self.minimum, low),
            max(self.maximum, high),
            not replaces and (self.is_minimum_exact or low < self.minimum),
            not replaces and (self.is_maximum_exact or high > self.maximum),
            run if finite else run + self.non_finite_run,
            self.has_been_finite or bool(finite),
            min(self.first_time, column.wall_times[0]),  # another host's clock may be behind
            max(column.wall_times[-1], 0.0 if self.last_time == math.inf else self.last_time),
            max(self.longest_stride, steps.longest_stride, column.steps[0] - self.highest if goes_on else 0),
            self.is_on_clock and is_on_clock,
            self.first_step if goes_on else column.steps[0],
            self.first_write if goes_on else column.wall_times[0],
            column.steps[values.index(low)] if low < self.minimum else self.minimum_step,
            column.steps[values.index(high)] if high > self.maximum else self.maximum_step,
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
            first_time=earlier.first_time,
            is_on_clock=False,
        )

    def rewound_to(self, step: int) -> "TagSummary | None":
        """Return the summary without the points from this step on, or None if no point is left."""
        if step > self.highest:
            return self
        if step <= self.lowest:
            return None
        points = min(self.points, int((step - 1 - self.lowest) // self.stride) + 1)
        return self._replace(
            highest=step - 1,
            points=points,
            is_minimum_exact=self.is_minimum_exact
            and self.minimum_step is not None
            and self.minimum_step < step,
            is_maximum_exact=self.is_maximum_exact
            and self.maximum_step is not None
            and self.maximum_step < step,
            non_finite_run=max(0, self.non_finite_run - (self.points - points)),
        )


def dense_tags(
    tags: Mapping[str, TagSummary], are_comparable: Callable[[str, str], bool] = lambda tag, other: True
) -> list[str]:
    """Return the tags that have about as many points as any that was logged beside them, such as the loss.

    So each phase of a script, such as pretraining and then finetuning, has dense tags of its own.
    """
    moving = {tag: summary for tag, summary in tags.items() if summary.highest > summary.lowest}
    densest_first = sorted(moving, key=lambda tag: -moving[tag].points)

    def is_dense(tag: str) -> bool:
        least = (moving[tag].points + 1) / _DENSE_FRACTION
        denser = takewhile(lambda other: moving[other].points > least, densest_first)
        return not any(moving[tag].overlaps(moving[other]) and are_comparable(tag, other) for other in denser)

    return list(filter(is_dense, moving))


def progress_tag(tags: Mapping[str, TagSummary]) -> str | None:
    """Return the tag whose steps best show how far a script has come: a dense one of its latest phase.

    Of those, it takes one that counts steps, rather than samples or repeats of an epoch.
    """
    dense = dense_tags(tags)
    phase_began = max((tags[tag].first_time for tag in dense), default=0.0)
    latest = [tag for tag in dense if tags[tag].last_time >= phase_began]
    if not latest:
        return max(tags, key=lambda tag: tags[tag].highest, default=None)
    return min(latest, key=lambda tag: (tags[tag].stride < 1, round(tags[tag].stride)))
