"""Drops points that repeat a tag's step, and warns of steps that go backwards."""

import math
from contextlib import suppress
from pathlib import Path

from vissl_tb.common.records import OnRepeat
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.entries import HPARAMS_PREFIX, Points
from vissl_tb.log.format.scalars import to_float32
from vissl_tb.log.read.overview import LogOverview


class RepeatFilter:
    """Checks points at or below the log's highest step."""

    def __init__(
        self, directory: Path, overview: LogOverview, start_step: int | None, reporter: WarningReporter
    ) -> None:
        self._directory = directory
        self._start_step = start_step
        self._reporter = reporter
        self._before_start: dict[str, float] | None = None
        self._early_tags: set[str] = set()  # that this attempt has written below its start
        self.top = -math.inf  # no tag has a point after this step, so later steps need no check
        self.note_rewind(overview, None)

    def note_rewind(self, overview: LogOverview, start_step: int | None) -> None:
        """Take in a rewind that the `overview` has applied. The real start may differ from the named one."""
        if self._start_step is not None and start_step is not None:
            self._start_step, self._before_start = start_step, None
        steps = [point[0] for point in overview.latest.values() if point]
        self.top = max([*steps, -math.inf if self._start_step is None else self._start_step - 1])

    def fresh(self, points: Points, overview: LogOverview, on_repeat: OnRepeat) -> list[dict[str, float]]:
        """Return the points to write, as one dict for each event. A tag that comes twice needs two events.

        An equal value at a tag's latest step is always dropped. So is any repeat of what an earlier attempt
        logged below the start. Otherwise `on_repeat` decides.
        """
        step, is_early = points.step, self._start_step is not None and points.step < self._start_step
        events: list[dict[str, float]] = [{}]
        newest: dict[str, float] = {}
        for tag, value in zip(points.tags, points.values, strict=True):
            earlier = newest[tag] if tag in newest else self._value_if_latest(tag, step, overview)
            if earlier is not None and _same(earlier, value, points):
                continue
            is_inherited = (is_early and tag not in self._early_tags) or tag.startswith(HPARAMS_PREFIX)
            if earlier is not None and (is_inherited or on_repeat == "keep_first"):
                continue
            if tag in events[-1]:
                events.append({})
            newest[tag] = events[-1][tag] = value
            if is_early:
                self._early_tags.add(tag)
        self.top = max(self.top, step)
        if step < self.top and (points.scalar or step != 0):  # text with no step of its own lands on 0
            self._warn_if_backwards(newest, step, overview)
        return events if newest else []

    def replaced_by(self, points: Points, overview: LogOverview) -> list[str]:
        """Return the tags whose last point is this attempt's, is at this step, and has another value."""
        is_early = self._start_step is not None and points.step < self._start_step
        return [
            tag
            for tag, value in zip(points.tags, points.values, strict=True)
            if (latest := overview.latest.get(tag)) and latest[0] == points.step == overview.highest(tag)
            if not _same(latest[1], value, points) and (tag in self._early_tags or not is_early)
        ]

    def _value_if_latest(self, tag: str, step: int, overview: LogOverview) -> float | None:
        """Return the tag's value at `step` if that is its latest point, and otherwise None."""
        if tag not in overview.latest:
            return None
        latest = overview.latest[tag]
        if latest is not None:
            return latest[1] if latest[0] == step else None
        # The rewind took this tag's newest point. Frameworks that evaluate on resuming log the
        # checkpoint's own step again, and only the event file can tell whether that is a repeat.
        if self._start_step is None or step != self._start_step - 1:
            return None
        if self._before_start is None:
            self._before_start = {}
            with suppress(OSError):
                self._before_start = overview.step_ranges.points_at(self._directory, step)
        return self._before_start.get(tag)

    def _warn_if_backwards(self, fresh: dict[str, float], step: int, overview: LogOverview) -> None:
        for tag in fresh:
            if (latest := overview.latest.get(tag)) and latest[0] > step:
                self._reporter.warn(
                    "backwards",
                    f"{tag!r} was logged at step {step} after step {latest[0]}, so TensorBoard may hide its "
                    f"later points. For steps in any order, set ORDERED to false. Otherwise give each "
                    "counter a tag of its own.",
                )


def _same(earlier: float, value: float, points: Points) -> bool:
    if points.scalar:
        earlier, value = to_float32(earlier), to_float32(value)
    return earlier == value or (math.isnan(earlier) and math.isnan(value))
