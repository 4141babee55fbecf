"""What a log holds, in brief: all that is needed to resume it or to describe it."""

from dataclasses import dataclass, field, replace
from itertools import repeat

from vissl_tb.common.typed_json import stored_as
from vissl_tb.log.format.entries import ALERTS_TAG, HPARAMS_PREFIX, Points
from vissl_tb.log.format.notes import (
    AlertNote,
    ArchivedRunNote,
    CopiedHistoryNote,
    Note,
    StartNote,
    StopNote,
    SubRunNote,
    TimeSpentNote,
)
from vissl_tb.log.read.records import Damage, Position
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.read.step_ranges import StepRanges
from vissl_tb.log.read.timeline import AttemptStart, Change, Timeline

_MOST_ALERTS, _MOST_WITH_DETAILS = 200, 10


@dataclass
class AttemptInfo(StartNote):
    """One process's time as the log's writer. `ended` stays empty if it was killed, or still runs."""

    started: float = 0.0
    last_write: float = 0.0
    start_step: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    ended: str = ""
    cause: str = ""
    foreign: bool = False
    first_write: float | None = None  # when `first_step` was logged
    time_spent: TimeSpentNote = stored_as("spent", default_factory=TimeSpentNote)

    def has_finished(self, log_end: int | None) -> bool:
        """It closed with no error and no signal, and not short of `max_steps`."""
        reached = (-1 if log_end is None else log_end) + self.time_spent.step_size
        return (
            self.ended == "closed"
            and not self.cause
            and (self.max_steps is None or reached >= self.max_steps)
        )


