"""Plans a resume: finds the cut in the old log, and says which points behind it are abandoned.

It has no file, thread or clock, so a test can step through it. `docs/resuming.md` has the rules.

A script logs `loss` by step and `val` by epoch, and is killed at step 55. It resumes from step 40:

    loss 38, loss 39, val 3, | loss 40 ... loss 49, val 4, loss 50 ... loss 55
    kept              gap    cut    abandoned

The plan rewinds `loss` to 40 and `val` to 4. The *gap* lies between the last kept step and the first
abandoned one, so nothing shows on which side of the checkpoint it is. It stays until it is logged again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import MappingProxyType
from typing import NamedTuple

from vissl_tb.log.format.entries import HPARAMS_PREFIX, TIMED_PREFIXES, Points
from vissl_tb.log.format.notes import Process
from vissl_tb.log.read.history import History, OldPoints
from vissl_tb.log.read.tags import LOWEST, TagSummary, progress_tag
from vissl_tb.log.read.timeline import NEVER, Rewind

PATIENCE_POINTS = 3  # of one tag, after which tags that have not come back are not waited for
_LONG_RUN_POINTS = 100  # no evaluation of old checkpoints has this many
_MOST_REORDERED_EVENTS = 1000  # GPU timings and the merge across ranks write a step after later records

NewSteps = Mapping[str, Sequence[int]]  # the steps that the new attempt has logged so far, by tag


class AtStep(NamedTuple):
    """The program has named the step at which it resumes."""

    step: int
    new: NewSteps = MappingProxyType({})
    first_clock: int | None = None
    is_final: bool = True  # the answer cannot wait for more points
    has_other_hparams: bool = False


class AtPoints(NamedTuple):
    """Only the new attempt's points can show where it resumes."""

    new: NewSteps
    is_final: bool = False
    planned: Collection[str] = ()  # the tags that an earlier plan has spoken for
    replaceable: Mapping[str, int] = MappingProxyType({})  # as in the earlier plans


class Cut(NamedTuple):
    """A cut as a moment in time, which the process's other folders can take over."""

    abandoned_since: Mapping[Process, float]
    kept_until: float
    archives: bool = False
    redone_steps: range = range(0)  # a point in the gap is abandoned if it has one of these steps
    thread: str | None = None  # whose tags it concerns


@dataclass
class Plan:
    """What a resume does to the old log."""

    rewinds: dict[str, int] = field(default_factory=dict)  # each tag's first abandoned step
    start_step: int | None = None  # None unless the training goes on
    replaceable: dict[str, int] = field(default_factory=dict)  # a new point from this step on may hide others
    tags: set[str] = field(default_factory=set)  # those that it speaks for; other phases get their own plans
    archives: bool = False  # no preemption explains the rewind, so the old run is kept as `earlier-N`
    starts_over: bool = False
    cut: Cut | None = None


def plan_resume(start: AtStep | AtPoints | Cut, history: History) -> Plan | None:
    """Return what a resume has abandoned, or None if that cannot be told yet."""
    if isinstance(start, AtStep):
        return _plan_at_step(start, history)
    if isinstance(start, AtPoints):
        return _plan_at_points(start, history)
    return _plan_at_cut(start, history)


def rewind_to_step(step: int, history: History) -> Rewind:
    """Return what another run redoes of this one if it goes on at `step`, as a branch or a later job does."""
    plan = _plan_at_step(AtStep(step), history) or Plan()
    return Rewind(by_tag={tag: it for tag, it in plan.replaceable.items() if it >= step} | plan.rewinds)


def first_steps(history: History) -> NewSteps:
    """Return the steps with which each of a log's tags began, as far as its summary tells."""
    return {
        tag: range(it.lowest, it.highest + 1, it.usual_stride)[:PATIENCE_POINTS]
        for tag, it in history.tags.items()
    }


