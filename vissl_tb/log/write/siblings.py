"""Finds the other living processes that log to the same folder, such as one on each node of a job.

A rewind leaves their tags alone, or each would hide what the others have just written.
"""

import time
from itertools import takewhile
from pathlib import Path

from vissl_tb.log.read.attempts import AttemptInfo, is_alive, numbers_of
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.write.run_settings import RunSettings

_WAIT_SEC, _POLL_SEC = 1.0, 0.05


def tags_of_siblings(overview: LogOverview, own: RunSettings) -> set[str] | None:
    """Return the tags that living siblings have written, or None if there is no sibling."""
    numbered = zip(numbers_of(overview.attempts), overview.attempts, strict=True)
    siblings = {numbers[0] for numbers, attempt in numbered if _is_sibling(attempt, own)}
    return {tag for tag, it in overview.summaries.items() if it.attempt in siblings} if siblings else None


def await_tags_of_siblings(directory: Path, own: RunSettings) -> set[str] | None:
    """Return `tags_of_siblings` for the log as it is now.

    Ranks log their first step at the same moment. A sibling that opened the log before us comes first in
    its order, so it must be the one to rewind, and gets a moment for that.
    """
    deadline = time.monotonic() + _WAIT_SEC
    while True:
        overview = load_index(directory).overview
        before_us = takewhile(lambda attempt: attempt.process != own.start.process, overview.attempts)
        undecided = (attempt for attempt in before_us if attempt.means_to_train and not attempt.is_training)
        if time.monotonic() > deadline or not any(_is_sibling(it, own) for it in undecided):
            return tags_of_siblings(overview, own)
        time.sleep(_POLL_SEC)


def _is_sibling(attempt: AttemptInfo, settings: RunSettings) -> bool:
    own = settings.start
    if attempt.ended or attempt.process_started_at is None or attempt.process == own.process:
        return False
    if settings.takes_over and attempt.rank == own.rank and attempt.is_training:
        return False  # it is a predecessor, and has been told to stop
    alive = is_alive(attempt)
    if alive is not None:
        return alive
    # We cannot look at another host's processes. One from the same start of the same job lives as we do.
    is_same_start = (attempt.job_id, attempt.restart) == (own.job_id, own.restart)
    return is_same_start and attempt.rank != own.rank
