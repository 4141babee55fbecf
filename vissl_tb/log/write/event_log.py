"""The event log: any thread hands records in, and one writer thread encodes and stores them."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import (
    Embedding,
    Encoded,
    Histograms,
    HparamsRecord,
    RankScalars,
    Record,
    RoutedRecord,
    Scalar,
    Scalars,
    Verbatim,
)
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel
from vissl_tb.log.format.entries import Points, checksum_of, new_points
from vissl_tb.log.format.notes import NoteBody, StopNote, SubRunNote
from vissl_tb.log.format.summaries import histogram_summary
from vissl_tb.log.read.liveness import HeartbeatFile
from vissl_tb.log.write.csv_mirror import CsvMirror
from vissl_tb.log.write.ownership import TakenOverError
from vissl_tb.log.write.run_writer import RunSettings, RunWriter
from vissl_tb.log.write.side_outputs import SideOutputs
from vissl_tb.log.write.storage_worker import StorageWorker
from vissl_tb.log.write.unordered import UnorderedRunWriter

_LATE_CSV_CLOSE_SEC = 60


class LogObserver:
    """Reads along on the writer thread. What it returns is written too."""

    reads_points = False

    def on_points(self, run: RunWriter, points: Points) -> None:
        """Called for the main run's scalars, while it `reads_points`."""

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        return ()

    def on_batch(self, run: RunWriter) -> Iterable[Record]:
        return ()

    def on_close(self, run: RunWriter) -> Iterable[Record]:
        return ()


