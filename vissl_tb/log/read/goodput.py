"""Works out from a log's attempts where a job's time went, and how many steps it had to do again.

Goodput is the fraction of the job's allocated time that went into steps which still count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from vissl_tb.log.read.attempt_info import AttemptInfo


@dataclass
class Seconds:
    """A job's time, by what it was spent on."""

    useful: float = 0.0
    redone: float = 0.0
    startup: float = 0.0
    checkpoint: float = 0.0
    stalled: float = 0.0
    queued: float = 0.0  # between attempts

    @property
    def allocated(self) -> float:
        return self.useful + self.redone + self.startup + self.checkpoint + self.stalled


class TimeAccount(NamedTuple):
    """What a job's restarts have cost. None stands for a figure that the log cannot tell."""

    restarts: int
    steps_redone: int | None
    goodput: float | None
    steps_lost: list[int]  # for each attempt: its steps that a later one superseded
    seconds: Seconds
    gpu_hours: float | None
    section_sec: dict[str, float]  # parts of the time in steps
    by_attempt: list[Seconds]


def account_time(attempts: Sequence[AttemptInfo]) -> TimeAccount:
    """Add up the time of all attempts. An attempt's time in steps is shared evenly among its steps.

    Say one ran steps 0-149 in 150 s, and the next ran 100-199 in 100 s, each after 25 s of start-up.
    Then 50 steps were redone, and goodput is 200 s out of 300.
    """
    steps_lost: list[int] = []
    by_attempt: list[Seconds] = []
    seconds, gpu_seconds, sections = Seconds(), 0.0, dict[str, float]()
    superseded_from, next_began = math.inf, None
    for attempt in reversed(attempts):
        start = attempt.began_at_step
        steps = 0 if start is None or attempt.last_step is None else attempt.last_step + 1 - start
        kept = 0 if start is None else int(max(0, min(steps, superseded_from - start)))
        steps_lost.append(
            -((kept - steps) // max(1, attempt.time_spent.step_size))
        )  # its numbers may count tokens
        if start is not None and attempt.is_training:
            superseded_from = min(superseded_from, start)

        by_attempt.append(own := Seconds())
        began = attempt.started if attempt.startup_began_at is None else attempt.startup_began_at
        total = attempt.last_write - began - attempt.folded_gap_sec
        if not 0 <= total < math.inf:  # its clock jumped, or its times are damaged
            continue
        for account in (seconds, own):
            _add_attempt(account, attempt, began, total, kept / steps if steps > 0 else None)
        for name, section_sec in attempt.time_spent.section_sec.items():
            sections[name] = sections.get(name, 0.0) + section_sec
        gpu_seconds += total * (attempt.gpu_count or attempt.time_spent.uses_gpu * (attempt.world_size or 1))
        seconds.queued += attempt.folded_gap_sec
        if next_began is not None:
            seconds.queued += max(0.0, next_began - attempt.last_write)
        next_began = began

    steps_lost.reverse()
    trainings = [attempt for attempt in attempts if attempt.is_training]
    starts = [attempt for attempt in trainings if attempt.rank == trainings[0].rank]  # not its siblings
    # A hook that starts again before its first step, to join a process group, has not restarted.
    restarts = sum(it.process != later.process or it.last_step is not None for it, later in pairwise(starts))
    gpu_hours = gpu_seconds / 3600 or None
    if all(attempt.foreign and attempt.last_step is None for attempt in attempts):
        return TimeAccount(restarts, None, None, steps_lost, seconds, gpu_hours, sections, by_attempt[::-1])
    goodput = seconds.useful / seconds.allocated if seconds.allocated else 1.0
    is_known = not all(attempt.foreign for attempt in attempts)  # other writers do not say when they ran
    return TimeAccount(
        restarts,
        sum(steps_lost),
        goodput if is_known else None,
        steps_lost,
        seconds,
        gpu_hours,
        sections,
        by_attempt[::-1],
    )


def _add_attempt(
    seconds: Seconds, attempt: AttemptInfo, began: float, total: float, kept_fraction: float | None
) -> None:
    """Split one attempt's `total` time. `kept_fraction` is None if it ran no step."""
    stalled = min(total, max(0.0, attempt.time_spent.stalled_sec))
    checkpoint = min(total - stalled, max(0.0, attempt.time_spent.checkpoint_sec))
    left = total - stalled - checkpoint
    startup = left if kept_fraction is None else min(left, max(0.0, _first_step_began(attempt) - began))
    seconds.stalled += stalled
    seconds.checkpoint += checkpoint
    seconds.startup += startup
    seconds.useful += (left - startup) * (kept_fraction or 0.0)
    seconds.redone += (left - startup) * (1 - (kept_fraction or 0.0))


def _first_step_began(attempt: AttemptInfo) -> float:
    """Estimate when start-up ended.

    The steps before the first point count at the pace of the later ones. The rest of that time went into
    compiling and the like.
    """
    first, last, written = attempt.first_step, attempt.last_step, attempt.first_write
    if first is None or last is None or written is None or attempt.start_step is None or last <= first:
        return attempt.started
    pauses = attempt.time_spent.checkpoint_sec + attempt.time_spent.stalled_sec
    pace = max(0.0, attempt.last_write - written - pauses) / (last - first)
    steps_before = max(attempt.time_spent.step_size, first + 1 - attempt.start_step)
    return max(attempt.started, written - pace * steps_before)


def ending_of(attempt: AttemptInfo, *, alive: bool) -> str:
    """Say in one word how an attempt ended: closed, exited, signalled, killed, running or unknown."""
    if attempt.ended:
        return "exited" if attempt.at_exit and attempt.closed_cleanly else attempt.ended
    if attempt.foreign:
        return "unknown"
    return "running" if alive else "killed"
