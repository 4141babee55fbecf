"""What happened to a job: restarts, steps redone and goodput, from its attempts."""

import math
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from vissl_tb.core.text import markdown_cell
from vissl_tb.log.ledger import Attempt

JOB_TAGS = ("Job/restarts", "Job/steps_redone", "Job/goodput")
ATTEMPTS_TAG = "Job/attempts"
_ATTEMPTS_SHOWN = 20  # every attempt writes the table, so all of them would take quadratic room


class History(NamedTuple):
    restarts: int
    steps_redone: int
    goodput: float
    steps_lost: list[int]  # of each attempt


def history_of(attempts: Sequence[Attempt]) -> History:
    """An attempt's time is shared evenly among its steps.

    One that ran steps 0-149 in 150 s, then one that ran 100-199 in 100 s: 50 steps were redone, and
    goodput is 200 s out of 250.
    """
    steps_lost: list[int] = []
    useful = total = 0.0
    cut = math.inf
    for attempt in reversed(attempts):
        start = attempt.first_step if attempt.start_step is None else attempt.start_step
        steps = 0 if start is None or attempt.last_step is None else attempt.last_step + 1 - start
        kept = 0 if start is None else int(max(0, min(steps, cut - start)))
        seconds = attempt.last_write - attempt.started
        if 0 < seconds < math.inf:
            total += seconds
            useful += seconds * kept / steps if steps else 0.0
        steps_lost.append(steps - kept)
        if start is not None and (attempt.foreign or attempt.start_step is not None):
            cut = min(cut, start)
    # Reopening the log to add to it, as an evaluation does, is no restart.
    restarts = sum(attempt.foreign or attempt.start_step is not None for attempt in attempts[1:])
    return History(restarts, sum(steps_lost), useful / total if total else 1.0, steps_lost[::-1])


def ending_of(attempt: Attempt, *, alive: bool) -> str:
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


def attempts_table(attempts: Sequence[Attempt]) -> str:
    """As Markdown, seen from the last attempt."""
    lines = ["| Attempt | Started | Host | From step | To step | Steps lost | Ended |", "|---" * 7 + "|"]
    losses = history_of(attempts).steps_lost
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