class EventLog(StorageWorker):
    """One attempt at a log. No method but `flush` and `close` waits for storage."""

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        observers: Sequence[LogObserver],
        reporter: WarningReporter,
    ) -> None:
        super().__init__("event log", directory, settings.sync_every_sec, reporter)
        self._settings = settings
        self._observers = observers
        self._csv = CsvMirror(directory, settings, reporter) if settings.start.csv else None
        self._side_outputs = SideOutputs(directory, settings, self._csv, reporter)
        self._opened: RunWriter | UnorderedRunWriter | None = None
        self._notes: deque[NoteBody] = deque(maxlen=1000)
        self._readers: list[LogObserver] = []
        self._heartbeat = HeartbeatFile(directory)
        self._stop: StopNote | None = None
        self._superseded = False

    def start(self) -> None:
        if self._csv is not None:
            self._csv.start()
        super().start()

    def flush(self, level: FlushLevel, timeout: float) -> bool:
        """Wait for the event file and then for the CSV mirror, and return whether both got there in time."""
        deadline = time.monotonic() + timeout
        if not self.wait_for_flush(level, timeout):
            return False
        return self._csv is None or self._csv.wait_for_flush(level, max(0.05, deadline - time.monotonic()))

    @property
    def end(self) -> int | None:
        """The last step of what the writer thread has taken."""
        return None if self._opened is None else self._opened.overview.end

    def put_note(self, facts: NoteBody) -> None:
        """It passes records that wait for a device, and is written at once."""
        self._notes.append(facts)
        self._wakeups.put(None)

    def close(self, stop: StopNote, timeout: float) -> None:
        if not self._closing:
            self._stop = stop
            self.flush(FlushLevel.CLOSED, timeout)

    @property
    def _main(self) -> RunWriter | UnorderedRunWriter:
        assert self._opened is not None, "`_store` opens it before anything is absorbed"
        return self._opened

    def _absorb(self, records: list[Record | Scalar]) -> None:
        self._add_all(records)
        while self._notes:
            self._main.add_note(self._notes.popleft())
        self._readers = [observer for observer in self._readers if observer.reads_points]
        self._observe(lambda observer, run: observer.on_batch(run))

    def _add_all(self, records: Iterable[Record | Scalar]) -> None:
        """Scalars of one step and kind that follow each other go into one event."""
        step, wall_time, verbatim = 0, 0.0, True
        tags: list[str] = []
        values: list[float] = []
        for record in records:
            if isinstance(record, tuple):
                if (record[0] != step or not verbatim) and tags:
                    self._add_points(new_points(step, wall_time, tuple(tags), values), verbatim=verbatim)
                    tags, values = [], []
                step, wall_time, tag, value = record
                verbatim = True
                tags.append(tag)
                values.append(value)
                continue
            kind = type(record)
            if tags and not (
                isinstance(record, Scalars) and record.step == step and (kind is Verbatim) is verbatim
            ):
                self._add_points(new_points(step, wall_time, tuple(tags), values), verbatim=verbatim)
                tags, values = [], []
            if not isinstance(record, Scalars):
                with self._reporter.warn_on_error(f"a record of the kind {kind.__name__}"):
                    self._add_apart(record)
            elif type(record) is not RankScalars or record.weight[0] > 0:  # this rank's share is the whole
                step, wall_time, verbatim = record.step, record.wall_time, kind is Verbatim
                tags += record.tags
                values += record.values
        if tags:
            self._add_points(new_points(step, wall_time, tuple(tags), values), verbatim=verbatim)

    def _add_apart(self, record: Record) -> None:
        if isinstance(record, Encoded):
            self._main.add_event(record.event, verbatim=True)
        elif isinstance(record, Histograms):
            self._add_histograms(record)
        elif isinstance(record, Embedding):
            self._side_outputs.add_embedding(record)
        elif isinstance(record, RoutedRecord):
            self._add_placed(record)
        elif isinstance(record, HparamsRecord):
            self._add_session(record)

    def _add_placed(self, placed: RoutedRecord) -> None:
        record, end = placed.record, max(self._main.overview.end or 0, 0)
        if placed.at_last_step and isinstance(record, Scalars):
            record.step = end
        step = record.step if isinstance(record, Scalars) else record.event.step
        if not placed.sub_run or (placed.only_below_end and step >= end):
            self._add_all([record])
            return
        # Before a sub-run exists, the main log must name it, or a resume would not rewind it.
        if placed.sub_run not in self._main.overview.sub_runs:
            self._main.add_note(SubRunNote(placed.sub_run))
        self._side_outputs.add(placed.sub_run, record)

    def _add_session(self, session: HparamsRecord) -> None:
        value = session.hparams[0].event.summary.value[0]
        checksum, present = checksum_of(value), self._main.overview.latest.get(value.tag)
        is_another = present is not None and present[1] != checksum
        sub_run = session.metrics.sub_run or (f"hparams-{int(checksum):08x}" if is_another else "")
        self._add_all(
            [
                *(RoutedRecord(part, sub_run) for part in session.hparams),
                replace(session.metrics, sub_run=sub_run),
            ]
        )

    def _add_histograms(self, record: Histograms) -> None:
        step, wall_time, verbatim = record.step, record.wall_time, record.is_verbatim
        for tag, bucket_counts in zip(record.tags, record.counted, strict=True):
            histogram = bucket_counts.histogram()
            if len(histogram.counts):
                summary = histogram_summary(tag, histogram)
                self._main.add_event(
                    Event(step=step, wall_time=wall_time, summary=summary), verbatim=verbatim
                )
            if histogram.non_finite:
                points = Points(step, wall_time, (f"{tag}/non_finite",), (histogram.non_finite,))
                self._add_points(points, verbatim=verbatim)

    def _add_points(self, points: Points, *, verbatim: bool) -> None:
        run = self._main
        for added in run.add_scalars(points, verbatim=verbatim):
            if self._csv is not None:
                self._csv.hold_points(self.directory, added)
        for observer in self._readers:
            if observer.reads_points and isinstance(run, RunWriter):
                with self._reporter.warn_on_error(type(observer).__name__):
                    observer.on_points(run, points)

    def _observe(self, moment: Callable[[LogObserver, RunWriter], Iterable[Record]]) -> None:
        if isinstance(run := self._main, RunWriter):
            for observer in self._observers:
                with self._reporter.warn_on_error(type(observer).__name__):
                    self._add_all(moment(observer, run))

    def _cycle(self) -> None:
        if not self._superseded:
            try:
                super()._cycle()
                return
            except TakenOverError:
                self._superseded = True
                self._release()
                message = (
                    f"a later attempt has taken over {self.directory}; this process no longer writes to it"
                )
                self._reporter.storage_fault("superseded", message)
        self._take(len(self._inbox))
        for request in self._flush_requests:
            request.complete()

    def _store(self, *, sync: bool) -> None:
        run = self._opened or self._open()
        if self._notes:
            self._absorb([])
        self._heartbeat.beat()  # first, so that a job which trains on through a full disk is seen to live
        run.store(sync=sync)
        self._side_outputs.store(sync=sync)
        if self._csv is not None and isinstance(run, RunWriter):
            self._csv.release([run, *self._side_outputs.stored_runs()])

    def _open(self) -> RunWriter | UnorderedRunWriter:
        if not self._settings.ordered:
            self._opened = UnorderedRunWriter(self.directory)
            return self._opened
        run = self._opened = RunWriter(self.directory, self._settings, self._reporter)
        if self._csv is not None:
            self._csv.hold_opening(run)
        self._side_outputs.follow(run)
        self._observe(lambda observer, run: observer.on_open(run))
        self._readers = list(self._observers)
        return run

    def _finish(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            deadline = time.monotonic() + max(request.seconds_left for request in self._flush_requests) / 2
            self._main.add_note(stop)
            self._side_outputs.stop(replace(stop, last_step=None), deadline)
            self._observe(lambda observer, run: observer.on_close(run))
            self._main.finish(deadline - time.monotonic())

    def _release(self) -> None:
        if self._opened is not None:
            self._opened.close()
        self._side_outputs.close()

    def _run(self) -> None:
        try:
            super()._run()
        finally:
            # If `close` has timed out, nobody else is left to end the mirror's thread.
            if self._csv is not None:
                self._csv.request_flush(FlushLevel.CLOSED, _LATE_CSV_CLOSE_SEC)

    def _outlives_close_timeout(self) -> bool:
        # Opening the log late could take it away from an attempt that has started in the meantime.
        return self._opened is not None
