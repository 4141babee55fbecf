"""The event log: any thread hands records in, and one writer thread encodes and stores them."""

import re
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.core.problems import Problems
from vissl_tb.core.records import Embedding, Encoded, Histograms, Placed, Record, Scalar, Scalars, Share
from vissl_tb.core.worker import Goal
from vissl_tb.log.csv_mirror import CsvMirror
from vissl_tb.log.format.entries import Points, new_points
from vissl_tb.log.format.summaries import histogram_summary
from vissl_tb.log.notes import Facts, Stop, SubRun
from vissl_tb.log.run import Run, RunSettings
from vissl_tb.log.sides import Sides
from vissl_tb.log.storage.liveness import PulseFile
from vissl_tb.log.storage.ownership import Superseded
from vissl_tb.log.storage.worker import StorageWorker

_SUB_RUN_NAME = re.compile(r"(?!\.)[\w.%=+~-]{1,255}", re.ASCII)
_DAMAGE_CHECK_AFTER_SEC = 0.5  # so that the first points do not wait for it


class Observer:
    """Reads along on the writer thread. What it returns is written too."""

    reads_points = False

    def on_points(self, run: Run, points: Points) -> None:
        """Called for the main run's scalars, while it `reads_points`."""

    def on_open(self, run: Run) -> Iterable[Record]:
        return ()

    def on_batch(self, run: Run) -> Iterable[Record]:
        return ()

    def on_close(self, run: Run) -> Iterable[Record]:
        return ()


