"""One folder of event files as one attempt writes it: taking it over, rewinding, adding points."""

import math
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.analysis.curves import points_at
from vissl_tb.core.problems import Problems
from vissl_tb.log.format.entries import Note, Points, checksum_of, note_event, placeholder_event
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.scalars import layout_of, to_float32
from vissl_tb.log.ledger import HPARAMS_PREFIX
from vissl_tb.log.storage import files
from vissl_tb.log.storage.appender import Appender
from vissl_tb.log.storage.index import Index, extent_of, load_index, save_index

# Bounds both the records kept for a retry and the tail that the next attempt must scan.
_SYNC_EVERY_BYTES = 1 << 20


class Run:
    """Used by the writer thread alone. Only the constructor and `store` touch the disk."""

    def __init__(self, directory: Path, start_step: int | None, append: bool, problems: Problems) -> None:
        self.directory = directory
        self._start_step = start_step
        self._problems = problems
        self._before_start: dict[str, float] | None = None
        directory.mkdir(parents=True, exist_ok=True)
        self._index, self._appender = self._take_over(append)
        self.ledger = self._index.ledger
        self.previous_end = self.ledger.end
        self._begin_attempt()
        # No tag has a point after this step, so later steps need no check for repeats.
        steps = [point[0] for point in self.ledger.latest.values() if point]
        self._top: float = max([*steps, -math.inf if start_step is None else start_step - 1])

    def add_scalars(self, points: Points) -> Points | None:
        """Returns those of the points that were not repeats."""
        layout = layout_of(points.tags)
        if points.step > self._top and not layout.has_repeats:
            self._top = points.step
        else:
            fresh = self._without_repeats(points)
            if not fresh:
                return None
            points = points._replace(tags=tuple(fresh), values=tuple(fresh.values()))
            layout = layout_of(points.tags)
        self._appender.unsynced += frame(layout.encode(points.step, points.wall_time, points.values))
        self.ledger.add_points(points)
        return points

    def add_event(self, event: Event) -> None:
        """Add anything but scalars."""
        values = event.summary.value
        if values:
            tags = tuple(value.tag for value in values)
            points = Points(event.step, event.wall_time, tags, [checksum_of(v) for v in values], scalar=False)
            if not self._without_repeats(points):
                return
            self.ledger.add_points(points)
        self._append(event)

    def add_note(self, **facts: Any) -> None:
        self._note(Note(0, time.time(), False, facts))

    def store(self, *, sync: bool = False) -> None:
        appender = self._appender
        sync = bool(appender.unsynced) and (sync or len(appender.unsynced) >= _SYNC_EVERY_BYTES)
        appender.write(sync=sync)
        # If a file was lost, the ledger may name tags that no record holds. The next attempt scans.
        if sync and not appender.changed_file:
            with suppress(OSError):  # a stale index costs time, not points
                extent = extent_of(appender.path, appender.synced_size, appender.synced_size)
                earlier = [other for other in self._index.extents if other.name != extent.name]
                save_index(self.directory, Index(self.ledger, [*earlier, extent]))

    def close(self) -> None:
        self._appender.close()

    def _take_over(self, append: bool) -> tuple[Index, Appender]:
        """Lock the newest file before reading it, so that nothing is appended to it unseen."""
        newest = max(files.event_files(self.directory), default=None)
        if newest is None:
            return Index(), Appender(self.directory, None)
        descriptor = None
        with suppress(PermissionError):
            descriptor = files.open_to_append(newest) if append else None
        try:
            if descriptor is not None:
                claim = files.claim(descriptor)
            else:
                claim = files.Claim.TAKEN if files.is_held(newest) else files.Claim.OURS
            index = load_index(self.directory)
            last = index.ledger.attempts[-1] if index.ledger.attempts else None
            vacant = claim is files.Claim.OURS or (claim is files.Claim.UNKNOWN and last and last.ended)
            if not vacant and self._start_step is not None:
                files.fence_of(newest).touch()
            if claim is files.Claim.TAKEN:
                holder = f"process {last.pid} on {last.host}" if last and last.pid else "another process"
                self._problems.warn(
                    "holder",
                    f"{holder} still holds {newest}, so this attempt starts a new event file. "
                    "If both are meant to log, give one of them a run_name.",
                )
            extent = index.extents[-1]
            reusable = extent.offset == extent.size and not files.fence_of(newest).exists()
            if descriptor is None or not (vacant and reusable):
                return index, Appender(self.directory, None)
            appender, descriptor = Appender(self.directory, (newest, descriptor)), None
            return index, appender
        finally:
            if descriptor is not None:
                files.release(descriptor)

    def _begin_attempt(self) -> None:
        now, step = time.time(), self._start_step
        tags = [tag for tag in self.ledger.latest if not tag.startswith(HPARAMS_PREFIX)]
        if step is not None and tags:
            self._append(placeholder_event(step, now, tags))
            if not self.ledger.has_rewind:  # the Python server ignores a run's first one
                self._note(Note(step, now, True, {"event": "first_rewind"}))
        facts = {"event": "start", "host": socket.gethostname(), "pid": os.getpid()}
        self._note(Note(step or 0, now, step is not None, facts))

    def _note(self, note: Note) -> None:
        self._append(note_event(note))
        self.ledger.apply(note)

    def _append(self, event: Event) -> None:
        self._appender.unsynced += frame(event.SerializeToString())

    def _without_repeats(self, points: Points) -> dict[str, float]:
        step = points.step
        fresh: dict[str, float] = {}
        for tag, value in zip(points.tags, points.values, strict=True):
            earlier = fresh[tag] if tag in fresh else self._value_if_latest(tag, step)
            if earlier is None:
                fresh[tag] = value
            elif not _same(earlier, value, points.scalar):
                self._warn_of_repeat(tag, step)
        self._top = max(self._top, step)
        if self._start_step is not None and step < self._start_step and fresh:
            self._note_early_step(fresh, step, points.scalar)
        elif step < self._top:
            self._warn_if_backwards(fresh, step)
        return fresh

    def _value_if_latest(self, tag: str, step: int) -> float | None:
        if tag not in self.ledger.latest:
            return None
        latest = self.ledger.latest[tag]
        if latest is not None:
            return latest[1] if latest[0] == step else None
        # The rewind took this tag's newest point. Frameworks that evaluate on resuming log the
        # checkpoint's own step again, and only a scan can tell whether that is a repeat.
        if self._start_step is None or step != self._start_step - 1:
            return None
        if self._before_start is None:
            self._before_start = {}
            with suppress(OSError):
                self._before_start = points_at(self.directory, step)
        return self._before_start.get(tag)

    def _warn_of_repeat(self, tag: str, step: int) -> None:
        if tag.startswith(HPARAMS_PREFIX):
            message = f"{self.directory} holds other hyperparameters already; TensorBoard keeps the first"
            self._problems.warn("hparams", message)
        else:
            message = f"{tag!r} was logged twice at step {step} with different values; keeping the first"
            self._problems.warn("repeat", message)

    def _warn_if_backwards(self, fresh: dict[str, float], step: int) -> None:
        for tag in fresh:
            if (latest := self.ledger.latest.get(tag)) and latest[0] > step:
                self._problems.warn(
                    "backwards",
                    f"{tag!r} was logged at step {step} after step {latest[0]}, so TensorBoard may hide its "
                    "later points. A second axis, such as epochs, needs a writer with a run_name of its own.",
                )

    def _note_early_step(self, fresh: dict[str, float], step: int, scalar: bool) -> None:
        for tag in fresh:
            if self.ledger.latest.get(tag, ()) is None and tag not in self.ledger.unordered:
                self.ledger.unordered.append(tag)
        if scalar or step != 0:  # text and layouts with no step of their own land on 0
            self._problems.warn(
                "early step",
                f"{next(iter(fresh))!r} was logged at step {step}, below start_step={self._start_step}. "
                "It is written, but a resume cannot keep it exact. A second axis, such as epochs, "
                "needs a writer with a run_name of its own.",
            )


def _same(earlier: float, value: float, scalar: bool) -> bool:
    pair: Sequence[float] = (to_float32(earlier), to_float32(value)) if scalar else (earlier, value)
    return pair[0] == pair[1] or all(map(math.isnan, pair))