def redone_by(later: History, history: History) -> Rewind:
    """Return what a later job with a log of its own has redone of this one."""
    new = first_steps(later)
    named = [it.start_step for it in later.attempts if it.start_step is not None and not it.means_to_train]
    if named and not later.attempts[0].foreign:
        rewinds = dict(rewind_to_step(min(named), history).by_tag)
    else:
        plan = _plan_at_points(AtPoints(new, True), history)
        rewinds = plan.rewinds if plan else {}
        if plan and plan.starts_over:
            rewinds = dict.fromkeys(plan.tags & _started_over(new, history), LOWEST)
    # A tag that the plan does not know of, as in a sub-run by epochs, goes on from its first new point.
    shared = new.keys() & history.tags.keys()
    firsts = {
        tag: new[tag][0] for tag in shared if history.tags[tag].lowest < new[tag][0] and len(new[tag]) > 1
    }
    return Rewind(by_tag=firsts | rewinds)


def _started_over(new: NewSteps, history: History) -> set[str]:
    """Return the tags that a later job's fresh start replaces. With no archive, all others must stay."""
    again = {
        tag: old
        for tag, old in history.tags.items()
        if tag in new and _is_at_beginning(old, _Return(new[tag][0], new[tag][:2][-1] - new[tag][0]))
    }
    writers, began = set(map(history.writer_of, again)), {old.first_time for old in again.values()}
    # The last point of the phase before may share its step, and so its time, with this one's first.
    beside = (tag for tag, old in history.tags.items() if tag in new or old.last_time not in began)
    return {tag for tag in beside if history.writer_of(tag) in writers}


def _plan_at_step(start: AtStep, history: History) -> Plan | None:
    lead = _tag_that_counts(start.step, history)
    if lead is None:
        return Plan(start_step=start.step, tags=set(history.tags))
    has_clock = any(attempt.has_clock for attempt in history.attempts)
    end = history.end if has_clock and history.end is not None else history.tags[lead].highest
    stride = history.stride if has_clock else history.tags[lead].usual_stride
    step = _real_start(start, lead, end, stride)
    if step is None:
        return None
    plan = Plan(start_step=step, tags=set(history.tags))
    if step == 0:
        plan.rewinds = {tag: min(0, old.lowest) for tag, old in history.tags.items()}
        plan.starts_over, plan.archives = True, start.has_other_hparams or not _has_lost_nothing(history)
        return plan
    if step >= end and not history.was_cut_short(history.writer_of(lead)):
        plan.replaceable = {tag: step for tag, old in history.tags.items() if step <= old.highest <= step + 1}
        plan.cut = Cut({}, history.tags[lead].last_time)
        return plan

    def side_of(old: OldPoints) -> _Side | None:
        if old.clock is None and (lead not in old.points.tags or old.attempt.has_clock):
            return None
        return (
            _Side.ABANDONED if (old.points.step if old.clock is None else old.clock) >= step else _Side.KEPT
        )

    by_step = {tag for tag, old in history.tags.items() if old.is_on_clock or tag in history.unordered}
    writers = {history.writer_of(tag) for tag in by_step if history.tags[tag].highest >= step}
    if len(by_step) < len(history.tags) or history.has_sub_runs:
        tail = _read_tail(history, side_of, [lead], step)
        tail.abandon_gap(range(step, (tail.first_abandoned_step or step + stride) + 1), history)
        plan.rewinds, plan.replaceable = tail.rewinds(history, step, end), tail.replaceable()
        # A framework that evaluates on resuming repeats the saved step, whose first value counts.
        plan.replaceable = {tag: first for tag, first in plan.replaceable.items() if first != step - 1}
        plan.archives, plan.cut = tail.hides_finished_work(history, plan.rewinds), tail.cut()
    plan.rewinds |= {tag: step for tag in by_step if history.tags[tag].highest >= step}
    plan.archives |= has_clock and not all(
        map(history.was_cut_short, writers | _trained_beyond(step, history))
    )
    plan.archives |= sum(save.step is not None and save.step >= step for save in history.saves) >= 2
    plan.cut = plan.cut and plan.cut._replace(archives=plan.archives)
    return plan


