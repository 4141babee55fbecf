"""Sums up each tag's points, and remembers which bytes of a log hold which steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import sub
from pathlib import Path
from typing import NamedTuple

from vissl_tb.common.records import INT64_LIMIT
from vissl_tb.log.format.entries import Column, Points
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.timeline import Rewind, Timeline

_DENSE_FRACTION = 0.9
LOWEST, HIGHEST = -INT64_LIMIT, INT64_LIMIT
_MOST_RANGES = 48
_KEPT_SMALL = 8  # the latest ones, where a resume looks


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
