"""The event log. Any thread puts records in, and one writer thread encodes and stores them.

A value goes from here to `run_writer.py`, which drops repeats and encodes it, and on to `appender.py`.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.file_names import hparams_sub_run
from vissl_tb.common.records import (
    Embedding,
    Encoded,
    Histograms,
    HparamsRecord,
    OnRepeat,
    Record,
    Scalar,
    Scalars,
    StepValues,
)
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel
from vissl_tb.log.format.entries import Points, new_points
from vissl_tb.log.format.events import checksum_of
from vissl_tb.log.format.notes import NoteBody, StopNote, SubRunNote
from vissl_tb.log.format.summaries import histogram_summary
from vissl_tb.log.read.liveness import BEAT_SEC, HeartbeatFile
from vissl_tb.log.write.accumulator import Accumulator
from vissl_tb.log.write.csv_mirror import CsvMirror
from vissl_tb.log.write.ownership import TakenOverError
from vissl_tb.log.write.run_settings import RunSettings
from vissl_tb.log.write.run_writer import RunWriter
from vissl_tb.log.write.side_outputs import SideOutputs
from vissl_tb.log.write.storage_worker import StorageWorker
from vissl_tb.log.write.unordered import UnorderedRunWriter

_LATE_CSV_CLOSE_SEC = 60
_PROMPT_WRITE_SEC = 0.02  # saving a checkpoint takes longer, so a kill just after it loses no point


class LogObserver:
    """Watches the log on the writer thread. The records that its methods return are written too."""

    reads_points = False  # set this to get `on_points`, and clear it to stop

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        """Called once the log is open, and rewound to the attempt's start."""
        return ()

    def on_points(self, run: RunWriter, points: Points) -> None:
        """Called with each event of scalars in the main run."""

    def on_batch(self, run: RunWriter) -> Iterable[Record]:
        """Called after each batch of records, which is about once a second."""
        return ()

    def on_close(self, run: RunWriter) -> Iterable[Record]:
        """Called before the attempt's last write."""
        return ()