def _tag_that_counts(step: int, history: History) -> str | None:
    """Return the tag that best stands in for the clock, where a log has none."""
    for tags in (history.dense, history.tags):
        fitting = {
            tag: old
            for tag, old in tags.items()
            if old.lowest - old.usual_stride <= step <= old.highest + old.usual_stride
        }
        if fitting:
            return progress_tag(fitting)
    return progress_tag(history.dense or history.tags)


def _real_start(start: AtStep, lead: str, end: int, stride: int) -> int | None:
    """Return the named step, or the first logged one if the named one was a mistake, as an epoch is."""
    if start.step > end:
        return start.step
    if start.first_clock is not None:
        steps: Sequence[int] = [start.first_clock]
    else:
        steps = [step for step in start.new.get(lead, ()) if step >= start.step]
    cannot_wait = start.is_final or start.first_clock is not None or _has_lost_patience(start.new)
    if steps and steps[0] > start.step + 2 * max(stride, steps[-1] - steps[0]):
        return steps[0] if cannot_wait or len(steps) > 1 else None  # it may just log less often than it did
    return start.step if steps or cannot_wait else None


def _trained_beyond(step: int, history: History) -> set[Process]:
    """Return the processes whose surviving training reaches this step."""
    found, limit = set(), NEVER
    for attempt in reversed(history.attempts):
        if attempt.is_training and attempt.last_step is not None:
            if min(attempt.last_step, limit - 1) >= step:
                found.add(attempt.process)
            limit = min(limit, attempt.began_at_step or 0)
    return found


def _has_lost_nothing(history: History) -> bool:
    """Return whether the run is known to have been preempted before its first checkpoint."""
    processes = _trained_beyond(0, history) | set(map(history.writer_of, history.tags))
    attempts = [attempt for attempt in history.attempts if attempt.process in processes]
    is_known = all(attempt.tells_saves and attempt.cause != "SIGINT" for attempt in attempts)
    return is_known and not history.saves and all(map(history.was_cut_short, processes))


class _Return(NamedTuple):
    """The step at which a tag has come back."""

    step: int
    stride: int = 0
    is_usual: bool = True  # it goes on as it did before


def _plan_at_points(start: AtPoints, history: History) -> Plan | None:
    waiting = {
        tag: history.tags[tag] for tag in start.new if tag in history.tags and tag not in start.planned
    }
    returns = {tag: found for tag, old in waiting.items() if (found := _return_of(old, start.new[tag]))}
    leads = {tag: found for tag, found in returns.items() if tag in history.dense}
    if not leads:
        return _plan_for_rare_tags(start, history, returns)
    phase = {tag for tag in history.tags if tag not in start.planned and _is_beside(tag, leads, history)}
    dense = phase & history.dense.keys()
    leads = {
        tag: returns.get(tag) or _unconfirmed_return(start.new[tag]) for tag in dense if tag in start.new
    }
    is_whole = len(leads) == len(dense)
    if not (is_whole or start.is_final or _has_lost_patience(start.new)):
        return None

    # A counter that restarts in each attempt has no say beside a tag that goes on.
    steps = {tag: it.step for tag, it in leads.items() if not _is_at_beginning(history.tags[tag], it)}
    is_explained = all(it.step >= start.replaceable.get(tag, NEVER) for tag, it in leads.items())
    if not steps:
        began = min(history.tags[tag].first_time for tag in leads)
        tags = {
            tag for tag, old in history.tags.items() if old.last_time >= began or history.is_left_over(tag)
        }
        start_step = leads[_progress_tag(leads, history)].step
        tags = {tag for tag in tags if any(history.are_of_one_script(tag, lead) for lead in leads)}
        replaceable = dict.fromkeys(tags, LOWEST)
        return Plan({}, start_step, replaceable, tags, archives=not is_explained, starts_over=True)

    counter = _progress_tag(steps, history)
    left_over = dict.fromkeys(
        filter(history.is_left_over, set(history.tags).difference(start.planned)), LOWEST
    )
    plan = Plan(start_step=steps[counter], tags=phase - (dense - leads.keys()) | left_over.keys())
    are_cut_short = all(history.was_cut_short(history.writer_of(tag)) for tag in steps)
    if not are_cut_short and all(step >= history.tags[tag].highest for tag, step in steps.items()):
        plan.replaceable, plan.cut = steps | left_over, Cut({}, history.tags[counter].last_time)
        return plan

    # A tag that has leapt far beyond its end shows that nothing is redone, whatever lone points come with it.
    confirmed = {tag: history.tags[tag] for tag in steps.keys() & returns.keys()}
    if confirmed and all(steps[tag] > old.highest + 2 * old.usual_stride for tag, old in confirmed.items()):
        plan.replaceable = left_over
        return plan

    def side_of(old: OldPoints) -> _Side | None:
        are_kept = [old.points.step < steps[tag] for tag in old.points.tags if tag in steps]
        return None if not are_kept else _Side.KEPT if any(are_kept) else _Side.ABANDONED

    tail = _read_tail(history, side_of, steps, plan.start_step)
    if is_whole:  # or the script logs other tags than it did, and we cannot tell what it will redo
        rewinds = tail.rewinds(history, steps[counter], history.tags[counter].highest)
        plan.rewinds = {tag: step for tag, step in rewinds.items() if tag in phase}
    plan.rewinds |= {tag: step for tag, step in steps.items() if step <= history.tags[tag].highest}
    is_usual = all(leads[tag].is_usual for tag in steps)
    plan.archives = not is_explained and (tail.hides_finished_work(history, plan.rewinds) or not is_usual)
    # What the script redoes of the gap has come by now. A later point there is a restarted counter's.
    # A later phase may lie in the gap as a whole, and gets a plan of its own.
    redone = start.new.keys() - (history.dense.keys() - phase)
    plan.replaceable = {tag: it for tag, it in tail.replaceable().items() if tag in redone}
    plan.replaceable, cut = tail.first_steps | plan.replaceable | left_over, tail.cut()
    plan.cut = (
        cut._replace(archives=plan.archives, thread=history.threads.get(counter))
        if cut and is_whole
        else None
    )
    return plan