class EventLog(StorageWorker):
    """One attempt at a log. No method but `flush` and `close` waits for storage."""

    def __init__(
        self, directory: Path, settings: RunSettings, observers: Sequence[Observer], problems: Problems
    ) -> None:
        super().__init__("event log", directory, settings.sync_every_sec, problems)
        self._settings = settings
        self._observers = observers
        self._csv = CsvMirror(directory, settings, problems) if settings.start.csv else None
        self._sides = Sides(directory, settings, self._csv, problems)
        self._opened: Run | None = None
        self._check_at = time.monotonic() + _DAMAGE_CHECK_AFTER_SEC
        self._notes: deque[Facts] = deque(maxlen=1000)
        self._readers: list[Observer] = []
        self._pulse = PulseFile(directory)
        self._stop: Stop | None = None
        self._superseded = False

    def start(self) -> None:
        if self._csv is not None:
            self._csv.start()
        super().start()

    def flush(self, goal: Goal, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        reached = self.reach(goal, timeout)
        if self._csv is not None and (reached or goal is Goal.CLOSED):
            return self._csv.reach(goal, max(0.05, deadline - time.monotonic())) and reached
        return reached

    def put_note(self, facts: Facts) -> None:
        """It passes records that wait for a device, and is written at once."""
        self._notes.append(facts)
        self._wakeups.put(None)

    def close(self, stop: Stop, timeout: float) -> None:
        if not self._closing:
            self._stop = stop
            self.flush(Goal.CLOSED, timeout)

    @property
    def _main(self) -> Run:
        assert self._opened is not None, "`_store` opens it before anything is absorbed"
        return self._opened

    def _absorb(self, records: list[Record | Scalar]) -> None:
        self._add_all(records)
        while self._notes:
            self._main.add_note(self._notes.popleft())
        self._readers = [observer for observer in self._readers if observer.reads_points]
        for observer in self._observers:
            with self._problems.shield(type(observer).__name__):
                self._add_all(observer.on_batch(self._main))

    def _add_all(self, records: Iterable[Record | Scalar]) -> None:
        """Scalars of one step that follow each other go into one event."""
        step, wall_time = 0, 0.0
        tags: list[str] = []
        values: list[float] = []
        for record in records:
            if isinstance(record, tuple):
                if record[0] != step and tags:
                    self._add_points(new_points(step, wall_time, tuple(tags), values))
                    tags, values = [], []
                step, wall_time, tag, value = record
                tags.append(tag)
                values.append(value)
                continue
            if tags and not (isinstance(record, Scalars) and record.step == step):
                self._add_points(new_points(step, wall_time, tuple(tags), values))
                tags, values = [], []
            if not isinstance(record, Scalars):
                with self._problems.shield(f"a record of the kind {type(record).__name__}"):
                    self._add_apart(record)
            elif type(record) is not Share or record.weight[0] > 0:  # this rank's share is the whole
                step, wall_time = record.step, record.wall_time
                tags += record.tags
                values += record.values
        if tags:
            self._add_points(new_points(step, wall_time, tuple(tags), values))

    def _add_apart(self, record: Record) -> None:
        if isinstance(record, Encoded):
            self._main.add_event(record.event)
        elif isinstance(record, Histograms):
            self._add_histograms(record)
        elif isinstance(record, Embedding):
            self._sides.add_embedding(record)
        elif isinstance(record, Placed):
            placed = record.record
            if record.at_last_step and isinstance(placed, Scalars):
                placed.step = max(self._main.ledger.end or 0, 0)
            if not record.sub_run:
                self._add_all([placed])
                return
            # Before a sub-run exists, the main log must name it, or a resume would not rewind it.
            if record.sub_run not in self._main.ledger.sub_runs:
                self._main.add_note(SubRun(record.sub_run))
            self._sides.add(record.sub_run, placed)

    def _add_histograms(self, record: Histograms) -> None:
        step, wall_time = record.step, record.wall_time
        for tag, tally in zip(record.tags, record.tallies, strict=True):
            histogram = tally.histogram()
            if len(histogram.counts):
                summary = histogram_summary(tag, histogram)
                self._main.add_event(Event(step=step, wall_time=wall_time, summary=summary))
            if histogram.non_finite:
                self._add_points(Points(step, wall_time, (f"{tag}/non_finite",), (histogram.non_finite,)))

    def _add_points(self, points: Points) -> None:
        added = self._main.add_scalars(points)
        if added is not None and self._csv is not None:
            self._csv.hold_points(self.directory, added)
        for observer in self._readers:
            if observer.reads_points:
                with self._problems.shield(type(observer).__name__):
                    observer.on_points(self._main, points)

    def _cycle(self) -> None:
        if not self._superseded:
            try:
                super()._cycle()
                return
            except Superseded:
                self._superseded = True
                self._release()
                message = (
                    f"a later attempt has taken over {self.directory}; this process no longer writes to it"
                )
                self._problems.storage_fault("superseded", message)
        self._take(len(self._inbox))
        for ticket in self._tickets:
            ticket.settle()

    def _store(self, *, sync: bool) -> None:
        run = self._opened or self._open()
        if time.monotonic() > self._check_at:
            run.check_for_damage()
        if self._notes:
            self._absorb([])
        run.store(sync=sync)
        self._pulse.beat()
        self._sides.store(run.claim, sync=sync)
        if self._csv is not None:
            self._csv.release([run, *self._sides.stored_runs()])

    def _open(self) -> Run:
        run = self._opened = Run(self.directory, self._settings, self._problems)
        if self._csv is not None:
            self._csv.hold_opening(run)
        if self._settings.start_step is not None:  # the names come from disk, so they may be anything
            self._sides.rewind(filter(_SUB_RUN_NAME.fullmatch, run.ledger.sub_runs))
        for observer in self._observers:
            with self._problems.shield(type(observer).__name__):
                self._add_all(observer.on_open(run))
        self._readers = list(self._observers)
        return run

    def _finish(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            self._main.check_for_damage()
            self._main.add_note(stop)
            self._sides.stop(replace(stop, last_step=None))
            for observer in self._observers:
                with self._problems.shield(type(observer).__name__):
                    self._add_all(observer.on_close(self._main))

    def _release(self) -> None:
        if self._opened is not None:
            self._opened.close()
        self._sides.close()
