"""What happened to a job: restarts, steps redone and goodput, from its attempts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from vissl_tb.common.text import markdown_cell
from vissl_tb.log.read.overview import AttemptInfo

JOB_TAGS = ("Job/restarts", "Job/steps_redone", "Job/goodput")
ATTEMPTS_TAG = "Job/attempts"
_ATTEMPTS_SHOWN = 20  # every attempt writes the table, so all of them would take quadratic room


@dataclass
class Seconds:
    useful: float = 0.0
    redone: float = 0.0
    startup: float = 0.0
    checkpoint: float = 0.0
    stalled: float = 0.0
    queued: float = 0.0

    @property
    def allocated(self) -> float:
        return self.useful + self.redone + self.startup + self.checkpoint + self.stalled


class TimeAccount(NamedTuple):
    """None stands for unknown."""

    restarts: int
    steps_redone: int | None
    goodput: float | None
    steps_lost: list[int]  # of each attempt
    seconds: Seconds
    gpu_hours: float | None


def account_time(attempts: Sequence[AttemptInfo]) -> TimeAccount:
    """An attempt's time in steps is shared evenly among them.

    One that ran steps 0-149 in 150 s, then one that ran 100-199 in 100 s, each after 25 s of start-up:
    50 steps were redone, and goodput is 200 s out of 300.
    """
    steps_lost: list[int] = []
    seconds, gpu_seconds = Seconds(), 0.0
    cut, next_since = math.inf, None
    for attempt in reversed(attempts):
        start = attempt.first_step if attempt.start_step is None else attempt.start_step
        steps = 0 if start is None or attempt.last_step is None else attempt.last_step + 1 - start
        kept = 0 if start is None else int(max(0, min(steps, cut - start)))
        steps_lost.append(steps - kept)
        if start is not None and (attempt.foreign or attempt.start_step is not None):
            cut = min(cut, start)
        since = attempt.started if attempt.startup_began_at is None else attempt.startup_began_at
        if 0 <= (total := attempt.last_write - since) < math.inf:
            _book(seconds, attempt, since, kept / steps if steps > 0 else None)
            gpu_seconds += total * attempt.time_spent.uses_gpu * (attempt.world_size or 1)
            seconds.queued += 0.0 if next_since is None else max(0.0, next_since - attempt.last_write)
            next_since = since
    # Reopening the log to add to it, as an evaluation does, is no restart.
    restarts = sum(attempt.foreign or attempt.start_step is not None for attempt in attempts[1:])
    is_known = any(attempt.last_step is not None or not attempt.foreign for attempt in attempts)
    goodput = seconds.useful / seconds.allocated if seconds.allocated else 1.0
    redone = sum(steps_lost) if is_known else None
    return TimeAccount(
        restarts, redone, goodput if is_known else None, steps_lost[::-1], seconds, gpu_seconds / 3600 or None
    )


def _book(seconds: Seconds, attempt: AttemptInfo, since: float, kept_share: float | None) -> None:
    total = attempt.last_write - since
    stalled = min(total, max(0.0, attempt.time_spent.stalled_sec))
    checkpoint = min(total - stalled, max(0.0, attempt.time_spent.checkpoint_sec))
    left = total - stalled - checkpoint
    startup = left if kept_share is None else min(left, max(0.0, _first_step_began(attempt) - since))
    seconds.stalled += stalled
    seconds.checkpoint += checkpoint
    seconds.startup += startup
    seconds.useful += (left - startup) * (kept_share or 0.0)
    seconds.redone += (left - startup) * (1 - (kept_share or 0.0))


def _first_step_began(attempt: AttemptInfo) -> float:
    """Before the first point, steps count at the later pace. The rest went on compiling and the like."""
    first, last, written = attempt.first_step, attempt.last_step, attempt.first_write
    if first is None or last is None or written is None or attempt.start_step is None or last <= first:
        return attempt.started
    pauses = attempt.time_spent.checkpoint_sec + attempt.time_spent.stalled_sec
    pace = max(0.0, attempt.last_write - written - pauses) / (last - first)
    return max(
        attempt.started, written - pace * max(attempt.time_spent.step_size, first + 1 - attempt.start_step)
    )


def ending_of(attempt: AttemptInfo, *, alive: bool) -> str:
    if attempt.ended:
        return attempt.ended
    if attempt.foreign:
        return "unknown"
    return "running" if alive else "killed"


def utc(wall_time: float) -> str | None:
    try:
        return datetime.fromtimestamp(wall_time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    except (OSError, OverflowError, ValueError):
        return None


def attempts_table(attempts: Sequence[AttemptInfo]) -> str:
    """As Markdown, seen from the last attempt."""
    lines = ["| Attempt | Started | Host | From step | To step | Steps lost | Ended |", "|---" * 7 + "|"]
    losses = account_time(attempts).steps_lost
    for number, (attempt, lost) in enumerate(zip(attempts, losses, strict=True), start=1):
        if number <= len(attempts) - _ATTEMPTS_SHOWN:
            continue
        ending = ending_of(attempt, alive=number == len(attempts))
        start = attempt.first_step if attempt.start_step is None else attempt.start_step
        last = None if ending == "running" else attempt.last_step
        cells = [number, utc(attempt.started), attempt.host, start, last, lost, f"{ending} {attempt.cause}"]
        lines.append(
            "| " + " | ".join("" if cell is None else markdown_cell(str(cell)) for cell in cells) + " |"
        )
    return "\n".join(lines)
