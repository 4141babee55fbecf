"""Turns one attempt's records into events, and routes them to the main run and the side outputs."""

import time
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
from vissl_tb.log.format.events import checksum_of, note_event
from vissl_tb.log.format.notes import (
    EmbeddingNote,
    HparamsCallNote,
    Note,
    StopNote,
    SubRunNote,
)
from vissl_tb.log.format.summaries import histogram_summary
from vissl_tb.log.read.attempts import BEAT_SEC, HeartbeatFile
from vissl_tb.log.write import closed_runs
from vissl_tb.log.write.accumulator import Accumulator
from vissl_tb.log.write.csv_mirror import CsvMirror
from vissl_tb.log.write.ownership import RunSettings
from vissl_tb.log.write.run_writer import RunWriter
from vissl_tb.log.write.side_outputs import SideOutputs
from vissl_tb.log.write.step_reducer import NoteRecord, StepReducer
from vissl_tb.log.write.unordered import UnorderedRunWriter


class LogObserver:
    """Watches the log on the writer thread. The records that its methods return are written too."""

    reads_points = False  # set this to get `on_points`, and clear it to stop

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        """Called once the log is open. It is rewound later, when the first points have come."""
        return ()

    def on_points(self, run: RunWriter, points: Points) -> None:
        """Called with each event of scalars in the main run."""

    def on_batch(self, run: RunWriter) -> Iterable[Record]:
        """Called after each batch of records, which is about once a second."""
        return ()

    def on_close(self, run: RunWriter) -> Iterable[Record]:
        """Called before the attempt's last write."""
        return ()