@dataclass
class LogOverview:
    """A fold over a timeline's changes.

    `latest` has every tag that has a record, in order of first appearance, with the step and value of
    its newest point. After steps 0-7 of `a`, step 2 of `b` and a rewind to 5, it is
    `{"a": None, "b": (2, value)}`: the newest point of `a` is gone. `ceilings` is then `{"a": 4}`.
    """

    attempts: list[AttemptInfo] = field(default_factory=list)
    _latest: dict[str, tuple[int, float] | None] = stored_as("latest", default_factory=dict)
    ceilings: dict[str, int] = field(default_factory=dict)  # of tags whose newest point is not their highest
    unordered: list[str] = field(default_factory=list)  # tags whose steps have gone backwards
    sub_runs: list[str] = field(default_factory=list)
    alerts: list[AlertNote] = field(default_factory=list)  # the latest ones, whatever was rewound
    step_ranges: StepRanges = stored_as("spans", default_factory=StepRanges)
    end: int | None = None  # no point that survives is after this step
    stride: int = 1  # the longest pause between two steps of one attempt
    has_rewind: bool = False
    readable_tag_count: int | None = stored_as(
        "sound_tags", default=None
    )  # after damage: how many of `latest` TensorBoard has certainly read
    archives: list[str] = stored_as("kept", default_factory=list)  # the folders of earlier runs
    has_copied_history: bool = stored_as("is_restated", default=False)  # a branch has its parent's history

    def __post_init__(self) -> None:
        self._is_in_copied_history = False
        self._newest: Points | None = None  # not yet in `_latest`: the next step mostly has the same tags

    @property
    def latest(self) -> dict[str, tuple[int, float] | None]:
        if self._newest is not None:
            self._fold_newest()
        return self._latest

    def timeline(self) -> Timeline:
        """One that goes on from here."""
        return Timeline(len(self.attempts), self.attempts[-1].started if self.attempts else None)

    def apply(self, change: Change) -> None:
        if isinstance(change, Points):
            self.add_points(change)
        elif isinstance(change, Position):
            self.step_ranges.close(change, len(self.latest))
        elif isinstance(change, AttemptStart):
            self._begin(change)
        elif isinstance(change, Note):
            self._add_note(change)
        elif isinstance(change, Damage):
            self.limit_readable_tags(None if change.is_tail else len(self.latest))
        elif isinstance(change, Rewind):
            self._rewind(change)

    def add_points(self, points: Points) -> None:
        step, wall_time, tags, _, scalar = points
        if self.end is not None and step < self.end:
            self._note_disorder(step, tags)
        if self._newest is not None and self._newest.tags != tags:
            self._fold_newest()
        self._newest = points
        if not tags[0].startswith(HPARAMS_PREFIX):  # these have no place on the step axis
            self.step_ranges.cover(step)
            # Other writers' texts and graphs mostly have no step of their own.
            if not self._is_in_copied_history and (
                scalar or not (self.attempts[-1].foreign or tags[0] == ALERTS_TAG)
            ):
                self._advance(step, wall_time)
            elif tags[0] != ALERTS_TAG:
                self.end = step if self.end is None else max(self.end, step)

    @property
    def training(self) -> AttemptInfo | None:
        """The last attempt, but for those that only added to the log, as an evaluation does."""
        return next((it for it in reversed(self.attempts) if it.foreign or it.start_step is not None), None)

    def highest(self, tag: str) -> int | None:
        """No point of this tag that survives is after this step."""
        latest = self.latest.get(tag)
        steps = (latest[0] if latest else None, self.ceilings.get(tag))
        return max((step for step in steps if step is not None), default=None)

    def _fold_newest(self) -> None:
        assert self._newest is not None
        step, _, tags, values, _ = self._newest
        self._newest = None
        self._latest.update(zip(tags, zip(repeat(step), values, strict=False), strict=True))

    def _note_disorder(self, step: int, tags: tuple[str, ...]) -> None:
        for tag in tags:
            if (highest := self.highest(tag)) is not None and highest > step:
                if tag not in self.unordered:
                    self.unordered.append(tag)
                self.ceilings[tag] = highest

    def _advance(self, step: int, wall_time: float) -> None:
        if self.end is None or step > self.end:
            self.end = step
        attempt = self.attempts[-1]
        if wall_time > attempt.last_write:
            attempt.last_write = wall_time
        if attempt.start_step is not None and step < attempt.start_step:
            return
        if attempt.last_step is None:
            attempt.first_step = attempt.last_step = step
            attempt.first_write = wall_time
        elif step > attempt.last_step:
            if step - attempt.last_step > self.stride:
                self.stride = step - attempt.last_step
            attempt.last_step = step

    def _begin(self, start: AttemptStart) -> None:
        note = start.note or StartNote()
        attempt = AttemptInfo(**vars(note), start_step=start.start_step, foreign=start.note is None)
        attempt.started = attempt.last_write = start.wall_time
        self.attempts[start.number - 1 :] = [attempt]
        self.alerts = [alert for alert in self.alerts if alert.attempt < start.number]
        self.limit_readable_tags(note.readable_tag_count)

    def _add_note(self, note: Note) -> None:
        body = note.body
        if isinstance(body, SubRunNote) and body.name not in self.sub_runs:
            self.sub_runs.append(body.name)
        elif isinstance(body, ArchivedRunNote):
            self.archives.append(body.name)
        elif isinstance(body, CopiedHistoryNote):
            self._is_in_copied_history, self.has_copied_history = body.begins, not body.begins
        elif isinstance(body, AlertNote):
            self._add_alert(replace(body, attempt=len(self.attempts)))
        elif isinstance(body, TimeSpentNote) and self.attempts:
            attempt = self.attempts[-1]
            attempt.time_spent, attempt.last_write = body, max(attempt.last_write, note.wall_time)
        elif isinstance(body, StopNote) and self.attempts:
            attempt = self.attempts[-1]
            attempt.last_write = max(attempt.last_write, note.wall_time)
            attempt.ended, attempt.cause = body.ended, body.cause
            if body.last_step is not None:
                self._advance(body.last_step, note.wall_time)

    def _add_alert(self, alert: AlertNote) -> None:
        self.alerts = [*self.alerts[-_MOST_ALERTS:], alert]
        for older in self.alerts[:-_MOST_WITH_DETAILS]:  # the index is written often; the event file has all
            older.details = ""

    def _rewind(self, rewind: Rewind) -> None:
        if rewind.is_for_all_tags:
            self.has_rewind = True
            if self.end is not None:
                self.end = min(self.end, rewind.step - 1)
        self.step_ranges.rewind(rewind)
        for tag in rewind.affected(self.latest):
            if (highest := self.highest(tag)) is not None and rewind.supersedes(tag, highest):
                self.ceilings[tag] = rewind.first_superseded(tag) - 1
                if (latest := self.latest[tag]) is not None and rewind.supersedes(tag, latest[0]):
                    self.latest[tag] = None

    def limit_readable_tags(self, count: int | None) -> None:
        if count is not None and (self.readable_tag_count is None or count < self.readable_tag_count):
            self.readable_tag_count = count
