"""What a log holds, in brief: its attempts, and each tag's latest point.

This is all that is needed to resume a log or to describe it. The index file is a saved `LogOverview`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat

from vissl_tb.common.typed_json import stored_as
from vissl_tb.log.format.entries import (
    ALERTS_TAG,
    HPARAMS_PREFIX,
    TIMED_PREFIXES,
    Column,
    Points,
    ScalarColumns,
)
from vissl_tb.log.format.notes import (
    AlertNote,
    ArgsNote,
    ClockNote,
    CopiedHistoryNote,
    ExitNote,
    HparamsCallNote,
    HparamsNote,
    Note,
    ProvenanceNote,
    ReopenNote,
    RewindNote,
    SavedNote,
    SharedFailureNote,
    StartNote,
    StopNote,
    SubRunNote,
    SumsNote,
    ThreadNote,
    TimeSpentNote,
)
from vissl_tb.log.read.attempts import AttemptInfo
from vissl_tb.log.read.records import Damage, Position
from vissl_tb.log.read.tags import LOWEST, StepRanges, StepSpread, TagSummary, progress_tag
from vissl_tb.log.read.timeline import AttemptStart, Change, Event, Rewind, Timeline, columns_of

# The index is written at every sync, so it must stay small. The event files have everything.
_MOST_ALERTS, _MOST_ALERTS_WITH_DETAILS = 200, 10
_MOST_SAVES = 4
_ATTEMPTS_NEVER_FOLDED = 20  # the latest ones
_MOST_UNSUMMARIZED_EVENTS, _MOST_UNSUMMARIZED_POINTS = 2048, 50_000


@dataclass
class LogOverview:
    """Sums up a `Timeline`. Give each of its changes to `apply`.

    `latest` has every tag that has a record, in order of first appearance, with the step and value of
    its newest point. After steps 0-7 of `a`, step 2 of `b` and a rewind to 5, it is
    `{"a": None, "b": (2, value)}`: the newest point of `a` is gone. `ceilings` is then `{"a": 4}`.
    """

    _attempts: list[AttemptInfo] = stored_as("attempts", default_factory=list)
    _latest: dict[str, tuple[int, float] | None] = stored_as("latest", default_factory=dict)
    # The highest step that may be left of a tag, where that is not the step of its newest point.
    ceilings: dict[str, int] = field(default_factory=dict)
    unordered: list[str] = field(default_factory=list)  # tags whose steps have gone backwards
    sub_runs: list[str] = field(default_factory=list)
    alerts: list[AlertNote] = field(default_factory=list)  # the latest ones; a rewind takes none away
    step_ranges: StepRanges = stored_as("spans", default_factory=StepRanges)
    # How far the training has come: the last clock, or with no clock the last step of the progress tag.
    _end: int | None = stored_as("end", default=None)
    stride: int = 1  # the longest distance between two logged steps of one attempt
    # TensorBoard stops reading a file at damage. It has certainly seen this many of `latest`; None is all.
    readable_tag_count: int | None = stored_as("sound_tags", default=None)
    has_copied_history: bool = stored_as("is_restated", default=False)  # a branch has its parent's points
    _summaries: dict[str, TagSummary] = stored_as("summaries", default_factory=dict)
    hparams_json: str | None = None
    args_json: str | None = None  # as in the latest `ArgsNote`
    hparams_calls: list[str] = field(default_factory=list)  # as the `HparamsCallNote`s say
    saves: list[SavedNote] = field(default_factory=list)  # the latest ones that no resume has abandoned
    threads: dict[str, str] = field(default_factory=dict)  # by tag, as the `ThreadNote`s say
    has_sums: bool = False  # it holds a `SumsNote`
    non_scalar_tags: list[str] = field(default_factory=list)  # their values in `latest` are checksums
    # When the run last started over. A tag that has not been logged since is left over from the archived run.
    started_over_at: float = 0.0

    def __post_init__(self) -> None:
        self._is_in_copied_history = False
        # Not yet entered in `_latest`, because the next step mostly has the same tags and replaces it.
        self._newest: Points | None = None
        # Summing up many events at once is far cheaper. The garbage collector passes over plain tuples.
        self._unsummarized: list[Event] = []
        self._unsummarized_points = 0
        self.attempt_count = sum(1 + attempt.folded for attempt in self._attempts)
        self.top: int = LOWEST
        self._find_top()

    @property
    def latest(self) -> dict[str, tuple[int, float] | None]:
        self._enter_newest()
        return self._latest

    @property
    def summaries(self) -> dict[str, TagSummary]:
        self._summarize()
        return self._summaries

    @property
    def attempts(self) -> list[AttemptInfo]:
        self._summarize()
        return self._attempts

    @property
    def end(self) -> int | None:
        self._summarize()
        return self._end

    @property
    def training(self) -> AttemptInfo | None:
        """Return the last attempt that trained, passing over those that only added to the log."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.is_training), None)

    def highest(self, tag: str) -> int | None:
        """Return a step that no surviving point of this tag is after, or None if it has no point."""
        latest = self.latest.get(tag)
        steps = (latest[0] if latest else None, self.ceilings.get(tag))
        return max((step for step in steps if step is not None), default=None)

    def timeline(self) -> Timeline:
        """Make a timeline that goes on from the end of what this overview covers."""
        return Timeline(self.attempt_count, self._attempts[-1].started if self._attempts else None)

    def apply(self, change: Change) -> None:
        if isinstance(change, Points):
            self.add_points(change)
        elif isinstance(change, ScalarColumns):
            self._add_columns(change.by_tag)
        elif isinstance(change, Position):
            self.step_ranges.close(change, len(self.latest))
        elif isinstance(change, AttemptStart):
            self._start_attempt(change)
        elif isinstance(change, Note):
            self._add_note(change)
        elif isinstance(change, Damage):
            self.limit_readable_tags(None if change.is_tail else len(self.latest))
        elif isinstance(change, Rewind):
            self._rewind(change)

    def add_points(self, points: Points) -> None:
        step, wall_time, tags, values, scalar, clock = points
        if step < self.top:
            self._note_disorder(step, tags)
        else:
            self.top = step
        if self._newest is not None and self._newest.tags != tags:
            self._enter_newest()
        self._newest = points
        self._unsummarized.append((step, wall_time, tags, tuple(values), scalar, clock))
        self._unsummarized_points += len(tags)
        if (
            len(self._unsummarized) > _MOST_UNSUMMARIZED_EVENTS
            or self._unsummarized_points > _MOST_UNSUMMARIZED_POINTS
        ):
            self._summarize()
        if tags[0].startswith(HPARAMS_PREFIX):  # these have no place on the step axis
            return
        self.step_ranges.cover(step)
        attempt = self._attempts[-1]
        # Copied points are no attempt's work. Other writers' texts and graphs mostly have no real step.
        if self._is_in_copied_history or (not scalar and (attempt.foreign or tags[0] == ALERTS_TAG)):
            return
        if wall_time - (attempt.last_point_at or wall_time) > attempt.longest_pause_sec:
            attempt.longest_pause_sec = wall_time - (attempt.last_point_at or wall_time)
        attempt.last_point_at = wall_time
        if wall_time > attempt.last_write:
            attempt.last_write = wall_time
        if attempt.has_clock:
            self._advance(step if clock is None else clock, wall_time)

    def inherit(self, history: "LogOverview") -> None:
        """Take in the overview of the points that a branch has copied from its parent."""
        self.latest.update({tag: point for tag, point in history.latest.items() if tag not in self.latest})
        for tag, old in history.summaries.items():
            own = self.summaries.get(tag)
            self.summaries[tag] = old if own is None else own.after(old)
        self._end = max((end for end in (self.end, history.end) if end is not None), default=None)
        self.top = max(self.top, history.top)
        self.has_copied_history = True
        self.step_ranges.cover(LOWEST)
        self.step_ranges.cover(max(history.top, 0))

    def limit_readable_tags(self, count: int | None) -> None:
        if count is not None and (self.readable_tag_count is None or count < self.readable_tag_count):
            self.readable_tag_count = count

    def _enter_newest(self) -> None:
        if self._newest is not None:
            step, _, tags, values, _, _ = self._newest
            self._newest = None
            self._latest.update(zip(tags, zip(repeat(step), values, strict=False), strict=True))

    def _summarize(self) -> None:
        if not self._unsummarized:
            return
        events, self._unsummarized, self._unsummarized_points = self._unsummarized, [], 0
        new = {tag for event in events if not event[4] for tag in event[2]} - self._summaries.keys()
        self.non_scalar_tags += sorted(new.difference(self.non_scalar_tags)) if new else ()
        has_clock = self._attempts[-1].has_clock and not self._is_in_copied_history
        off_clock = {tag for tags in {it[2] for it in events if it[5] is not None} for tag in tags}
        self._sum_up(columns_of(events), has_clock=has_clock, off_clock=off_clock)

    def _add_columns(self, packed: Mapping[str, Column]) -> None:
        """Take in scalars that were read in bulk, and so have no clock."""
        self._summarize()
        attempt, columns, steps = self._attempts[-1], {}, list[int]()
        for tag, (packed_steps, values, wall_times) in packed.items():
            if (listed := list(packed_steps)) != steps:
                steps, is_sorted = listed, listed == sorted(listed)
                for step in (min(steps), max(steps)):
                    self.step_ranges.cover(step)
            columns[tag] = Column(steps, list(values), wall_times)
            highest = self.highest(tag)
            if not is_sorted or (highest is not None and highest > steps[0]):
                self.unordered += [tag] if tag not in self.unordered else []
                self.ceilings[tag] = max(max(steps), LOWEST if highest is None else highest)
            self._latest[tag] = steps[-1], values[-1]
            attempt.last_point_at = attempt.last_write = max(attempt.last_write, wall_times[-1])
        self.top = max(self.top, self.step_ranges.high)
        self._sum_up(columns, has_clock=False, off_clock=set())

    def _sum_up(self, columns: Mapping[str, Column], *, has_clock: bool, off_clock: set[str]) -> None:
        counted: Sequence[int] = ()
        for tag, column in columns.items():
            if column.steps != counted:  # the tags of one event share their steps
                counted, spread = column.steps, StepSpread.of(column.steps)
            old = self._summaries.get(tag) or TagSummary.before(column)
            is_on_clock = has_clock and tag not in off_clock
            self._summaries[tag] = old.with_points(column, spread, self.attempt_count, is_on_clock)
        if not has_clock:
            self._advance_by_progress_tag()

    def _advance_by_progress_tag(self) -> None:
        """Note how far an attempt with no clock has come."""
        attempt, others = self._attempts[-1], set(self.non_scalar_tags)
        own = {
            tag: summary
            for tag, summary in self._summaries.items()
            if summary.attempt == self.attempt_count and not tag.startswith((HPARAMS_PREFIX, *TIMED_PREFIXES))
        }
        scalars = {tag: summary for tag, summary in own.items() if tag not in others}
        if (tag := progress_tag(scalars if scalars or attempt.foreign else own)) is None:
            return
        summary = own[tag]
        has_begun = attempt.start_step is None or summary.highest >= attempt.start_step
        if has_begun and not self._is_in_copied_history:
            attempt.first_step = max(summary.first_step, attempt.start_step or summary.first_step)
            attempt.first_write, attempt.last_step = summary.first_write, summary.highest
            self.stride = max(self.stride, summary.longest_stride)
        if (attempt.is_training and has_begun) or self._is_in_copied_history or self._end is None:
            self._end = summary.highest
        elif self.training is None:  # an evaluation says nothing of a training's progress
            self._end = max(self._end, summary.highest)

    def _find_top(self) -> None:
        """Set `top` to a step that no surviving point of any axis is after."""
        steps = [self._end, *map(self.highest, self.latest)]
        self.top = max((step for step in steps if step is not None), default=LOWEST)

    def _note_disorder(self, step: int, tags: tuple[str, ...]) -> None:
        for tag in tags:
            if (highest := self.highest(tag)) is not None and highest > step:
                if tag not in self.unordered:
                    self.unordered.append(tag)
                self.ceilings[tag] = highest

    def _advance(self, step: int, wall_time: float) -> None:
        """Note that the current attempt has reached this step."""
        if self._end is None or step > self._end:
            self._end = step
        attempt = self._attempts[-1]
        if attempt.start_step is not None and step < attempt.start_step:
            return
        if attempt.last_step is None:
            attempt.first_step = attempt.last_step = step
            attempt.first_write = wall_time
        elif step > attempt.last_step:
            if step - attempt.last_step > self.stride:
                self.stride = step - attempt.last_step
            attempt.last_step = step

    def _start_attempt(self, start: AttemptStart) -> None:
        self._summarize()  # those points belong to the attempt before
        note = start.note or StartNote()
        attempt = AttemptInfo(**vars(note), start_step=start.start_step, foreign=start.note is None)
        attempt.started = attempt.last_write = start.wall_time
        if start.number == self.attempt_count:  # it is writing its records again
            self.attempts[-1] = attempt
            self.alerts = [alert for alert in self.alerts if alert.attempt < start.number]
        else:
            self.attempts.append(attempt)
            self.attempt_count += 1
            self._fold_old_attempt()
        self.limit_readable_tags(note.readable_tag_count)

    def _fold_old_attempt(self) -> None:
        """Keep the list short for programs that open and close a writer for every point."""
        index = len(self.attempts) - _ATTEMPTS_NEVER_FOLDED - 1
        if index > 0 and self.attempts[index - 1].can_be_folded and self.attempts[index].can_be_folded:
            later = self.attempts.pop(index)
            self.attempts[index - 1].fold_in(later)

    def _add_note(self, note: Note) -> None:
        body = note.body
        self._summarize()
        if self._attempts:
            self._add_to_attempt(self._attempts[-1], note)
        if isinstance(body, SubRunNote) and body.name not in self.sub_runs:
            self.sub_runs.append(body.name)
        elif isinstance(body, SavedNote):
            earlier = [save for save in self.saves if save.step != self._end]
            self.saves = [*earlier[-_MOST_SAVES:], SavedNote(self._end, note.wall_time)]
        elif isinstance(body, HparamsNote) and (body.replaces or self.hparams_json is None):
            if self.hparams_json is not None and self._attempts:
                self._attempts[-1].replaced_hparams = self._attempts[-1].replaced_hparams or self.hparams_json
            self.hparams_json = body.as_json
        elif isinstance(body, SumsNote):
            self.has_sums = True
            self.step_ranges.cover(body.step)
        elif isinstance(body, ArgsNote):
            self.args_json = body.as_json
        elif isinstance(body, ThreadNote):
            self.threads |= dict.fromkeys(body.tags, body.name)
        elif isinstance(body, HparamsCallNote):
            self.hparams_calls.append(body.name)
        elif isinstance(body, CopiedHistoryNote):
            self._is_in_copied_history, self.has_copied_history = body.begins, not body.begins
        elif isinstance(body, AlertNote):
            self._add_alert(replace(body, attempt=self.attempt_count, wall_time=note.wall_time))
        elif isinstance(body, SharedFailureNote):
            for alert in self.alerts:
                alert.is_shared |= alert.kind == "failure" and alert.attempt == self.attempt_count

    def _add_to_attempt(self, attempt: AttemptInfo, note: Note) -> None:
        body = note.body
        if isinstance(body, TimeSpentNote | StopNote):
            attempt.last_write = max(attempt.last_write, note.wall_time)
        if isinstance(body, RewindNote):
            if body.archive and not body.goes_on:
                self.started_over_at = note.wall_time
            if body.start_step is not None:
                self._note_start_step(attempt, body.start_step)
        elif isinstance(body, ClockNote):  # its points so far may have been on any axis
            attempt.has_clock, attempt.first_step, attempt.last_step = True, None, None
            if attempt.is_training and self._end is not None:
                self._end = min(self._end, body.step - 1)
        elif isinstance(body, SavedNote) and attempt.has_clock and body.step is not None:
            self._end = body.step
        elif isinstance(body, ProvenanceNote):
            attempt.provenance = body
        elif isinstance(body, TimeSpentNote):
            attempt.time_spent = body
        elif isinstance(body, StopNote):
            attempt.ended, attempt.cause, attempt.at_exit = body.ended, body.cause, body.at_exit
            attempt.is_early_stop = body.is_early_stop
            if body.last_step is not None:
                self._advance(body.last_step, note.wall_time)
        elif isinstance(body, ReopenNote):
            attempt.ended, attempt.cause, attempt.at_exit = "", "", False
        elif isinstance(body, ExitNote):
            attempt.exit_cause = body.cause

    def _note_start_step(self, attempt: AttemptInfo, start: int) -> None:
        attempt.start_step, attempt.first_step, attempt.last_step = start, None, None
        self.saves = [save for save in self.saves if save.step is not None and save.step < start]
        if self._end is not None:
            self._end = min(self._end, start - 1)
        if not attempt.has_clock:
            self._advance_by_progress_tag()

    def _add_alert(self, alert: AlertNote) -> None:
        self.alerts = [*self.alerts[-_MOST_ALERTS:], alert]
        for older in self.alerts[:-_MOST_ALERTS_WITH_DETAILS]:
            older.details = ""

    def _rewind(self, rewind: Rewind) -> None:
        self.step_ranges.rewind(rewind)
        has_lost_top = rewind.is_for_all_tags
        for tag in rewind.affected(self.latest):
            if (highest := self.highest(tag)) is not None and rewind.supersedes(tag, highest):
                self._rewind_tag(tag, rewind.first_superseded(tag))
                # Other writers' logs are rewound one tag at a time, which would make this quadratic.
                has_lost_top |= highest == self.top and not self.attempts[-1].foreign
        if rewind.is_for_all_tags and self.end is not None:
            self._end = min(self.end, rewind.step - 1)
        if has_lost_top:
            self._find_top()

    def _rewind_tag(self, tag: str, step: int) -> None:
        self.ceilings[tag] = step - 1
        if (latest := self.latest[tag]) is not None and latest[0] >= step:
            self.latest[tag] = None
        if (summary := self.summaries.pop(tag, None)) and (summary := summary.rewound_to(step)):
            self.summaries[tag] = summary