class RecordWriter:
    """Opens a log's folder for one attempt. `add` only encodes, and `store` writes.

    Only the event log's thread uses it.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        reporter: WarningReporter,
        observers: Sequence[LogObserver] = (),
        csv: CsvMirror | None = None,
    ) -> None:
        self.directory, self._reporter, self._observers, self._csv = directory, reporter, observers, csv
        self._side_outputs = SideOutputs(directory, csv, reporter)
        self._heartbeat = HeartbeatFile(directory)
        self._reducer = StepReducer()
        self._readers: list[LogObserver] = []
        self._accumulator: Accumulator | None = None
        self.main: RunWriter | UnorderedRunWriter
        if not settings.ordered:
            self.main = UnorderedRunWriter(directory)
            return
        self.main = run = closed_runs.open_run(directory, settings, reporter)
        if csv is not None:
            csv.follow(run)
        self._side_outputs.follow(run)
        if settings.sums is not None:
            self._accumulator = Accumulator(settings.sums, run, reporter)
        self._observe(lambda observer, run: observer.on_open(run))
        self._readers = list(observers)

    @property
    def stored_runs(self) -> list[RunWriter]:
        """Return the main run and the sub-runs, but for those whose last write has failed."""
        return [self.main, *self._side_outputs.stored_runs()] if isinstance(self.main, RunWriter) else []

    def add(self, records: Iterable[Record | Scalar]) -> None:
        self._add_reduced(self._reducer.add(records, time.monotonic()))
        self._readers = [observer for observer in self._readers if observer.reads_points]
        self._observe(lambda observer, run: observer.on_batch(run))

    def before_flush(self, level: FlushLevel) -> None:
        self._add_reduced(self._reducer.release(with_step_values=level >= FlushLevel.SYNCED))
        if level is FlushLevel.SYNCED:  # a checkpoint is about to rely on the log
            self.main.settle(is_closing=False)
        if self._accumulator is not None:
            self._accumulator.note()

    def store(self, *, sync: bool) -> None:
        if self._heartbeat.beat():  # first, so that a job which trains on through a full disk is seen to live
            self._note_quiet_time()
        self.main.store(sync=sync)
        self._side_outputs.store(sync=sync)
        if self._csv is not None:
            self._csv.release(self.stored_runs)

    def finish(self, stop: StopNote, deadline: float) -> None:
        """Add what belongs at the very end of the attempt."""
        if self._accumulator is not None:
            self._accumulator.warn_if_unused()
            if not stop.cause:  # the hook has then written its last step
                self._add_all(self._accumulator.last_tags())
        self.main.settle(is_closing=True)
        self.main.add_note(stop)
        self._side_outputs.stop(replace(stop, last_step=None), deadline)
        self._observe(lambda observer, run: observer.on_close(run))
        self.main.finish(deadline - time.monotonic())

    def close(self) -> None:
        self.main.close()
        self._side_outputs.close()

    def _add_reduced(self, records: Iterable[Record | Scalar]) -> None:
        accumulator = self._accumulator
        self._add_all(records if accumulator is None else self._accumulated(records, accumulator))

    def _accumulated(
        self, records: Iterable[Record | Scalar], accumulator: Accumulator
    ) -> Iterator[Record | Scalar]:
        """Pass the records on, with the accumulator's results in place of those that it takes."""
        for record in records:
            if isinstance(record, StepValues):
                yield from accumulator.add(record)
            else:
                yield record
        yield from accumulator.due_tags()

    def _add_all(self, records: Iterable[Record | Scalar]) -> None:
        """Encode records in order. Scalars of one step and clock that follow each other go into one event."""
        step, wall_time = 0, 0.0
        clock: int | None = None
        on_repeat: OnRepeat = "write"
        tags: list[str] = []
        values: list[float] = []
        are_apart = bool(self.main.overview.threads)  # a resume tells each thread's points by their own times
        for record in records:
            if isinstance(record, tuple):
                if tags and (record[0] != step or record[4] != clock or on_repeat != "write" or are_apart):
                    self._add_points(new_points(step, wall_time, tuple(tags), values, clock), on_repeat)
                    tags, values = [], []
                step, wall_time, tag, value, clock = record
                on_repeat = "write"
                tags.append(tag)
                values.append(value)
            elif isinstance(record, Scalars) and not (
                record.sub_run or record.at_last_step or record.keeps_wall_time
            ):
                own_clock = None if record.clock == record.step else record.clock
                is_alike = record.step == step and own_clock == clock and record.on_repeat == on_repeat
                if tags and (are_apart or not is_alike):
                    self._add_points(new_points(step, wall_time, tuple(tags), values, clock), on_repeat)
                    tags, values = [], []
                if record.weight[0] > 0:
                    step, wall_time, clock, on_repeat = (
                        record.step,
                        record.wall_time,
                        own_clock,
                        record.on_repeat,
                    )
                    tags += record.tags
                    values += record.values
            else:
                if tags:
                    self._add_points(new_points(step, wall_time, tuple(tags), values, clock), on_repeat)
                    tags, values = [], []
                with self._reporter.warn_on_error(f"a record of the kind {type(record).__name__}"):
                    self._add_alone(record)
                are_apart = bool(self.main.overview.threads)
        if tags:
            self._add_points(new_points(step, wall_time, tuple(tags), values, clock), on_repeat)

    def _add_alone(self, record: Record) -> None:
        """Encode a record that shares its event with no other."""
        if isinstance(record, Scalars):
            self._route_scalars(record)
        elif isinstance(record, Encoded) and record.sub_run:
            self._add_to_sub_run(record)
        elif isinstance(record, Encoded):
            self.main.add_event(record.event, "write", record.clock)
        elif isinstance(record, NoteRecord):
            self.main.add_note(record.body)
        elif isinstance(record, Histograms):
            self._add_histograms(record)
        elif isinstance(record, Embedding):
            tag, _, step = record.info.tensor_name.rpartition(":")
            note = Note(int(step), record.wall_time, rewinds=False, body=EmbeddingNote(tag))
            self.main.add_event(note_event(note), "write", record.clock)
            self._side_outputs.add_embedding(record)
        elif isinstance(record, HparamsRecord):
            self._add_hparams(record)

    def _route_scalars(self, record: Scalars) -> None:
        end = max(self.main.overview.end or 0, 0)
        if record.at_last_step:
            record = replace(record, step=end)
        if record.sub_run and not (record.only_below_end and record.step >= end):
            self._add_to_sub_run(record)
        elif record.tags:
            points = new_points(record.step, record.wall_time, record.tags, record.values, record.clock)
            self._add_points(points, record.on_repeat)

    def _add_to_sub_run(self, record: Scalars | Encoded) -> None:
        # The main log must name a sub-run before it exists, or a resume would not rewind it.
        if record.sub_run not in self.main.overview.sub_runs:
            self.main.add_note(SubRunNote(record.sub_run))
        self._side_outputs.add(record)

    def _add_hparams(self, record: HparamsRecord) -> None:
        """Add hyperparameters and results to the run, or to a sub-run if they would replace anything."""
        overview, value = self.main.overview, record.hparams[0].event.summary.value[0]
        present, sub_run = overview.latest.get(value.tag), record.metrics.sub_run
        content = (checksum_of(value), record.metrics.tags, list(record.metrics.values))
        name = hparams_sub_run(str(self.directory), content)
        has_results = any(overview.highest(tag) is not None for tag in record.metrics.tags)
        if not sub_run and (has_results or (present is not None and present[1] != checksum_of(value))):
            if name in overview.hparams_calls:
                return
            sub_run = name
        if not sub_run:
            self.main.add_note(HparamsCallNote(name))
        for part in record.hparams:
            self._add_alone(replace(part, sub_run=sub_run))
        self._route_scalars(replace(record.metrics, sub_run=sub_run, clock=record.clock))

    def _add_histograms(self, record: Histograms) -> None:
        step, wall_time = record.step, record.wall_time
        for tag, bucket_counts in zip(record.tags, record.counted, strict=True):
            histogram = bucket_counts.histogram()
            if len(histogram.counts):
                event = Event(step=step, wall_time=wall_time, summary=histogram_summary(tag, histogram))
                self.main.add_event(event, record.on_repeat, record.clock)
            if histogram.non_finite:
                points = new_points(
                    step, wall_time, (f"{tag}/non_finite",), (histogram.non_finite,), record.clock
                )
                self._add_points(points, record.on_repeat)

    def _add_points(self, points: Points, on_repeat: OnRepeat) -> None:
        run = self.main
        try:
            run.add_scalars(points, on_repeat)
        except Exception as error:
            self._add_one_by_one(points, on_repeat, error)
            return

        for observer in self._readers:
            if observer.reads_points and isinstance(run, RunWriter):
                with self._reporter.warn_on_error(type(observer).__name__):
                    observer.on_points(run, points)

    def _add_one_by_one(self, points: Points, on_repeat: OnRepeat, error: Exception) -> None:
        """Split an event that could not be encoded, so that only the tag at fault is lost."""
        if len(points.tags) == 1:
            self._reporter.warn_of_error(f"the tag {points.tags[0]!r}", error)
            return
        for tag, value in zip(points.tags, points.values, strict=False):
            self._add_points(points._replace(tags=(tag,), values=(value,)), on_repeat)

    def _observe(self, moment: Callable[[LogObserver, RunWriter], Iterable[Record]]) -> None:
        if isinstance(run := self.main, RunWriter):
            for observer in self._observers:
                with self._reporter.warn_on_error(type(observer).__name__):
                    self._add_all(moment(observer, run))

    def _note_quiet_time(self) -> None:
        """Show that the attempt runs while it logs nothing, or a kill would book that time as queued."""
        for attempt in self.main.overview.attempts[-1:]:
            quiet_sec = time.time() - (attempt.last_point_at or attempt.started)
            unnoted_sec, spent = time.time() - attempt.last_write, attempt.time_spent
            if not attempt.ended and unnoted_sec > max(BEAT_SEC / 2, quiet_sec / 10):
                stalled_sec = spent.stalled_sec + (unnoted_sec if spent.is_stalled else 0.0)
                self.main.add_note(replace(spent, stalled_sec=stalled_sec))
