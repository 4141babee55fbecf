"""Infers where a script has resumed, when it does not say so. `docs/unchanged-scripts.md` has the rule.

The tags that the old log has most often, such as the loss, are its *dense* tags. Once each of them has been
logged again, their steps show where in the old log the script went back to. Until then, points that would
hide older ones are held.
"""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet

from vissl_tb.common.worker import wake_all_workers
from vissl_tb.log.format.entries import Points
from vissl_tb.log.format.notes import Process
from vissl_tb.log.format.scalars import to_float32
from vissl_tb.log.read.history import History
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.write.addition import Addition
from vissl_tb.log.write.first_points import is_stepless

_MOST_HELD_BYTES = 8 << 20
_MOST_LEADERS = 3
_PATIENCE_POINTS = 3  # of one dense tag, after which the missing ones are not waited for
_WAIT_FOR_LEADER_SEC = 0.3


class Held(NamedTuple):
    """An addition from before the verdict. If it hides nothing, it `is_written` to the run already."""

    addition: Addition
    is_written: bool


@dataclass
class Verdict:
    """What an attempt's first points have shown."""

    start_step: int | None = None  # None if the attempt has not resumed the training loop
    rewinds: dict[str, int] = field(default_factory=dict)
    has_started_over: bool = False
    gap_steps: dict[str, int] = field(default_factory=dict)  # see `AbandonedPart`
    # From when each earlier process's work is abandoned. None if other folders cannot go by this verdict.
    abandoned_since: Mapping[Process, float] | None = None


