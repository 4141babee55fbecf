"""Holds an attempt's first points until the planner can say what they abandon.

A point above its tag's last step goes into the run at once. One that would hide others waits in `aside-N`.
The methods yield what the run must do, in order: apply a `Plan`, or append an `Addition`.

A folder with few points, such as `valid/`, cannot tell a resume from an evaluation. So it follows the cut of
a folder that its process has written beside it, and far more often.
"""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import OnRepeat
from vissl_tb.common.worker import wake_all_workers
from vissl_tb.log.format.entries import ALERTS_TAG, Points
from vissl_tb.log.format.events import framed
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import Process, StartNote
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.read.history import History
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING
from vissl_tb.log.read.resume import AtPoints, AtStep, Cut, Plan, is_stepless, plan_resume
from vissl_tb.log.read.tags import LOWEST
from vissl_tb.log.read.timeline import NEVER
from vissl_tb.log.write.appender import Appender

_SYNC_EVERY_BYTES = 1 << 20
_WAIT_FOR_LEADER_SEC = 0.3
_MOST_HELD_BYTES = 8 << 20
_MOST_STEPS = 128  # of a tag, which the planner is shown


class Addition(NamedTuple):
    """Some `points` on their way into a run, and their `event` unless they are plain scalars."""

    points: Points
    on_repeat: OnRepeat
    event: Event | None = None

    def encode(self) -> bytes:
        if self.event is not None:
            return framed(self.event)
        points = self.points
        return frame(layout_of(points.tags).encode(points.step, points.wall_time, points.values))

    def split(self, tags: Container[str]) -> tuple["Addition | None", "Addition | None"]:
        """Return the part that has these tags, and the rest. A finished event stays whole, in the first."""
        pairs = list(zip(self.points.tags, self.points.values, strict=True))
        chosen = [pair for pair in pairs if pair[0] in tags]
        if not chosen:
            return None, self
        if len(chosen) == len(pairs) or self.event is not None:
            return self, None
        return self._with(chosen), self._with([pair for pair in pairs if pair[0] not in tags])

    def _with(self, pairs: list[tuple[str, float]]) -> "Addition":
        tags, values = zip(*pairs, strict=True)
        return self._replace(points=self.points._replace(tags=tags, values=values))


