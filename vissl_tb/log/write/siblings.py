"""Finds the other living processes that log to the same folder, such as one on each node of a job.

An inferred rewind leaves their tags alone, or each would hide what the others have just written.
"""

import time
from itertools import takewhile
from pathlib import Path

from vissl_tb.log.format.notes import StartNote
from vissl_tb.log.read.attempt_info import AttemptInfo, numbers_of
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.liveness import is_alive
from vissl_tb.log.read.overview import LogOverview

_WAIT_SEC, _POLL_SEC = 1.0, 0.05


def living_siblings(directory: Path, overview: LogOverview, own: StartNote) -> dict[int, AttemptInfo]:
    """Return the attempts of other living processes, by number."""
    numbered = zip(numbers_of(overview.attempts), overview.attempts, strict=True)
    return {numbers[0]: attempt for numbers, attempt in numbered if _is_sibling(attempt, own, directory)}


def tags_of_siblings(directory: Path, own: StartNote) -> set[str] | None:
    """Return the tags that living siblings have written so far, or None if there is no sibling.

    Ranks log their first step at the same moment. A sibling that opened the log before us comes first in
    its order, so it must be the one to rewind, and gets a moment for that.
    """
    deadline = time.monotonic() + _WAIT_SEC
    while True:
        overview = load_index(directory).overview
        siblings = living_siblings(directory, overview, own)
        before_us = takewhile(lambda attempt: attempt.process != own.process, overview.attempts)
        is_waiting = any(it in siblings.values() and not it.is_training for it in before_us)
        if not is_waiting or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SEC)
    if not siblings:
        return None
    return {tag for tag, summary in overview.summaries.items() if summary.attempt in siblings}


def _is_sibling(attempt: AttemptInfo, own: StartNote, directory: Path) -> bool:
    if attempt.ended or attempt.process_started_at is None or attempt.process == own.process:
        return False
    alive = is_alive(attempt, directory)
    if alive is not None:
        return alive
    # We cannot look at another host's processes. One from the same start of the same job lives as we do.
    is_same_start = (attempt.job_id, attempt.restart) == (own.job_id, own.restart)
    return is_same_start and attempt.rank != own.rank