def _return_of(old: TagSummary, steps: Sequence[int]) -> _Return | None:
    """Return where a tag has resumed, or None if its new steps may just be evaluations.

    One point is no resume. So 0, 41, 42 resumes at 41, after a validation at step 0.
    """
    for place, step in enumerate(steps):
        stride = step - steps[place - 1] if place else 0
        if place and (0 if old.stride < 1 else 1) <= stride <= old.usual_stride:
            return _Return(steps[place - 1], stride)
        if place >= _LONG_RUN_POINTS or (step > old.highest and place + 1 >= PATIENCE_POINTS):
            return _Return(steps[0], steps[1] - steps[0], is_usual=False)
        if step > old.highest:
            return _Return(step)
    return None


def _unconfirmed_return(steps: Sequence[int]) -> _Return:
    """Return where a tag has come back, when only another tag shows that the script has."""
    if len(steps) < PATIENCE_POINTS:  # its first point may be a validation
        return _Return(steps[-1])
    return _Return(steps[0], steps[1] - steps[0], is_usual=False)


def _plan_for_rare_tags(start: AtPoints, history: History, returns: Mapping[str, _Return]) -> Plan | None:
    """With no dense tag in sight, rewind each tag that has gone on from its middle to beyond its end."""
    rewinds = {
        tag: it.step
        for tag, it in returns.items()
        if it.step < history.tags[tag].highest < start.new[tag][-1]
        and not _is_at_beginning(history.tags[tag], it)
    }
    if rewinds:
        return Plan(rewinds, tags=set(rewinds), archives=True)
    is_first_training = not history.dense and not start.planned and bool(start.new)
    if is_first_training:  # the old log has no curve yet, so no second point of any is to be waited for
        are_abandoned = [tag for tag in history.tags if history.was_cut_short(history.writer_of(tag))]
        replaceable = {tag: history.tags[tag].highest for tag in are_abandoned}
        replaceable |= dict.fromkeys(filter(history.is_left_over, history.tags), LOWEST)
        return Plan({}, next(iter(start.new.values()))[0], replaceable, set(history.tags))
    return None


