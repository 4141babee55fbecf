"""Writes a log whose steps come in any order, from any number of processes, with no lock.

Each write is kept as a part file, which never changes. An event file is a sorted view of the parts: it
rewinds, and repeats all points from there. Its name says how many parts it shows, so a fuller view sorts
later. A process writes its part before it lists the others, so of any two, at least one sees both.
"""

import math
import os
import uuid
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.file_names import (
    FIRST_EVENT_FILE,
    PART,
    PARTS_FOLDER,
    SORTED_VIEW,
    part_name,
    sorted_view_name,
)
from vissl_tb.common.records import OnRepeat
from vissl_tb.common.text import short_hash
from vissl_tb.log.format.entries import HPARAMS_PREFIX, Points
from vissl_tb.log.format.events import note_event
from vissl_tb.log.format.notes import CopiedHistoryNote, NoteBody, make_note
from vissl_tb.log.format.scalars import layout_of
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.current_events import CurrentEvents
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import RecordBatch, read_file
from vissl_tb.log.write.appender import publish

_MOST_TRIES = 5


class UnorderedRunWriter:
    """Takes the place of a `RunWriter` when `ordered` is false.

    It has no attempts, and supersedes nothing.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.overview = LogOverview()
        self._folder = directory / PARTS_FOLDER
        self._folder.mkdir(parents=True, exist_ok=True)
        self._unwritten: list[bytes] = []
        self._parts: dict[str, dict[tuple[int, str], bytes]] = {}
        self._is_view_stale = True
        newest = max(event_files(directory), default=None)
        if newest is not None and not SORTED_VIEW.fullmatch(newest.name):  # it was written in order until now
            publish(self._folder / part_name(len(self._part_names()), "0"), CurrentEvents([directory]))

    def add_scalars(self, points: Points, on_repeat: OnRepeat) -> None:
        self._unwritten.append(layout_of(points.tags).encode(points.step, points.wall_time, points.values))

    def add_event(self, event: Event, on_repeat: OnRepeat, clock: int | None = None) -> None:
        self._unwritten.append(event.SerializeToString())

    def add_note(self, body: NoteBody) -> None:
        pass

    def settle(self, *, is_closing: bool) -> None:
        pass

    def store(self, *, sync: bool = False) -> None:
        if self._unwritten:
            publish(self._folder / part_name(len(self._part_names()), uuid.uuid4().hex), self._unwritten)
            self._unwritten, self._is_view_stale = [], True
        if self._is_view_stale or sync:
            self._publish_view()
            self._is_view_stale = False

    def finish(self, seconds: float) -> None:
        pass

    def close(self) -> None:
        pass

    def _publish_view(self) -> None:
        """Write a sorted event file, unless the newest one shows all parts. Other processes may race us."""
        published: Path | None = None
        for _ in range(_MOST_TRIES):
            names, newest = self._part_names(), max(event_files(self.directory), default=None)
            view = SORTED_VIEW.fullmatch(newest.name) if newest else None
            # TensorBoard's default server believes whichever file came last, so that must be the newest.
            if not names or (view and view["digest"] == _hash_of(names) and published in (None, newest)):
                return
            first_step = -math.inf
            if published is None and view and view["digest"] == _hash_of(names[:-1]):  # just one part is new
                first_step = min((step for step, _ in self._part(names[-1])), default=0)
            if view is None:
                prefix, revision = newest.name if newest else FIRST_EVENT_FILE, 0
            else:
                prefix = view["prefix"]
                revision = int(view["revision"]) + 1 if int(view["parts"]) == len(names) else 0
            published = self.directory / sorted_view_name(prefix, len(names), revision, _hash_of(names))
            publish(published, self._view(names, first_step))

    def _view(self, names: list[str], first_step: float) -> list[bytes]:
        """Return the events of a view that shows these parts from `first_step` on."""
        points: dict[tuple[int, str], bytes] = {}
        for name in names:
            for place, payload in self._part(name).items():
                if place[0] >= first_step and not (place in points and place[1].startswith(HPARAMS_PREFIX)):
                    points[place] = payload
        step = min((step for step, _ in points), default=0)
        # Two rewinds, since the Python server ignores a run's first one.
        notes = [make_note(CopiedHistoryNote(begins=True), step)] * 2 + [
            make_note(CopiedHistoryNote(begins=False))
        ]
        *rewinds, end = (note_event(note).SerializeToString() for note in notes)
        return [*rewinds, *(payload for _, payload in sorted(points.items())), end]

    def _part_names(self) -> list[str]:
        """List the parts in order.

        A part's number is how many its writer had seen, so a later one sorts later.
        """
        return sorted(filter(PART.fullmatch, os.listdir(self._folder)))

    def _part(self, name: str) -> dict[tuple[int, str], bytes]:
        """Read a part as one event for each step and tag."""
        if name not in self._parts:
            points = {}
            for batch in read_file(self._folder / name):
                if not isinstance(batch, RecordBatch):
                    continue
                for payload in batch.payloads:
                    event = Event.FromString(payload)
                    for value in event.summary.value:
                        alone = Event(wall_time=event.wall_time, step=event.step, summary={"value": [value]})
                        points[event.step, value.tag] = alone.SerializeToString()
                    if event.WhichOneof("what") not in ("summary", "file_version"):  # a graph, say
                        points[event.step, event.WhichOneof("what")] = payload
            self._parts[name] = points
        return self._parts[name]


def _hash_of(names: list[str]) -> str:
    return short_hash(" ".join(names))
