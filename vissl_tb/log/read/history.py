"""A log as a new attempt finds it: what the planner of a resume needs to know, and no more."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from vissl_tb.log.format.entries import HPARAMS_PREFIX, TIMED_PREFIXES, Points
from vissl_tb.log.format.notes import ClockNote, Note, Process, SavedNote
from vissl_tb.log.read.attempts import AttemptInfo, is_alive, numbers_of
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING, Position
from vissl_tb.log.read.tags import TagSummary, dense_tags
from vissl_tb.log.read.timeline import NEVER, AttemptStart, Change, Rewind, Timeline

_UNKNOWN: Process = ("", 0, None)


class OldPoints(NamedTuple):
    """Some surviving points, the attempt that wrote them, and its clock at the time if it had one."""

    points: Points
    attempt: AttemptInfo
    clock: int | None


@dataclass
class History:
    """The tags, attempts and saves of a log. Only `tail` reads a file."""

    tags: Mapping[str, TagSummary]  # those with surviving points, but for hyperparameters
    attempts: list[AttemptInfo]
    tail: Callable[[], Iterator[OldPoints]]  # yields the surviving points, from the last to the first
    end: int | None = None
    stride: int = 1
    saves: Collection[SavedNote] = ()
    unordered: Collection[str] = ()
    started_over_at: float = 0.0
    living: Collection[Process] = ()
    has_sub_runs: bool = False
    threads: Mapping[str, str] = field(default_factory=dict)
    forget_tail: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, directory: Path, overview: LogOverview) -> "History":
        """Take a log as it is now. Later changes to the `overview` do not show in the result."""
        attempts = [AttemptInfo(**vars(attempt)) for attempt in overview.attempts]
        range_ends = [step_range.end for step_range in overview.step_ranges.closed]
        latest = {attempt.process: attempt for attempt in attempts if not attempt.foreign}
        joins_scalars = not overview.threads  # joined points share one time, and each thread needs its own
        changes_in = lru_cache(2)(partial(_changes_in, directory, joins_scalars))  # the tail is read twice
        return cls(
            {tag: it for tag, it in overview.summaries.items() if not tag.startswith(HPARAMS_PREFIX)},
            attempts,
            partial(_read_backwards, changes_in, range_ends, attempts),
            overview.end,
            overview.stride,
            list(overview.saves),
            set(overview.unordered),
            overview.started_over_at,
            {key for key, it in latest.items() if not it.has_process_finished and is_alive(it)},
            bool(overview.sub_runs),
            dict(overview.threads),
            changes_in.cache_clear,
        )

    @cached_property
    def dense(self) -> dict[str, TagSummary]:
        """Return the dense tags. Those of one process say nothing of one that ran beside it."""
        current = {
            tag: summary
            for tag, summary in self.tags.items()
            if not tag.startswith(TIMED_PREFIXES) and not self.is_left_over(tag)
        }
        return {tag: current[tag] for tag in dense_tags(current, self.are_of_one_script)}

    def is_left_over(self, tag: str) -> bool:
        """Return whether all of a tag's points are from before the run started over, and so are archived."""
        return self.tags[tag].last_time < self.started_over_at

    def writer_of(self, tag: str) -> Process:
        """Return the process that has logged a tag last."""
        return self._processes.get(self.tags[tag].attempt, _UNKNOWN)

    def are_of_one_script(self, tag: str, other: str) -> bool:
        """Return False if two threads, or two processes that ran side by side, have logged these tags."""
        if self.threads.get(tag) != self.threads.get(other):
            return False
        processes = {self.writer_of(tag), self.writer_of(other)}
        spans = [self._spans[process] for process in processes]
        return len(spans) == 1 or max(begin for begin, _ in spans) >= min(end for _, end in spans)

    def was_cut_short(self, process: Process) -> bool:
        """Return whether a process is known to have been killed or signalled, or to have failed."""
        last = self._last_attempts[process]
        if last.foreign or last.has_process_finished:
            return False
        return process not in self.living or bool(last.cause)

    def last_points_below(self, limits: Mapping[str, int]) -> dict[str, Points]:
        """Find the last surviving point of each tag below its limit, for the tags that have one."""
        wanted = {
            tag: step for tag, step in limits.items() if tag in self.tags and self.tags[tag].lowest < step
        }
        found = {}
        for points, _, _ in self.tail() if wanted else ():
            for tag in wanted.keys() & points.tags:
                if points.step < wanted[tag]:
                    found[tag] = points
                    del wanted[tag]
            if not wanted:
                break
        return found

    @cached_property
    def _processes(self) -> dict[int, Process]:
        numbered = zip(numbers_of(self.attempts), self.attempts, strict=True)
        return {number: it.process for numbers, it in numbered for number in numbers}

    @cached_property
    def _last_attempts(self) -> dict[Process, AttemptInfo]:
        return {_UNKNOWN: AttemptInfo(foreign=True)} | {it.process: it for it in self.attempts}

    @cached_property
    def _spans(self) -> dict[Process, tuple[float, float]]:
        began = {attempt.process: attempt.started for attempt in reversed(self.attempts)}
        return {key: (began.get(key, 0.0), it.last_write) for key, it in self._last_attempts.items()}


def _changes_in(directory: Path, joins_scalars: bool, start: Position, stop: Position) -> list[Change]:
    from vissl_tb.log.format.decoder import Decoder  # it imports protobuf, which a table does without

    return list(
        Timeline(attempt=1, decoder=Decoder(joins_scalars=joins_scalars)).read(directory, start, stop)
    )


def _read_backwards(
    changes_in: Callable[[Position, Position], list[Change]],
    range_ends: list[Position],
    attempts: list[AttemptInfo],
) -> Iterator[OldPoints]:
    place_of = {attempt.started: place for place, attempt in enumerate(attempts)}
    place, later, safe_below = len(attempts) - 1, Rewind(), NEVER
    is_before_clock = False
    for start, stop in reversed(list(zip([BEGINNING, *range_ends], range_ends, strict=False))):
        for change in reversed(changes_in(start, stop)):
            if type(change) is Points:
                points = change if change.step < safe_below else _surviving(change, later)
                if points.tags and place >= 0:
                    clock = points.step if points.clock is None else points.clock
                    has_clock = attempts[place].has_clock and not is_before_clock
                    yield OldPoints(points, attempts[place], clock if has_clock else None)
            elif isinstance(change, Rewind):
                later = later.combined_with(change)
                safe_below = later.lowest_step
            elif isinstance(change, Note):
                is_before_clock |= isinstance(change.body, ClockNote)
            elif isinstance(change, AttemptStart) and change.wall_time in place_of:
                place, is_before_clock = max(0, place_of[change.wall_time] - 1), False


def _surviving(points: Points, rewind: Rewind) -> Points:
    kept = [at for at, tag in enumerate(points.tags) if not rewind.supersedes(tag, points.step)]
    return points._replace(
        tags=tuple(points.tags[at] for at in kept), values=[points.values[at] for at in kept]
    )