class EventLog(StorageWorker):
    """Writes one attempt's records to a log folder. Only `flush` and `close` wait for storage.

    Callers add to the inbox, `_notes` and `any_axis_tags`, and set `_stop`. All else belongs to the writer
    thread.
    """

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
        self._side_outputs = SideOutputs(directory, self._csv, reporter)
        self._opened: RunWriter | UnorderedRunWriter | None = None
        self._notes: deque[NoteBody] = deque(maxlen=1000)
        self._readers: list[LogObserver] = []
        self.any_axis_tags: set[str] = set()  # the hook adds those of `log`, whose steps may be epochs
        self._noted_tags: tuple[str, ...] = ()
        self._accumulator: Accumulator | None = None
        self._heartbeat = HeartbeatFile(directory)
        self._stop: StopNote | None = None
        self._is_taken_over = False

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
        """Return the last step among the points that the writer thread has taken so far."""
        return None if self._opened is None else self._opened.overview.end

    @property
    def event_file(self) -> Path:
        """Return the file that is being written. It exists after a flush."""
        return self.directory / (self._opened.written.file if isinstance(self._opened, RunWriter) else "")

    def put_note(self, body: NoteBody) -> None:
        """Queue a note. It overtakes records that wait for a device, and is written at once."""
        self._notes.append(body)
        self._wakeups.put(None)

    def close(self, stop: StopNote, timeout: float) -> None:
        """Write the `stop` note after all other records, and wait for the thread to finish."""
        if not self._closing:
            self._stop = stop
            self.flush(FlushLevel.CLOSED, timeout)

    @property
    def _main(self) -> RunWriter | UnorderedRunWriter:
        assert self._opened is not None, "`_store` opens it before anything is absorbed"
        return self._opened

    def _absorb(self, records: list[Record | Scalar]) -> None:
        if self._accumulator is None:
            self._add_all(records)
        else:
            self._add_all(self._accumulated(records, self._accumulator))
        while self._notes:
            self._main.add_note(self._notes.popleft())
        self._readers = [observer for observer in self._readers if observer.reads_points]
        self._observe(lambda observer, run: observer.on_batch(run))

    def _accumulated(
        self, records: list[Record | Scalar], accumulator: Accumulator
    ) -> Iterator[Record | Scalar]:
        """Pass the records on, with the accumulator's results in place of those that it takes."""
        for record in records:
            if isinstance(record, StepValues):
                yield from accumulator.add(record)
            else:
                yield record
        yield from accumulator.due_tags()

    def _before_flush(self) -> None:
        if self._accumulator is not None:
            self._accumulator.note()

    def _add_all(self, records: Iterable[Record | Scalar]) -> None:
        """Encode records in order. Scalars of one step that follow each other go into one event."""
        step, wall_time = 0, 0.0
        on_repeat: OnRepeat = "write"
        tags: list[str] = []
        values: list[float] = []
        for record in records:
            if isinstance(record, tuple):
                if tags and (record[0] != step or on_repeat != "write"):
                    self._add_points(new_points(step, wall_time, tuple(tags), values), on_repeat)
                    tags, values = [], []
                step, wall_time, tag, value = record
                on_repeat = "write"
                tags.append(tag)
                values.append(value)
            elif isinstance(record, Scalars) and not (
                record.sub_run or record.at_last_step or record.keeps_wall_time
            ):
                if tags and (record.step != step or record.on_repeat != on_repeat):
                    self._add_points(new_points(step, wall_time, tuple(tags), values), on_repeat)
                    tags, values = [], []
                if record.weight[0] > 0:
                    step, wall_time, on_repeat = record.step, record.wall_time, record.on_repeat
                    tags += record.tags
                    values += record.values
            else:
                if tags:
                    self._add_points(new_points(step, wall_time, tuple(tags), values), on_repeat)
                    tags, values = [], []
                with self._reporter.warn_on_error(f"a record of the kind {type(record).__name__}"):
                    self._add_alone(record)
        if tags:
            self._add_points(new_points(step, wall_time, tuple(tags), values), on_repeat)

    def _add_alone(self, record: Record) -> None:
        """Encode a record that shares its event with no other."""
        if isinstance(record, Scalars):
            self._route_scalars(record)
        elif isinstance(record, Encoded) and record.sub_run:
            self._add_to_sub_run(record)
        elif isinstance(record, Encoded):
            self._main.add_event(record.event, "write")
        elif isinstance(record, Histograms):
            self._add_histograms(record)
        elif isinstance(record, Embedding):
            self._side_outputs.add_embedding(record)
        elif isinstance(record, HparamsRecord):
            self._add_hparams(record)

    def _route_scalars(self, record: Scalars) -> None:
        end = max(self._main.overview.end or 0, 0)
        if record.at_last_step:
            record.step = end
        if record.sub_run and not (record.only_below_end and record.step >= end):
            self._add_to_sub_run(record)
        elif record.tags:
            self._add_points(
                Points(record.step, record.wall_time, record.tags, record.values), record.on_repeat
            )

    def _add_to_sub_run(self, record: Scalars | Encoded) -> None:
        # The main log must name a sub-run before it exists, or a resume would not rewind it.
        if record.sub_run not in self._main.overview.sub_runs:
            self._main.add_note(SubRunNote(record.sub_run))
        self._side_outputs.add(record)

    def _add_hparams(self, record: HparamsRecord) -> None:
        """Add hyperparameters. TensorBoard shows one set for each run, so another set gets a sub-run."""
        value = record.hparams[0].event.summary.value[0]
        checksum, present = checksum_of(value), self._main.overview.latest.get(value.tag)
        sub_run = record.metrics.sub_run
        if not sub_run and present is not None and present[1] != checksum:
            sub_run = hparams_sub_run(int(checksum))
        for part in record.hparams:
            self._add_alone(replace(part, sub_run=sub_run))
        self._route_scalars(replace(record.metrics, sub_run=sub_run))

    def _add_histograms(self, record: Histograms) -> None:
        step, wall_time = record.step, record.wall_time
        for tag, bucket_counts in zip(record.tags, record.counted, strict=True):
            histogram = bucket_counts.histogram()
            if len(histogram.counts):
                event = Event(step=step, wall_time=wall_time, summary=histogram_summary(tag, histogram))
                self._note_axis((tag,), record.on_repeat)
                self._main.add_event(event, record.on_repeat)
            if histogram.non_finite:
                points = Points(step, wall_time, (f"{tag}/non_finite",), (histogram.non_finite,))
                self._add_points(points, record.on_repeat)

    def _add_points(self, points: Points, on_repeat: OnRepeat) -> None:
        run = self._main
        try:
            self._note_axis(points.tags, on_repeat)
            run.add_scalars(points, on_repeat)
        except Exception as error:
            self._add_one_by_one(points, on_repeat, error)
            return

        for observer in self._readers:
            if observer.reads_points and isinstance(run, RunWriter):
                with self._reporter.warn_on_error(type(observer).__name__):
                    observer.on_points(run, points)

    def _note_axis(self, tags: tuple[str, ...], on_repeat: OnRepeat) -> None:
        """Tell the run which tags come from `on_step` and the probes. A writer's calls have "write"."""
        if on_repeat == "keep_first" and tags != self._noted_tags:
            self._noted_tags = tags
            self._main.note_main_axis([tag for tag in tags if tag not in self.any_axis_tags])

    def _add_one_by_one(self, points: Points, on_repeat: OnRepeat, error: Exception) -> None:
        """Split an event that could not be encoded, so that only the tag at fault is lost."""
        if len(points.tags) == 1:
            self._reporter.warn_of_error(f"the tag {points.tags[0]!r}", error)
            return
        for tag, value in zip(points.tags, points.values, strict=False):
            self._add_points(points._replace(tags=(tag,), values=(value,)), on_repeat)

    def _observe(self, moment: Callable[[LogObserver, RunWriter], Iterable[Record]]) -> None:
        if isinstance(run := self._main, RunWriter):
            for observer in self._observers:
                with self._reporter.warn_on_error(type(observer).__name__):
                    self._add_all(moment(observer, run))

    def _sleep(self) -> None:
        """Wait for the next cycle. A prompt log sleeps until a record comes, and then writes it soon."""
        is_busy = self._flush_requests or self._failing or self._awaits_device or self._opened is None
        if is_busy or not self._settings.is_prompt:
            super()._sleep()
            return
        self._is_asleep = True  # first, so that a record which comes after the next line wakes us
        if not self._inbox:
            self._collect_requests(timeout=BEAT_SEC)
        self._is_asleep = False
        if self._inbox and not self._flush_requests and not self._has_backlog:
            self._collect_requests(timeout=_PROMPT_WRITE_SEC)  # the rest of the step joins the same write

    def _note_quiet_time(self, run: RunWriter | UnorderedRunWriter) -> None:
        """Show that the attempt runs while it logs nothing, or a kill would book that time as queued."""
        for attempt in run.overview.attempts[-1:]:
            quiet_sec = time.time() - (attempt.last_point_at or attempt.started)
            unnoted_sec, spent = time.time() - attempt.last_write, attempt.time_spent
            if not attempt.ended and unnoted_sec > max(BEAT_SEC / 2, quiet_sec / 10):
                stalled_sec = spent.stalled_sec + (unnoted_sec if spent.is_stalled else 0.0)
                run.add_note(replace(spent, stalled_sec=stalled_sec))

    def _cycle(self) -> None:
        """Run a cycle. After a later attempt has taken the log over, only discard what is put."""
        if not self._is_taken_over:
            try:
                super()._cycle()
                return
            except TakenOverError:
                self._is_taken_over = True
                self._release()
                message = (
                    f"a later attempt has taken over {self.directory}; this process no longer writes to it"
                )
                self._reporter.storage_fault("taken over", message)
        self._take(len(self._inbox))
        for request in self._flush_requests:
            request.complete()

    def _store(self, *, sync: bool) -> None:
        run = self._opened or self._open()
        if self._heartbeat.beat():  # first, so that a job which trains on through a full disk is seen to live
            self._note_quiet_time(run)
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
            self._csv.follow(run)
        self._side_outputs.follow(run)
        if self._settings.sums is not None:
            self._accumulator = Accumulator(self._settings.sums, run, self._reporter)
        self._observe(lambda observer, run: observer.on_open(run))
        self._readers = list(self._observers)
        return run

    def _finish(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None:
            deadline = time.monotonic() + max(request.seconds_left for request in self._flush_requests) / 2
            if self._accumulator is not None:
                self._accumulator.warn_if_unused()
            self._main.settle()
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