class RewindInference:
    """Collects one folder's first points until they give a `Verdict`.

    A process's folders resume together. One with few points, such as `valid/`, cannot tell a resume from
    an evaluation, so it follows a denser one: its *leader*. Each inference belongs to its log's writer
    thread. Other threads read `history` and `verdict`, and add to `_leaders`.
    """

    def __init__(self, history: History, progress_tag: str | None) -> None:
        self.history = history
        self.held: list[Held] = []
        self.verdict: Verdict | None = None
        self._progress_tag = progress_tag
        self._first_steps: dict[str, int] = {}  # of the dense tags
        self._first_scalar_step: int | None = None
        self._point_counts = Counter[str]()
        self._held_tags: set[str] = set()
        self._held_bytes = 0
        self._has_passed_old_end = False
        self._has_ended = threading.Event()
        self._thread = threading.get_ident()
        self._leaders: list[RewindInference] = []  # the densest first; replaced under `_lock`
        with _lock:
            for other in _inferences:
                self._consider_leader(other)
                other._consider_leader(self)
            _inferences.add(self)

    def hold(self, addition: Addition, overview: LogOverview) -> tuple[Addition | None, Addition | None]:
        """Take in an addition. Return the part that must wait, and the part that can be written now."""
        points = addition.points
        self._held_tags.update(
            tag
            for tag, value in zip(points.tags, points.values, strict=True)
            if _would_hide(tag, value, points, overview)
        )
        if points.scalar and self._first_scalar_step is None:
            self._first_scalar_step = points.step
        for tag in self.history.dense.intersection(points.tags):
            self._note_dense_point(tag, points.step)
        waiting, harmless = addition.split(self._held_tags)
        self.held += [Held(part, part is harmless) for part in (waiting, harmless) if part is not None]
        self._held_bytes += 1000 + (addition.event.ByteSize() if addition.event else 0)
        return waiting, harmless

    def decide(self, *, is_closing: bool = False) -> Verdict | None:
        """Return the verdict if there is one by now. At the close there is none for an evaluation."""
        leaders, is_full = self._leaders, self._held_bytes > _MOST_HELD_BYTES
        if is_closing and leaders and leaders[0]._thread != self._thread:
            leaders[0]._has_ended.wait(_WAIT_FOR_LEADER_SEC)  # its thread may not have got to its points yet
        verdict = self._follow(leaders)
        if verdict is None and not self._must_wait_for(leaders):
            verdict = self._own_verdict(is_closing or is_full)
        if verdict is not None:
            self.verdict = verdict
            self._has_ended.set()
            if len(_inferences) > 1:
                wake_all_workers()
        elif is_full:  # it is an evaluation so far, so these stay aside for good
            self.held, self._held_bytes = [], 0
        return verdict

    def close(self) -> None:
        """Stop leading other folders."""
        self._has_ended.set()
        with _lock:
            _inferences.discard(self)

    def _note_dense_point(self, tag: str, step: int) -> None:
        stats, first = self.history.stats[tag], self._first_steps.setdefault(tag, step)
        self._point_counts[tag] += 1
        self._has_passed_old_end |= step > stats.highest
        # Some scripts validate at step 0 before they load the checkpoint. Then the next step is a jump.
        if self._point_counts[tag] == 2 and first <= stats.lowest and step > stats.lowest + 2 * stats.stride:
            self._first_steps[tag] = step

    def _consider_leader(self, other: "RewindInference") -> None:
        """Take another folder for a leader if it was written along with this one, and is not much sparser."""
        points = other.history.most_points
        needed = self._leaders[-1].history.most_points if len(self._leaders) == _MOST_LEADERS else 0
        is_dense_enough = points > needed and 2 * points >= self.history.most_points
        if self.verdict is None and is_dense_enough and self.history.ran_beside(other.history):
            leaders = sorted([*self._leaders, other], key=lambda it: -it.history.most_points)
            self._leaders = leaders[:_MOST_LEADERS]

    def _must_wait_for(self, leaders: list["RewindInference"]) -> bool:
        if self._has_passed_old_end:  # no evaluation of old checkpoints gets that far
            return False
        return any(
            it.verdict is None and it.history.most_points > 2 * self.history.most_points for it in leaders
        )

    def _follow(self, leaders: list["RewindInference"]) -> Verdict | None:
        for leader in leaders:
            if leader.verdict is not None and leader.verdict.abandoned_since is not None:
                part = self.history.abandoned_by_time(leader.verdict.abandoned_since)
                rewinds = self.history.rewind_steps(part)
                ends = [stats.highest + 1 for stats in self.history.stats.values()]
                return Verdict(min(rewinds.values(), default=max(ends, default=0)), rewinds)
        return None

    def _own_verdict(self, cannot_wait: bool) -> Verdict | None:
        first_steps, dense = self._first_steps, self.history.dense
        if not dense:
            return None if self._first_scalar_step is None else Verdict(self._first_scalar_step)
        is_overdue = max(self._point_counts.values(), default=0) >= _PATIENCE_POINTS
        if len(first_steps) < len(dense):
            # If the script logs other tags than it did, each tag's first point decides for that tag alone.
            gives_up = is_overdue or (cannot_wait and self._has_passed_old_end)
            return Verdict(self._main_step(first_steps)) if gives_up else None
        kept = {tag: self.history.stats[tag].fraction_below(step) for tag, step in first_steps.items()}
        if any(kept.values()):
            return self._verdict_by_place(kept)
        if is_overdue or min(self._point_counts.values()) > 1:  # one point could be a validation at step 0
            return Verdict(self._main_step(first_steps), has_started_over=True)
        return None

    def _verdict_by_place(self, kept: Mapping[str, float]) -> Verdict:
        """Find the abandoned part. `kept` is the fraction of each dense tag's points below its new start."""
        # A counter that restarts in each attempt goes back much further than the others, and has no say.
        clocks = {tag: self._first_steps[tag] for tag in kept if 2 * kept[tag] >= max(kept.values())}
        part = self.history.abandoned_by_steps(clocks)
        rewinds = self.history.rewind_steps(part)
        rewinds.update({tag: step for tag, step in clocks.items() if step <= self.history.stats[tag].highest})
        return Verdict(self._main_step(clocks), rewinds, gap_steps=part.gap_steps, abandoned_since=part.since)

    def _main_step(self, first_steps: Mapping[str, int]) -> int:
        return first_steps.get(self._progress_tag or "", max(first_steps.values()))


def _would_hide(tag: str, value: float, points: Points, overview: LogOverview) -> bool:
    """Return whether a point would take the place of an older one."""
    highest = overview.highest(tag)
    if highest is None or points.step > highest or is_stepless(tag, points, highest):
        return False
    latest = overview.latest[tag]
    return latest is None or (latest[0], to_float32(latest[1])) != (points.step, to_float32(value))


_lock = threading.Lock()
_inferences: "WeakSet[RewindInference]" = WeakSet()


def _forget_parents_inferences() -> None:
    global _lock
    _lock = threading.Lock()
    _inferences.clear()


os.register_at_fork(after_in_child=_forget_parents_inferences)
