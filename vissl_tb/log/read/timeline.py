"""Turns a log's records into a sequence of changes: an attempt starts, points are added, or a rewind.

The index, the CSV mirror, the projector and every reader follow this one sequence, and only `Rewind` says
what is superseded. So they agree on what a log means.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vissl_tb.common.records import INT64_LIMIT
from vissl_tb.log.format.entries import (
    HPARAMS_PREFIX,
    Column,
    Entry,
    ForeignFile,
    Points,
    ScalarColumns,
    Stepless,
)
from vissl_tb.log.format.notes import CopiedHistoryNote, Note, RewindNote, StartNote
from vissl_tb.log.read.records import BEGINNING, Damage, Position, read_log

if TYPE_CHECKING:
    from vissl_tb.log.format.decoder import Decoder

NEVER = INT64_LIMIT  # above every step
# `Points`, or a plain tuple with its fields.
Event = tuple[int, float, tuple[str, ...], Sequence[float], bool, int | None]


@dataclass(frozen=True)
class Rewind:
    """Supersedes the points before it in the log: from `step` on for all tags, and per tag by `by_tag`.

    A resume at step 5 is `Rewind(5)`. If another writer starts a file with `loss` at step 7, that is
    `Rewind(by_tag={"loss": 7})`. `Rewind()` supersedes nothing.
    """

    step: int = NEVER
    by_tag: Mapping[str, int] = field(default_factory=dict)

    def first_superseded(self, tag: str) -> int:
        """Return the lowest step at which this tag's points are superseded, or `NEVER`."""
        if tag.startswith(HPARAMS_PREFIX):  # both of TensorBoard's servers keep a run's first ones
            return NEVER
        return min(self.step, self.by_tag.get(tag, NEVER))

    def supersedes(self, tag: str, step: int) -> bool:
        return step >= self.first_superseded(tag)

    @property
    def is_for_all_tags(self) -> bool:
        return self.step != NEVER

    @property
    def lowest_step(self) -> int:
        """Return the step below which no tag loses a point."""
        return min([self.step, *self.by_tag.values()])

    def affected(self, tags: Collection[str]) -> Iterable[str]:
        """Return those of `tags` that may lose points, without visiting the others."""
        return tags if self.is_for_all_tags else [tag for tag in self.by_tag if tag in tags]

    def combined_with(self, other: "Rewind") -> "Rewind":
        """Return a rewind that supersedes all that either of the two does."""
        lowered = {tag: min(step, self.by_tag.get(tag, NEVER)) for tag, step in other.by_tag.items()}
        return Rewind(min(self.step, other.step), {**self.by_tag, **lowered})


class UpcomingRewinds:
    """The rewinds that are still ahead of a reader who goes through a log for the second time.

    A point survives unless `combined` supersedes it. Call `pass_one` on reaching each rewind.
    """

    def __init__(self, rewinds: Sequence[Rewind]) -> None:
        self._step = NEVER
        self._by_tag: dict[str, int] = {}
        self._undo: list[Rewind] = []  # for each rewind, last first: the limits that it has lowered
        for rewind in reversed(rewinds):
            before = {tag: self._by_tag.get(tag, NEVER) for tag in rewind.by_tag}
            self._undo.append(Rewind(self._step, before))
            self._step = min(self._step, rewind.step)
            self._by_tag.update({tag: min(step, before[tag]) for tag, step in rewind.by_tag.items()})
        self.combined = Rewind(self._step, self._by_tag)

    def pass_one(self) -> None:
        if self._undo:
            before = self._undo.pop()
            self._by_tag.update(before.by_tag)
            self.combined = Rewind(before.step, self._by_tag)


class AttemptStart(NamedTuple):
    """What follows is the work of attempt `number`, counted from 1.

    A number comes twice if an attempt had to write everything again, in a new file.
    """

    number: int
    wall_time: float
    start_step: int | None
    note: StartNote | None  # None for another writer's attempt


Change = Points | ScalarColumns | Rewind | AttemptStart | Note | Stepless | Damage | Position


