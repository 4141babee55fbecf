"""Finds the part of a log that a resume abandons, by reading the log backwards from its end.

The order of the records ties a log's step axes together. Say `loss` counts steps and `val` counts epochs:

    ... loss@39  loss@40  val@4  |  loss@41 ... loss@50  val@5 ... loss@55

A resume whose first `loss` is at step 41 has gone back to the bar. That abandons `loss` from 41 and `val`
from 5. `val@4` lies in the *gap* between the last kept `loss` and the first abandoned one. It may have been
logged after the checkpoint, but the resumed run will not log it again, so it stays.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.log.format.decoder import Decoder
from vissl_tb.log.format.entries import Points
from vissl_tb.log.format.notes import Process
from vissl_tb.log.read.attempt_info import AttemptInfo
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING
from vissl_tb.log.read.rewind import NEVER, Rewind
from vissl_tb.log.read.tag_stats import dense_tags
from vissl_tb.log.read.timeline import AttemptStart, Timeline


@dataclass
class AbandonedPart:
    """What a resume has abandoned in one folder."""

    first_steps: dict[str, int] = field(default_factory=dict)  # of each tag in that part
    gap_steps: dict[str, int] = field(default_factory=dict)  # each tag's first step in the gap before it
    since: dict[Process, float] = field(default_factory=dict)  # the wall time from which each one's work is


class History:
    """A log as an attempt found it. Make it before the attempt adds anything to the `overview`."""

    def __init__(self, directory: Path, overview: LogOverview) -> None:
        self.stats = overview.tag_stats()
        self.dense = dense_tags(self.stats)
        self.main_axis_tags = set(overview.main_axis_tags)
        self.attempts = list(overview.attempts)
        self._directory = directory
        self._unordered = set(overview.unordered)
        self._range_ends = [step_range.end for step_range in overview.step_ranges.closed]

    @property
    def most_points(self) -> int:
        return max((self.stats[tag].points for tag in self.dense), default=0)

    def abandoned_by_steps(self, first_steps: Mapping[str, int]) -> AbandonedPart:
        """Find what is abandoned if these tags of the training loop go on from these steps."""
        part = AbandonedPart()

        current = None
        for attempt, points in self._backwards():
            if attempt is not current:  # an attempt without the loop's tags was an evaluation, which stays
                current, part.gap_steps = attempt, {}
            step, tags = points.step, points.tags
            loop_tags = [tag for tag in tags if tag in first_steps]
            if any(step < first_steps[tag] for tag in loop_tags):
                break
            start = tags.index(loop_tags[0]) if loop_tags else len(tags)
            if loop_tags:
                part.first_steps.update(part.gap_steps)
                part.first_steps.update(dict.fromkeys(tags[start:], step))
                part.gap_steps = {}
                part.since[attempt.process] = points.wall_time
            part.gap_steps.update(dict.fromkeys(tags[:start], step))
        return part

    def abandoned_by_time(self, since: Mapping[Process, float]) -> AbandonedPart:
        """Find what these processes logged here from these times on, as another folder has abandoned it."""
        part = AbandonedPart(since=dict(since))
        if since:
            earliest = min(since.values())
            for attempt, points in self._backwards():
                if attempt.process in since and points.wall_time >= since[attempt.process]:
                    part.first_steps.update(dict.fromkeys(points.tags, points.step))
                elif attempt.process in since or attempt.last_write < earliest:
                    break
        return part

    def rewind_steps(self, part: AbandonedPart, tags: Collection[str] | None = None) -> dict[str, int]:
        """Return the step to rewind each of `tags` to, or each abandoned tag, sparing all earlier points."""
        steps = {}
        for tag, step in part.first_steps.items():
            if tag in self._unordered or (tags is not None and tag not in tags):
                continue
            # If a tag has several points at one step, some of those at this step may be older.
            is_repeated = tag in self.stats and self.stats[tag].stride < 1
            steps[tag] = step + 1 if is_repeated else step
        return steps

    def ran_beside(self, other: "History") -> bool:
        """Return whether a process logged here while it was logging in the other folder."""
        last_writes = {it.process: it.last_point_at or it.last_write for it in other.attempts}
        return any(
            attempt.first_write is not None and attempt.first_write <= last_writes.get(attempt.process, 0)
            for attempt in self.attempts
        )

    def _backwards(self) -> Iterator[tuple[AttemptInfo, Points]]:
        """Yield the surviving points from the last to the first, each with the attempt that wrote it."""
        starts = [BEGINNING, *self._range_ends]
        place_of = {attempt.started: place for place, attempt in enumerate(self.attempts)}
        place, later, safe_below = len(self.attempts) - 1, Rewind(), NEVER
        for start, stop in reversed(list(zip(starts, self._range_ends, strict=False))):
            timeline = Timeline(attempt=1, decoder=Decoder(joins_scalars=True))
            for change in reversed(list(timeline.read(self._directory, start, stop))):
                if type(change) is Points:
                    if change.step >= safe_below:
                        kept = tuple(tag for tag in change.tags if not later.supersedes(tag, change.step))
                        change = change._replace(tags=kept)
                    if change.tags and place >= 0:
                        yield self.attempts[place], change
                elif isinstance(change, Rewind):
                    later = later.combined_with(change)
                    safe_below = later.lowest_step
                elif isinstance(change, AttemptStart) and change.wall_time in place_of:
                    place = max(0, place_of[change.wall_time] - 1)
