"""Decides what a tag's first point in an attempt does to that tag's older points at the same or later steps.

TensorBoard's default server always hides them. That is right after a resume, but a validation at step 0 or
a counter that restarts would wipe a whole curve. Such points go to a sub-run.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vissl_tb.log.format.entries import HPARAMS_PREFIX, Points
from vissl_tb.log.read.history import History
from vissl_tb.log.read.overview import LogOverview


class Placement(NamedTuple):
    """Which tags to rewind before some points are written, and which of the points to set aside."""

    rewinds: dict[str, int]
    aside: set[str]


class FirstPointRule:
    """Judges each tag's points until one of them goes into the run.

    `may_rewind` is given a tag and its highest step, and says whether the rule applies to it. With
    `has_started_over`, the old points are archived, so nothing is set aside. A tag's points from its step in
    `gap_steps` on may be from after the checkpoint, so they need no sparing.
    """

    def __init__(
        self,
        history: History,
        may_rewind: Callable[[str, int], bool],
        *,
        has_started_over: bool = False,
        gap_steps: Mapping[str, int] | None = None,
    ) -> None:
        self.settled: set[str] = set()  # tags that need no more judging
        self._stats = history.stats
        self._may_rewind = may_rewind
        self._has_started_over = has_started_over
        self._gap_steps = gap_steps or {}
        self._points_aside = Counter[str]()

    def place(self, points: Points, overview: LogOverview) -> Placement:
        placement, step = Placement({}, set()), points.step
        for tag in points.tags:
            if tag in self.settled:
                continue
            highest = overview.highest(tag)
            if highest is not None and step <= highest and not is_stepless(tag, points, highest):
                if self._would_wipe(tag, step, highest):
                    placement.aside.add(tag)
                    self._points_aside[tag] += 1
                    continue
                if self._may_rewind(tag, highest):
                    placement.rewinds[tag] = step
            self.settled.add(tag)
        return placement

    def _would_wipe(self, tag: str, step: int, highest: int) -> bool:
        """Return whether a point at this step would hide most of the tag's curve."""
        stats = self._stats.get(tag)
        if self._has_started_over or stats is None or highest < stats.lowest:
            return False
        if step == 0 < highest:
            return True
        if not self._may_rewind(tag, highest):
            return False
        if (
            self._points_aside[tag] > 1
        ):  # a counter that has restarted stays aside until it passes its old end
            return True
        covered_below = min(highest + 1, self._gap_steps.get(tag, highest + 1))
        return 2 * stats.fraction_below(step + 1) < stats.fraction_below(covered_below)


def is_stepless(tag: str, points: Points, highest: int) -> bool:
    """Return whether this is a text or the like that has no real step, and so says nothing about a resume."""
    return tag.startswith(HPARAMS_PREFIX) or (not points.scalar and points.step == highest == 0)