class Timeline:
    """Interprets one log's entries, in order.

    Apply the changes in order, and let a later point replace an earlier one of the same tag and step. What
    is left are the curves of an unbroken run. Steps 0-7, a resume at step 5, and then steps 5-6 give:

        AttemptStart(1)  Rewind(0)  Points(0) ... Points(7)  AttemptStart(2)  Rewind(5)  Points(5)  Points(6)

    Other writers resume in a new file, and need not say from where. In such a file each tag's first point
    rewinds that tag, as it does in TensorBoard's default server.

    To go on from the middle of one of our own attempts, give that attempt's number and start time.
    """

    def __init__(
        self, attempt: int = 0, started: float | None = None, decoder: "Decoder | None" = None
    ) -> None:
        from vissl_tb.log.format.decoder import Decoder  # it imports protobuf, which an index does without

        self.attempt = attempt
        self.is_in_copied_history = False
        self.decoder = decoder or Decoder()
        self._started = started
        self._is_between_attempts = not attempt
        self._file_began: float | None = None
        self._foreign_tags: set[str] | None = None  # in another writer's file: those seen so far
        self._foreign_until = 0.0  # the time of another writer's latest point

    def read(
        self, directory: Path, start: Position = BEGINNING, stop: Position | None = None
    ) -> Iterator[Change]:
        """Read a log's files. A `Position` follows about each megabyte, and the end of each file."""
        for part in read_log(directory, start, stop, self.decoder.split):
            if isinstance(part, Damage):
                yield part
            else:
                yield from self.interpret(self.decoder.decode(part.payloads))
                yield part.end

    def interpret(self, entries: Iterable[Entry]) -> Iterator[Change]:
        """Yield the changes that these entries make."""
        for entry in entries:
            if type(entry) is Points:
                if self._is_between_attempts:
                    yield self._begin(self._file_began or entry.wall_time, None, None)
                seen = self._foreign_tags
                if seen is not None:
                    self._foreign_until = entry.wall_time
                    if not seen.issuperset(entry.tags):
                        yield Rewind(by_tag={tag: entry.step for tag in entry.tags if tag not in seen})
                        seen.update(entry.tags)
                yield entry
            elif isinstance(entry, ScalarColumns):
                yield from self._changes_of_columns(entry)
            elif isinstance(entry, ForeignFile):
                self._file_began, self._foreign_tags, self._is_between_attempts = entry.wall_time, set(), True
            elif isinstance(entry, Note):
                yield from self._changes_of(entry)
            elif isinstance(entry, Stepless):
                yield entry

    def _changes_of_columns(self, columns: ScalarColumns) -> Iterator[Change]:
        if self._is_between_attempts:
            yield self._begin(self._file_began or columns.wall_time, None, None)
        if (seen := self._foreign_tags) is not None and not seen.issuperset(columns.by_tag):
            yield Rewind(by_tag={tag: it.steps[0] for tag, it in columns.by_tag.items() if tag not in seen})
            seen.update(columns.by_tag)
        self._foreign_until = max(it.wall_times[-1] for it in columns.by_tag.values())
        yield columns

    def _changes_of(self, note: Note) -> Iterator[Change]:
        body, start_step = note.body, note.step if note.rewinds else None
        if isinstance(body, StartNote):
            self._foreign_tags = None
            if body.is_rewrite and note.wall_time == self._started:
                self.attempt -= 1
            yield self._begin(note.wall_time, start_step if note.rewinds else body.named_step, body)
        elif body is not None:
            if isinstance(body, CopiedHistoryNote):
                self.is_in_copied_history, self._foreign_tags = body.begins, None
            yield note
            if isinstance(body, RewindNote) and body.by_tag:
                yield Rewind(by_tag=body.by_tag)
        elif note.rewinds and self._is_between_attempts:  # another writer's `purge_step`
            yield self._begin(self._file_began or note.wall_time, start_step, None)
        # A writer that went on after this `purge_step` is a sibling, and has abandoned nothing.
        if note.rewinds and (body is not None or note.wall_time >= self._foreign_until):
            yield Rewind(note.step)

    def _begin(self, wall_time: float, start_step: int | None, note: StartNote | None) -> AttemptStart:
        self.attempt += 1
        self._started, self._is_between_attempts = wall_time, False
        return AttemptStart(self.attempt, wall_time, start_step, note)


def columns_of(events: Sequence[Event]) -> dict[str, Column]:
    """Return each tag's points, in their order in the log."""
    parts: dict[str, list[Column]] = defaultdict(list)
    for group in _groups_with_equal_tags(events):
        tags = group[0][2]
        steps, wall_times = [event[0] for event in group], [event[1] for event in group]
        values = list(chain.from_iterable([event[3] for event in group]))
        for index, tag in enumerate(tags):
            parts[tag].append(Column(steps, values[index :: len(tags)], wall_times))
    return {tag: found[0] if len(found) == 1 else _joined(found) for tag, found in parts.items()}


def _groups_with_equal_tags(events: Sequence[Event]) -> list[list[Event]]:
    """Group the events that have the same tags, since transposing a whole group at once is fast.

    If a tag also comes among other tags, only neighbours are grouped, so that its points keep their order.
    """
    stretches = [(tags, list(neighbours)) for tags, neighbours in groupby(events, key=itemgetter(2))]
    tag_sets = {tags for tags, _ in stretches}
    uses = Counter(chain.from_iterable(tag_sets))
    overlapping = {tags for tags in tag_sets if any(uses[tag] > 1 for tag in tags)}
    groups: dict[object, list[Event]] = defaultdict(list)
    for place, (tags, neighbours) in enumerate(stretches):
        groups[place if tags in overlapping else tags] += neighbours
    return list(groups.values())


def _joined(parts: list[Column]) -> Column:
    return Column(*(list(chain.from_iterable(field)) for field in zip(*parts, strict=True)))
