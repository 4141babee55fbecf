"""Keeps the running sums behind `AGGREGATE` and `LOG_TOTALS`, on rank 0, and finds them again in a resume.

They cannot live in the hook's state, because only one rank saves that. So they go into the log, as a note at
each flush, and a resume loads the note of the step before its start.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vissl_tb.common.records import Reduction, Scalars, StepValues
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.notes import Note, SumsNote
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.records import BEGINNING
from vissl_tb.log.read.tags import StepRanges
from vissl_tb.log.read.timeline import AttemptStart, Timeline
from vissl_tb.log.write.ownership import SumSettings
from vissl_tb.log.write.run_writer import RunWriter

_TOTAL_TAGS = ("Training/Samples_seen", "Training/Tokens_seen")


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


class Accumulator:
    """Takes each step's merged values in order, and gives the tags of each written step.

    Only the event log's thread uses it.
    """

    def __init__(self, settings: SumSettings, run: RunWriter, reporter: WarningReporter) -> None:
        self._settings, self._run, self._reporter = settings, run, reporter
        self._wall_time = 0.0
        self._calls = 0  # of `on_step` in this attempt, on each rank
        self._has_values = self._has_due_tags = self._is_written = False
        self._sums = self._sums_at_start(run.settings.start_step)
        self._is_noted = not run.settings.start_step  # a branch or a new job must get its own copy

    def add(self, record: StepValues) -> Iterator[Scalars]:
        """Take in one record, and yield the tags of the step before it if they are due."""
        sums = self._sums
        if record.step != sums.step:
            yield from self.due_tags()
            self._is_written = self._settings.is_written(sums.step, record.step)
            sums.step, sums.step_size = (
                record.step,
                max(1, record.step - sums.step) if self._has_values else 1,
            )
        self._wall_time, self._has_values, self._is_noted = record.wall_time, True, False
        self._has_due_tags = self._is_written
        if record.reduction is Reduction.STEP_SUM:
            self._add_amounts(*record.values)
        elif sums.window is not None and record.weight[0] > 0:
            for tag, value in zip(record.tags, record.values, strict=True):
                _add_to_window(sums.window, tag[:-1], value, record.weight[0])

    def due_tags(self) -> Iterator[Scalars]:
        """Yield the latest step's statistics and totals if it is a written one, and begin a new window."""
        if not self._has_due_tags:
            return
        sums, self._has_due_tags, found = self._sums, False, {}
        for tag, (total, weight, low, high) in (sums.window or {}).items():
            values = {"mean": total / weight, "min": low, "max": high}
            found.update({f"{tag}/{name}": values[name] for name in self._settings.statistics})
        found.update(sums.totals or {})
        sums.window = {} if self._settings.statistics else None
        if found:
            yield Scalars(sums.step, self._wall_time, tuple(found), tuple(found.values()))

    def last_tags(self) -> Iterator[Scalars]:
        """Yield the tags of the step that has turned out to be the last. Call `note` first."""
        self._has_due_tags = self._has_values and not self._is_written
        yield from self.due_tags()

    def note(self) -> None:
        """Put the sums into the log, unless it has them. Call `due_tags` first."""
        if not self._is_noted:
            self._is_noted = True
            self._run.add_note(self._sums)

    def warn_if_unused(self) -> None:
        if not self._has_values and self._run.overview.attempts[-1].last_step is not None:
            message = (
                "AGGREGATE and LOG_TOTALS wrote nothing, since they need on_step to be called at each step"
            )
            self._reporter.warn("no steps", message)

    def _add_amounts(
        self, samples: float, tokens: float, has_samples: float, has_tokens: float, ranks: float, calls: float
    ) -> None:
        sums, self._calls = self._sums, self._calls + bool(ranks)  # a step's later calls count no rank
        if calls != self._calls * ranks:
            self._calls, sums.totals, sums.window = round(calls / ranks), None, None
            cause = f"the merge has lost a step before step {sums.step}, or the ranks call on_step unevenly"
            self._reporter.warn(
                "lost sums", f"{cause}. So that window has no statistics, and the totals end."
            )
        for tag, amount, is_given in zip(
            _TOTAL_TAGS, (samples, tokens), (has_samples, has_tokens), strict=True
        ):
            if sums.totals is not None and is_given:
                sums.totals[tag] = sums.totals.get(tag, 0.0) + amount

    def _sums_at_start(self, start_step: int | None) -> SumsNote:
        settings = self._settings
        found = self._load(start_step) if start_step else None
        # Steps may count from 1, and then there is nothing before the first.
        is_fresh = start_step == 0 or (
            start_step == 1 and found is None and (self._run.overview.end or 0) <= 0
        )
        sums = found or SumsNote((start_step or 0) - 1, totals={} if is_fresh else None)
        if is_fresh or (start_step and settings.is_written(start_step - 2, start_step - 1)):
            sums.window = {}
        sums.window = sums.window if settings.statistics else None
        sums.totals = sums.totals if settings.has_totals else None
        remedy = "That needs the option on from the first step, and state_dict() or flush() at each save."
        if start_step and settings.has_totals and sums.totals is None:
            message = f"no totals are written, as the log has none for the step before {start_step}. {remedy}"
            self._reporter.warn("no totals", message)
        if start_step and settings.statistics and sums.window is None:
            message = f"the first window gets no AGGREGATE tags, as the steps before {start_step} are lost."
            self._reporter.warn("no window", f"{message} {remedy}")
        return sums

    def _load(self, start_step: int) -> SumsNote | None:
        run, found = self._run, None
        with suppress(OSError):
            if run.overview.has_sums:
                found = sums_before(run.directory, run.file.previous_step_ranges, start_step)
        for log in self._settings.earlier_logs:
            with suppress(OSError):
                if found is None and (overview := load_index(log).overview).has_sums:
                    found = sums_before(log, overview.step_ranges, start_step)
        is_whole = found is not None and all(
            len(it) == 4 and it[1] > 0 for it in (found.window or {}).values()
        )
        return found if is_whole else None


def _add_to_window(window: dict[str, list[float]], tag: str, value: float, weight: float) -> None:
    sums = window.get(tag)
    if sums is None:
        window[tag] = [value * weight, weight, value, value]
        return
    sums[0] += value * weight
    sums[1] += weight
    # A NaN must stay visible, and `min` would keep or drop it by its place.
    if value < sums[2] or math.isnan(value):
        sums[2] = value
    if value > sums[3] or math.isnan(value):
        sums[3] = value
