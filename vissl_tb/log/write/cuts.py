"""Shares the cuts of a resume among the folders of one process.

A folder with few points, such as `valid/`, cannot tell a resume from an evaluation. So it follows the cut of
a folder that was written beside it, and far more often.
"""

import os
import threading
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from weakref import WeakSet

from vissl_tb.common.worker import wake_all_workers
from vissl_tb.log.format.notes import Process
from vissl_tb.log.read.history import History
from vissl_tb.log.read.resume import Cut

_WAIT_FOR_LEADER_SEC = 0.3


class ResumingFolder:
    """One folder's place among those of its process. Any log's writer thread may read it."""

    def __init__(self, path: Path, process: Process, history: History) -> None:
        self._path, self._history = path, history
        self._opened_at = time.time()
        self._own_last_write = max(
            (attempt.last_write for attempt in history.attempts if attempt.process == process), default=0.0
        )
        self._cuts_seen = 0
        self._has_decided = threading.Event()
        self._thread = threading.get_ident()
        with _lock:
            _undecided.add(self)

    def publish(self, cut: Cut | None) -> None:
        """Tell the other folders of a cut, or that they need not wait for one."""
        with _lock:
            _undecided.discard(self)
            _cuts.extend([] if cut is None else [(self, cut)])
        self._has_decided.set()
        if cut is not None and _undecided:
            wake_all_workers()

    def new_cuts(self) -> Iterator[tuple[Cut, bool]]:
        """Yield the cuts of other folders since the last call, and whether this one is to follow each."""
        while self._cuts_seen < len(_cuts):
            other, cut = _cuts[self._cuts_seen]
            self._cuts_seen += 1
            is_current = self._own_last_write < other._opened_at
            if other is not self and is_current and self._ran_beside(other):
                yield cut, self._follows(other)

    def awaits_a_cut(self) -> bool:
        """Return whether a folder that this one follows may still find a cut."""
        return bool(self._undecided_leaders())

    def wait_for_leaders(self) -> None:
        """Wait a moment, since another folder's thread may not have got to its points yet."""
        for leader in self._undecided_leaders()[:1]:
            if leader._thread != self._thread:
                leader._has_decided.wait(_WAIT_FOR_LEADER_SEC)

    def _undecided_leaders(self) -> list["ResumingFolder"]:
        with _lock:
            folders = list(_undecided)
        return list(filter(self._follows, folders))

    def _follows(self, other: "ResumingFolder") -> bool:
        """Return whether the other folder leads: it may, and of those that may its path is the most alike."""
        with _lock:
            folders = {*_undecided, *(folder for folder, _ in _cuts)}
        rivals = (it for it in folders if it._path != other._path and self._may_follow(it))
        return self._may_follow(other) and all(self._likeness(it) < self._likeness(other) for it in rivals)

    def _likeness(self, other: "ResumingFolder") -> int:
        return len(os.path.commonprefix([self._path, other._path]))

    def _may_follow(self, other: "ResumingFolder") -> bool:
        """Return False for another trial, which has its own checkpoints: the same tags, or a distant path."""
        pairs = zip(self._path.parts, other._path.parts, strict=False)
        if sum(own != others for own, others in pairs) > 1:
            return False
        is_rarer = 0 < 2 * self._most_points <= other._most_points
        return (
            is_rarer
            and self._ran_beside(other)
            and other._history.dense.keys().isdisjoint(self._history.tags)
        )

    def _ran_beside(self, other: "ResumingFolder") -> bool:
        own, others = self._history.tags.values(), other._history.dense.values()
        return any(tag.overlaps(dense) for tag in own for dense in others)

    @cached_property
    def _most_points(self) -> int:
        return max((tag.points for tag in self._history.tags.values()), default=0)


_lock = threading.Lock()
_undecided: "WeakSet[ResumingFolder]" = WeakSet()
_cuts: list[tuple[ResumingFolder, Cut]] = []


def _forget_parents_folders() -> None:
    global _lock
    _lock = threading.Lock()
    _undecided.clear()
    _cuts.clear()


os.register_at_fork(after_in_child=_forget_parents_folders)