def _is_at_beginning(old: TagSummary, new: _Return) -> bool:
    """Return whether a tag has come back so early that it keeps less than one stride."""
    return new.step <= old.highest and new.step - max(new.stride, old.usual_stride) < old.lowest


def _is_beside(tag: str, leads: Iterable[str], history: History) -> bool:
    """Return whether one script has logged a tag during the same time as one of the `leads`."""
    old = history.tags[tag]
    spans = [history.tags[lead] for lead in leads if history.are_of_one_script(tag, lead)]
    # A rare tag's first point may be the log's very last.
    is_last = tag not in history.dense and all(
        it.first_time <= spans[0].last_time for it in history.dense.values() if spans
    )
    return any(old.overlaps(span) or (is_last and span.first_time <= old.first_time) for span in spans)


def _progress_tag(tags: Iterable[str], history: History) -> str:
    return progress_tag({tag: history.tags[tag] for tag in sorted(tags)}) or ""


def _has_lost_patience(new: NewSteps) -> bool:
    return any(len(steps) >= PATIENCE_POINTS for steps in new.values())


def _plan_at_cut(cut: Cut, history: History) -> Plan:
    tail = _Tail()
    for old in history.tail():
        if old.points.wall_time >= cut.abandoned_since.get(old.attempt.process, math.inf):
            tail.abandon(old)
        elif old.points.wall_time > cut.kept_until:
            tail.gap.append(old)
        else:
            break
    tail.abandon_gap(cut.redone_steps, history)
    tags = {tag for tag in history.tags if history.threads.get(tag) == cut.thread}
    rewinds = {tag: step for tag, step in tail.rewinds(history, 0, 0).items() if tag in tags}
    ends = [old.highest + 1 for old in history.tags.values()]
    start_step = min(rewinds.values(), default=max(ends, default=0))
    return Plan(rewinds, start_step, tail.replaceable(), tags, cut.archives and bool(rewinds))


class _Side(Enum):
    KEPT = "kept"
    ABANDONED = "abandoned"


@dataclass
class _Tail:
    """The part of the old log from the last kept step on."""

    first_steps: dict[str, int] = field(default_factory=dict)  # of the abandoned points, by tag
    since: dict[Process, float] = field(default_factory=dict)  # of the abandoned points, by process
    first_abandoned_step: int | None = None  # on the clock
    gap: list[OldPoints] = field(default_factory=list)
    evaluations: list[OldPoints] = field(default_factory=list)  # by processes that did not train
    kept_until: float = -math.inf
    redone_steps: range = range(0)
    has_real_times: bool = True  # a script may give wall times of its own

    def abandon(self, old: OldPoints) -> None:
        step, wall_time, process = old.points.step, old.points.wall_time, old.attempt.process
        for tag in old.points.tags:
            if step < self.first_steps.get(tag, NEVER) and not is_stepless(tag, old.points):
                self.first_steps[tag] = step
        self.since[process] = min(wall_time, self.since.get(process, math.inf))
        self.has_real_times &= wall_time >= (old.attempt.process_started_at or old.attempt.started) - 2

    def abandon_gap(self, redone_steps: range, history: History) -> None:
        """Abandon the points in the gap that belong to a step which is redone, unless a save covers them."""
        self.redone_steps = redone_steps
        saves = [save for save in history.saves if save.step is not None and save.step < redone_steps.start]
        for old in self.gap:
            if old.points.step in redone_steps and not any(
                old.points.wall_time < it.wall_time for it in saves
            ):
                self.abandon(old)

    def rewinds(self, history: History, start_step: int, end: int) -> dict[str, int]:
        """Return the step from which to hide each tag, for a training that goes back from `end`."""
        found = {}
        for tag, first in self.first_steps.items():
            old = history.tags.get(tag)
            if old is None or tag in history.unordered:
                continue
            if first < start_step and _is_late_result(old, end):
                first = start_step
            elif old.stride < 1 and old.lowest < first != start_step:  # kept points may share the step
                first += 1
            if first <= old.highest:
                found[tag] = first
        return found

    def replaceable(self) -> dict[str, int]:
        steps = dict(self.first_steps)
        for points, _, _ in self.gap:
            steps.update({tag: min(points.step, steps.get(tag, NEVER)) for tag in points.tags})
        return steps

    def hides_finished_work(self, history: History, rewinds: Mapping[str, int]) -> bool:
        hidden = [
            it for it, _, _ in self.evaluations for tag in it.tags if it.step >= rewinds.get(tag, NEVER)
        ]
        return bool(hidden) or not all(map(history.was_cut_short, self.since))

    def cut(self) -> Cut | None:
        return Cut(self.since, self.kept_until, False, self.redone_steps) if self.has_real_times else None