class AsideRun:
    """The sub-run `aside-N`, for points that would hide others if they went into the run itself.

    Its folder is made at the first write, and no resume ever rewinds it. Points that wait for a decision are
    written here too, so that a kill cannot lose them. `withdraw` takes them back.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._appender: Appender | None = None
        self._withdrawn: list[Path] = []

    def add(self, record: bytes) -> None:
        if self._appender is None:
            self._appender = Appender(self.directory, BEGINNING, is_write_once=False)
        self._appender.unsynced += record

    def withdraw(self) -> None:
        """Take back all that was added.

        The next `store` deletes its file, so store the points' new home first.
        """
        if self._appender is not None and self._appender.written.file:
            self._withdrawn.append(self.directory / self._appender.written.file)
        self._appender = None

    def store(self, *, sync: bool) -> None:
        appender = self._appender
        if appender is not None and appender.has_work(sync=sync):
            appender.write(sync=sync or len(appender.unsynced) > _SYNC_EVERY_BYTES, seal=True)
        while self._withdrawn:
            with suppress(OSError):  # then the points are merely there twice
                self._withdrawn.pop().unlink()
                self.directory.rmdir()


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


Actions = Iterator[Plan | Addition]


class _Held(NamedTuple):
    """An addition whose tags have no plan yet. If it hides nothing, it `is_written` to the run already."""

    addition: Addition
    is_written: bool


class Gate:
    """Decides on each tag's points until one of them is in the run for good. Then the tag is `settled`.

    `protect` takes from a plan what belongs to living siblings. A sub-run is given the gate of its `main`
    run, whose named start it follows. Only the event log's thread uses this.
    """

    def __init__(
        self,
        history: History,
        overview: Callable[[], LogOverview],
        start: StartNote,
        origin: Path,
        aside: Path,
        protect: Callable[[Plan, set[str]], set[str]],
        main: "Gate | None" = None,
    ) -> None:
        self.history = history
        self.settled: set[str] = set()
        self.named_step = start.named_step  # None once it has been planned
        self.named_plan: Plan | None = None
        self.first_clock: int | None = None
        self.has_other_hparams = False
        self.aside_tags = Counter[str]()  # how many points of each have gone aside for good
        self._overview, self._protect, self._main = overview, protect, main
        self._folder_of = partial(ResumingFolder, origin, start.process)
        self._aside, self._waiting = AsideRun(aside), AsideRun(aside)
        self._folder = self._folder_of(history) if start.named_step is None else None
        self._new: defaultdict[str, list[int]] = defaultdict(list)
        self._held: list[_Held] = []
        self._held_bytes = 0
        self._has_news = True
        self._planned: set[str] = set()
        self._replaceable: dict[str, int] = {}
        self._hint: Cut | None = None  # another folder's cut, which this one does not follow
        self._own_tags: set[str] = set()  # those that this process had settled with an earlier writer

    @property
    def aside_directory(self) -> Path:
        return self._aside.directory

    @property
    def has_waiting_points(self) -> bool:
        return not all(held.is_written for held in self._held)

    def reopen(self, history: Callable[[], History]) -> None:
        """Go on for the process's next writer, which may start over as well as go on."""
        if not self.has_waiting_points:
            self._own_tags |= self.settled | self._new.keys()
            self._replaceable = {
                tag: it for tag, it in self._replaceable.items() if tag not in self._own_tags
            }
            self._planned -= self._own_tags
            self.history, self.settled, self._held, self._held_bytes = history(), set(), [], 0
            self._new.clear()
            if self._own_tags or self._folder is None:
                self._folder = self._folder_of(self.history)

    def add(self, addition: Addition) -> Actions:
        points = addition.points
        unplanned = {tag for tag in points.tags if self._needs_plan(tag, points)}
        undecided, decided = addition.split(unplanned)
        if undecided is not None:
            yield from self._hold(undecided)
            yield from self.poll()
        if decided is not None:
            yield from self._place(decided)

    def poll(self, *, is_final: bool = False) -> Actions:
        """Act on a plan if there is one by now. Another folder may have brought it."""
        is_full = self._held_bytes > _MOST_HELD_BYTES
        if self.named_step is not None:
            if plan := self._plan_named_start(self.named_step, is_final or is_full):
                self.named_step, self.named_plan = None, plan
                plan.tags |= self._new.keys()
                yield from self._apply(plan)
        elif self._folder is not None:
            yield from self._poll_inferred(self._folder, is_final or is_full)
        if is_full and self._held:  # it is an evaluation so far, so these stay aside for good
            for addition in (held.addition for held in self._held if not held.is_written):
                self._set_aside(addition)
            self._waiting.withdraw()
            self._held, self._held_bytes = [], 0
            self._planned.update(self._new)
            self._new.clear()

    def store(self, *, sync: bool) -> None:
        self._aside.store(sync=sync)
        self._waiting.store(sync=sync)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.publish(None)

    def _needs_plan(self, tag: str, points: Points) -> bool:
        if tag in self.settled or tag in self._planned or tag == ALERTS_TAG or is_stepless(tag, points):
            return False
        if tag in self._own_tags and tag not in self._new and self._is_above(tag, points.step):
            return False
        # A named start is decided by any tag's points, and so is the start of a log with no curve yet.
        is_first = (
            not (self._planned or self._own_tags or self.history.dense or self.named_plan) and points.scalar
        )
        return tag in self.history.tags or self.named_step is not None or is_first

    def _is_above(self, tag: str, step: int) -> bool:
        highest = self._overview().highest(tag)
        return highest is None or step > highest

    def _hold(self, addition: Addition) -> Actions:
        points, self._has_news = addition.points, True
        for tag in points.tags:
            if len(self._new[tag]) < _MOST_STEPS:
                self._new[tag].append(points.step)
        self._held_bytes += (
            200 + 100 * len(points.tags) + (addition.event.ByteSize() if addition.event else 0)
        )
        # A second value at a tag's last step hides no other step, unless a named start is about to.
        reach = points.step + (self.named_step is None)
        hiding = {tag for tag in points.tags if not self._is_above(tag, reach)}
        if explained := {
            tag: points.step
            for tag in points.tags
            if points.step >= self._replaceable.get(tag, NEVER) and len(self._new[tag]) == 1
        }:
            yield Plan(explained)
        waiting, harmless = addition.split(hiding - explained.keys())
        if waiting is not None:
            self._waiting.add(waiting.encode())
            self._held.append(_Held(waiting, is_written=False))
        if harmless is not None:
            self._held.append(_Held(harmless, is_written=True))
            yield harmless

    def _plan_named_start(self, step: int, is_final: bool) -> Plan | None:
        main, start = self._main, AtStep(step, self._new, self.first_clock, is_final, self.has_other_hparams)
        if main is None or not main.history.tags:
            return plan_resume(start, self.history)
        if (lead := main.named_plan) is None or lead.start_step is None:
            return None
        plan = plan_resume(lead.cut or AtStep(lead.start_step), self.history)
        assert plan is not None
        plan.start_step, plan.archives = lead.start_step, lead.archives and bool(plan.rewinds)
        return plan

    def _poll_inferred(self, folder: ResumingFolder, is_final: bool) -> Actions:
        if is_final:
            folder.wait_for_leaders()
        for cut, follows in folder.new_cuts():
            if follows and not self._planned and (plan := plan_resume(cut, self.history)):
                yield from self._apply(plan)
                folder.publish(None)
            elif not cut.archives:
                self._hint = cut
        if self._hint is not None and self.has_waiting_points:
            hinted, self._hint = plan_resume(self._hint, self.history), None
            yield from self._apply(Plan(replaceable=hinted.replaceable if hinted else {}))
        if not self._new or not (self._has_news or is_final):
            return
        self._has_news, old = False, self.history.tags
        has_passed_end = any(tag in old and steps[-1] > old[tag].highest for tag, steps in self._new.items())
        if not has_passed_end and folder.awaits_a_cut():
            self._has_news = True  # the folder that it waits for may close with no cut
            return
        start = AtPoints(self._new, is_final, self._planned, self._replaceable)
        if plan := plan_resume(start, self.history):
            plan.tags |= self._new.keys() - old.keys()
            yield from self._apply(plan)
            folder.publish(plan.cut)

    def _apply(self, plan: Plan) -> Actions:
        """Yield the plan, and then the held additions that it lets through or has superseded."""
        self._replaceable = plan.replaceable | self._replaceable
        self.settled |= self._protect(plan, set(self._new))
        self._planned |= plan.tags
        yield plan
        self.history.forget_tail()
        self._waiting.withdraw()
        held, self._held, self._held_bytes = self._held, [], 0
        new, self._new = self._new, defaultdict(list)
        # A plan that hides nothing itself may still let a tag's first point do so.
        redone = {tag for tag, steps in new.items() if steps[0] >= plan.replaceable.get(tag, NEVER)}
        redone = {
            tag
            for tag in redone
            if tag in self.history.tags and new[tag][0] <= self.history.tags[tag].highest
        }
        redone |= plan.rewinds.keys()
        for addition, is_written in held:
            again, intact = addition.split(redone) if is_written else (addition, None)
            if intact is not None:
                waiting, decided = intact.split(new.keys() - self._planned)
                self.settled.update(decided.points.tags if decided else ())
                if waiting is not None:
                    self._held.append(_Held(waiting, is_written=True))
                    for tag in waiting.points.tags:
                        self._new[tag].append(waiting.points.step)
            if again is not None:
                waiting, decided = again.split(new.keys() - self._planned - self.settled)
                yield from self._hold(waiting) if waiting else ()
                yield from self._place(decided) if decided else ()

    def _place(self, addition: Addition) -> Actions:
        """Send points whose tags have a plan to the run, or aside if they would hide points that it keeps."""
        points, rewinds, aside = addition.points, {}, set()
        for tag in points.tags:
            if tag in self.settled or tag == ALERTS_TAG or is_stepless(tag, points):
                continue
            if self._replaceable.get(tag) == LOWEST and tag in self.history.tags:  # the run has started over
                rewinds[tag] = min(points.step, self.history.tags[tag].lowest)
            elif not self._is_above(tag, points.step) and tag not in self.history.unordered:
                first_hidden = self._first_hidden_by(tag, points.step)
                if first_hidden is None:
                    aside.add(tag)
                    continue
                rewinds[tag] = first_hidden
            self.settled.add(tag)
        if rewinds:
            yield Plan(rewinds)
        set_aside, kept = addition.split(aside)
        if set_aside is not None:
            self._set_aside(set_aside)
        if kept is not None:
            yield kept

    def _first_hidden_by(self, tag: str, step: int) -> int | None:
        """Return from where to rewind a tag for its first point, or None if that would hide kept points."""
        if self.aside_tags[tag] > 1:  # a counter that has restarted stays aside until it passes its old end
            return None
        old = self.history.tags.get(tag)
        if old is None or step >= self._replaceable.get(tag, NEVER):
            return step + (old is not None and old.stride < 1 and step > old.lowest)
        overview = self._overview()
        if (latest := overview.latest[tag]) is not None:
            last_kept = latest[0]
        else:
            found = self.history.last_points_below({tag: (overview.highest(tag) or 0) + 1})
            last_kept = found[tag].step if found else step - 1
        return None if step < last_kept else max(step, last_kept + 1)

    def _set_aside(self, addition: Addition) -> None:
        self._aside.add(addition.encode())
        self.aside_tags.update(addition.points.tags)
