"""Deciding when a tag at a step is complete, and merging it. No thread, clock or store is in here."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Any, NamedTuple

from vissl_tb.core.problems import Problems
from vissl_tb.core.text import name_ranks

Write = Callable[[int, float, tuple[str, ...], Sequence[float]], None]

_BUFFER_VALUES = 400_000  # about 100 MB
_VALUES_PER_RANK = 4_000  # so that a large job has room for some steps too


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return values[0] if len(values) == 1 else sum(map(mul, values, weights)) / sum(weights)


def _extreme(pick: Callable[[Sequence[float]], float]) -> Callable[[Sequence[float], Any], float]:
    return lambda values, _: math.nan if any(map(math.isnan, values)) else pick(values)


REDUCERS: dict[str, Callable[[Sequence[float], Sequence[float]], float]] = {
    "mean": _mean,
    "sum": lambda values, _: sum(values),
    "min": _extreme(min),
    "max": _extreme(max),
}


class Post(NamedTuple):
    """One call's values. `horizon` is the rank's position then: above `step` if it logged backwards."""

    step: int
    horizon: int
    wall_time: float
    reduce: str
    from_on_step: bool
    weight: float
    tags: Sequence[str]
    values: Sequence[float]


class Progress(NamedTuple):
    """How far a rank has come. All that it posted on the way has been delivered, or is in `lost`."""

    position: int = -1  # its last `on_step`, or the highest step that it has logged since
    stepped: int = -1  # its last `on_step`
    closed: bool = False
    lost: Sequence[int] = ()  # the first and the last step of the posts that it had to drop


@dataclass(slots=True)
class _Cell:
    """A tag at a step. `given` maps a rank to its value and weight."""

    reduce: str | None  # None if the ranks disagree
    from_on_step: bool
    given: dict[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(slots=True)
class _Step:
    horizon: int
    wall_time: float
    cells: dict[str, _Cell] = field(default_factory=dict)


class Wait(NamedTuple):
    """What keeps a flush waiting."""

    ranks: set[int]
    tags: set[str]


class Merger:
    """Invariant: a value is written only when no rank can still add to it.

    A rank cannot once it has given the tag, moved to a later step or closed, nor, for a tag from
    `on_step`, once it has called `on_step` at that step.
    """

    def __init__(self, world_size: int, write: Write, problems: Problems) -> None:
        self.unheard = set(range(world_size))
        self.progress = dict.fromkeys(range(world_size), Progress())  # of ranks that are not left out
        self.uneven_tags: set[str] = set()  # those that some rank has been seen to omit
        self._write = write
        self._problems = problems
        self._pending: dict[int, _Step] = {}
        self._held = 0
        self._room = max(_BUFFER_VALUES, _VALUES_PER_RANK * world_size)
        self._written_until = -1
        self._void: dict[int | None, Sequence[int]] = {}  # spans of steps that cannot be complete

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def receive(self, rank: int, posts: Iterable[Sequence[Any]], progress: Progress) -> None:
        if rank not in self.progress:
            self._problems.warn("late", f"rank {rank} started its hook late; it counts from now on")
            self._void_until(self._written_until)
        self.unheard.discard(rank)
        self.progress[rank] = progress
        if progress.lost:
            self._void[rank] = progress.lost
            message = (
                f"rank {rank} dropped values, so steps {progress.lost[0]} to {progress.lost[1]} are left out"
            )
            self._problems.warn("lost", message)
        for post in posts:
            self._add(rank, *post)

    def leave_out_unheard(self) -> None:
        if self.unheard:
            message = f"{name_ranks(self.unheard)} started no hook; metrics are merged over the other ranks"
            self._problems.warn("unheard", message)
        while self.unheard:
            del self.progress[self.unheard.pop()]

    def write_complete(self) -> None:
        slowest = min((at.position for at in self.progress.values() if not at.closed), default=math.inf)
        for step in sorted(self._pending):
            if step > slowest:
                break
            self._write_step(step)
        if self._held > self._room:
            steps = sorted(self._pending)
            self.drop_until(steps[len(steps) // 4], "the buffer is full")

    def drop_until(self, last_step: float, reason: str) -> None:
        steps = [step for step in self._pending if step <= last_step]
        if steps:
            late = set().union(*(ranks for _, _, ranks in self._awaited(min(steps))))
            late = late or {rank for rank, at in self.progress.items() if at.position < min(steps)}
            self._problems.warn(
                reason,
                f"dropping the metrics of steps {min(steps)} to {max(steps)}: "
                f"{reason}, and {name_ranks(late)} did not report them",
            )
            self._void_until(max(steps))
        for step in steps:
            self._held -= sum(len(cell.given) + 1 for cell in self._pending.pop(step).cells.values())

    def wait_of(self, rank: int, at: Progress) -> Wait:
        """What must still arrive before all that `rank` had logged by `at` is written."""
        live = [(other, now) for other, now in self.progress.items() if not now.closed]
        wait = Wait({other for other, now in live if now.stepped < at.stepped >= now.position}, set())
        for step in sorted(self._pending):
            if step > at.position or len(wait.tags) > 100:
                break
            for tag, cell, ranks in self._awaited(step):
                if rank in cell.given:
                    wait.ranks.update(ranks)
                    wait.tags.add(tag)
        return wait

    def _add(
        self,
        rank: int,
        step: int,
        horizon: int,
        wall_time: float,
        reduce: str,
        from_on_step: bool,
        weight: float,
        tags: Sequence[str],
        values: Sequence[float],
    ) -> None:
        entry = self._pending.get(step) or self._pending.setdefault(step, _Step(horizon, wall_time))
        entry.horizon = max(entry.horizon, horizon)
        cells = entry.cells
        self._held += len(tags)
        for tag, value in zip(tags, values, strict=True):
            cell = cells.get(tag)
            if cell is None:
                cell = cells[tag] = _Cell(reduce, from_on_step)
                self._held += 1
            elif rank in cell.given:
                self._held -= 1
                if repr(cell.given[rank][0]) != repr(value):
                    message = (
                        f"{tag!r} was logged twice at step {step} with different values; keeping the first"
                    )
                    self._problems.warn("repeat", message)
                continue
            elif cell.reduce != reduce:
                cell.reduce = None
                self._problems.warn(
                    "reduce", f"the ranks reduce {tag!r} in different ways, so it is left out"
                )
            cell.given[rank] = (value, weight)

    def _awaited(self, step: int) -> Iterator[tuple[str, _Cell, set[int]]]:
        entry = self._pending[step]
        live = [(rank, at) for rank, at in self.progress.items() if not at.closed]
        may_log = {rank for rank, at in live if at.position <= entry.horizon}
        may_step = {rank for rank, at in live if at.stepped < step and (at.stepped >= 0 or rank in may_log)}
        for tag, cell in entry.cells.items():
            yield tag, cell, (may_step if cell.from_on_step else may_log).difference(cell.given)

    def _write_step(self, step: int) -> None:
        entry = self._pending[step]
        void = any(first <= step <= last for first, last in self._void.values())
        merged = {}
        for tag, cell, ranks in list(self._awaited(step)):
            if ranks and not void:
                continue
            del entry.cells[tag]
            self._held -= len(cell.given) + 1
            if len(cell.given) < len(self.progress) and not cell.from_on_step:
                self.uneven_tags.add(tag)
            counted = [pair for _, pair in sorted(cell.given.items()) if pair[1] > 0]
            if counted and cell.reduce is not None and not void:
                merged[tag] = REDUCERS[cell.reduce](*zip(*counted, strict=True))
        if not entry.cells:
            del self._pending[step]
        if merged:
            self._written_until = max(self._written_until, step)
            self._write(step, entry.wall_time, tuple(merged), tuple(merged.values()))

    def _void_until(self, step: int) -> None:
        self._void[None] = (0, max(step, self._void.get(None, (0, -1))[1]))