def _is_late_result(old: TagSummary, end: int) -> bool:
    """Return whether a tag whose steps lag behind the training's scores old checkpoints, and is no epoch."""
    return old.points == 1 or 2 * old.highest >= end


def is_stepless(tag: str, points: Points) -> bool:
    """Return whether this is a text or the like that has no real step, and so says nothing about a resume."""
    return tag.startswith(HPARAMS_PREFIX) or (not points.scalar and points.step == 0)


def _read_tail(
    history: History, side_of: Callable[[OldPoints], _Side | None], leads: Collection[str], step: int | None
) -> _Tail:
    """Read the log backwards, as far as its last kept step.

    Points for which `side_of` has no answer are abandoned if an abandoned one of the training comes first.
    """
    tail, trainers, threads = _Tail(), set[Process](), set(map(history.threads.get, leads))
    undecided: defaultdict[Process, list[OldPoints]] = defaultdict(list)
    kept: list[OldPoints] = []
    for old in history.tail():
        if old.points.tags[0].startswith(TIMED_PREFIXES) and old.clock is not None:
            continue  # they are on the clock, but written at any time
        if history.threads and threads.isdisjoint(map(history.threads.get, old.points.tags)):
            continue  # its place among this thread's points, and its time, say nothing
        side, process = side_of(old), old.attempt.process
        # A start that was inferred from other tags than the leads is that of another script.
        named_step = None if old.attempt.means_to_train else old.attempt.start_step
        if side is not None or (named_step or 0) > (step or 0):
            trainers.add(process)
        if side is None:
            if not kept:
                undecided[process].append(old)
        elif side is _Side.ABANDONED:
            for trainer in trainers & undecided.keys():
                for later in undecided.pop(trainer):
                    tail.abandon(later)
            tail.since.update({other: -math.inf for other in tail.since if other != process})
            first_lead = next((at for at, tag in enumerate(old.points.tags) if tag in leads), 0)
            before, rest = _split(old, first_lead if old.clock is None else 0)
            tail.abandon(rest)
            undecided[process] += [before] if before.points.tags else []
            tail.first_abandoned_step = old.points.step if old.clock is None else old.clock
        elif old.clock is None:
            last_lead = max(at for at, tag in enumerate(old.points.tags) if tag in leads)
            tail.gap += [] if kept else [_split(old, last_lead + 1)[1]]
            tail.kept_until = old.points.wall_time
            break
        else:
            kept.append(old)
            if len(kept) > _MOST_REORDERED_EVENTS:
                break
    last_clock = max((old.clock or 0 for old in kept), default=None)
    for old in kept:
        if old.clock == last_clock and old.points.clock is not None:  # it came after the last kept `on_step`
            tail.gap.append(old)
        else:
            tail.kept_until = max(tail.kept_until, old.points.wall_time)
    for process, points in undecided.items():
        (tail.gap if process in trainers else tail.evaluations).extend(points)
    return tail


def _split(old: OldPoints, place: int) -> tuple[OldPoints, OldPoints]:
    """Split an event before one of its tags. Calls that follow each other at one step share an event."""
    tags, values = old.points.tags, old.points.values
    first = old.points._replace(tags=tags[:place], values=values[:place])
    second = old.points._replace(tags=tags[place:], values=values[place:])
    return old._replace(points=first), old._replace(points=second)
