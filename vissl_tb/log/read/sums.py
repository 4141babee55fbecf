"""Finds the running sums that a log holds for the step before a resume."""

from pathlib import Path

from vissl_tb.log.format.notes import Note, SumsNote
from vissl_tb.log.read.records import BEGINNING
from vissl_tb.log.read.tags import StepRanges
from vissl_tb.log.read.timeline import AttemptStart, Timeline


def sums_before(log: Path, ranges: StepRanges, start_step: int) -> SumsNote | None:
    """Return the surviving note of the step just before `start_step`, or None. This reads from the end."""
    starts = [BEGINNING, *(step_range.end for step_range in ranges.closed)]
    superseded_from = start_step
    for start, step_range in reversed(list(zip(starts, ranges.closed, strict=False))):
        if step_range.low >= start_step:
            continue
        changes = [
            it
            for it in Timeline(attempt=1).read(log, start, step_range.end)
            if isinstance(it, Note | AttemptStart)
        ]
        for change in reversed(changes):
            if isinstance(change, AttemptStart):
                superseded_from = min(
                    superseded_from, start_step if change.start_step is None else change.start_step
                )
            elif isinstance(note := change.body, SumsNote) and note.step < superseded_from:
                return note if note.step + note.step_size >= start_step else None
    return None
