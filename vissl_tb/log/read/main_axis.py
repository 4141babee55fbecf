"""Turns a `start_step`, which counts along a log's main axis, into a rewind of each tag on its own axis.

Most logs have one axis, and get `Rewind(start_step)` with nothing read. A tag has another axis if its steps
are far below the main axis's, as epochs are, or above them, as samples are.
"""

import math
from collections.abc import Collection
from functools import cached_property

from vissl_tb.log.format.entries import HPARAMS_PREFIX
from vissl_tb.log.read.history import AbandonedPart, History
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.read.tag_stats import TagStats


class MainAxis:
    """The axis of a main run on which `start_step` lies. Its sub-runs are rewound by it too."""

    def __init__(self, history: History, start_step: int) -> None:
        self.start_step = start_step
        self._history = history
        self._tag = _main_tag(history, start_step) if start_step else None

    def rewind_of(self, history: History, all_tags: Collection[str]) -> Rewind:
        """Return the rewind for the main run or a sub-run, given its history and all of its tags."""
        candidates = {
            tag: stats
            for tag, stats in history.stats.items()
            if tag not in history.main_axis_tags and (self._is_slower(stats) or self._is_faster(stats))
        }
        if not candidates:
            return Rewind(self.start_step)
        part = self._abandoned
        if history is not self._history:
            part = history.abandoned_by_time(part.since)
        own_steps = history.rewind_steps(part, candidates)
        slower = {tag: step for tag, step in own_steps.items() if 2 * step < self.start_step}
        faster = {tag for tag, stats in candidates.items() if self._was_ahead(tag, stats, part)}
        if not faster:
            return Rewind(self.start_step, slower)
        spared = faster | {tag for tag in all_tags if tag.startswith(HPARAMS_PREFIX)}
        by_tag = {tag: self.start_step for tag in all_tags if tag not in spared}
        return Rewind(by_tag=by_tag | slower | {tag: own_steps[tag] for tag in faster & own_steps.keys()})

    def is_another_axis(self, highest: int) -> bool:
        """Return whether a tag that ends at this step after the rewind counts something else."""
        return self._tag is not None and (highest >= self.start_step or 2 * highest < self.start_step)

    @cached_property
    def _abandoned(self) -> AbandonedPart:
        assert self._tag is not None
        return self._history.abandoned_by_steps({self._tag: self.start_step})

    def _is_slower(self, stats: TagStats) -> bool:
        """One point alone proves nothing: it may be a late result for an early step."""
        if self._tag is None or stats.points < 2:
            return False
        return 2 * stats.highest < self._history.stats[self._tag].highest

    def _is_faster(self, stats: TagStats) -> bool:
        if self._tag is None or stats.highest < self.start_step:
            return False
        main = self._history.stats[self._tag]
        return stats.highest > main.highest + 2 * main.stride

    def _was_ahead(self, tag: str, stats: TagStats, part: AbandonedPart) -> bool:
        """Return whether the tag had passed `start_step` before the main axis did."""
        if not self._is_faster(stats):
            return False
        first = part.gap_steps.get(tag, part.first_steps.get(tag))
        if first is None or stats.points == 1:
            return stats.lowest < self.start_step or stats.highest > 2 * self.start_step
        return first - stats.stride >= self.start_step or stats.lowest > 2 * self.start_step


def _main_tag(history: History, start_step: int) -> str | None:
    """Pick the tag that stands for the main axis: one of `on_step`, or a dense one that fits the step."""
    stats = history.stats
    if known := [tag for tag in stats if tag in history.main_axis_tags]:
        return max(known, key=lambda tag: stats[tag].points)
    counting = [tag for tag in stats if tag in history.dense and stats[tag].stride >= 1]

    def misfit(tag: str) -> float:
        return abs(math.log((max(stats[tag].highest, 0) + stats[tag].stride) / start_step))

    return min(counting, key=misfit, default=None)
