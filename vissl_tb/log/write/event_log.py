"""The event log. Any thread puts records in, and one writer thread opens the log and stores them.

A value goes from here through `record_writer.py` to `run_writer.py`, which drops repeats and encodes it, and
on to `appender.py`.

Opening may take a while: an old log with no index must be read whole, and under `vissl-tb run` only the
points can show which run a new folder continues. Meanwhile the `WaitingRoom` keeps them through a kill.
"""

import shutil
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from vissl_tb.common.file_names import ASIDE_PREFIX
from vissl_tb.common.records import SCALAR_BYTES, Record, Scalar, Scalars
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import INBOX_BYTES, FlushLevel, in_background
from vissl_tb.log.format.notes import NoteBody, StopNote
from vissl_tb.log.read.attempts import BEAT_SEC
from vissl_tb.log.read.index import load_index, needs_long_scan, save_index
from vissl_tb.log.read.resume import NewSteps
from vissl_tb.log.write import closed_runs
from vissl_tb.log.write.csv_mirror import CsvMirror
from vissl_tb.log.write.ownership import AnotherRanksLogError, RunSettings, TakenOverError
from vissl_tb.log.write.record_writer import LogObserver, RecordWriter
from vissl_tb.log.write.step_reducer import NoteRecord
from vissl_tb.log.write.storage_worker import StorageWorker

_MOST_STEPS = 128  # of a tag, which the locator is shown
_LATE_CSV_CLOSE_SEC = 60
_PROMPT_WRITE_SEC = 0.02  # saving a checkpoint takes longer, so a kill just after it loses no point
_PLAIN_WRITERS_PATIENCE_SEC = 5.0  # torch's writer waits for room without end


class Locator(Protocol):
    """Finds the run of a folder that a script has named."""

    def locate(self, new: Mapping[str, NewSteps], *, is_final: bool) -> Path | None:
        """Return the run's folder, or None if the steps so far, by sub-run, cannot tell it yet."""

    def link(self, directory: Path, files: list[Path]) -> None:
        """Show in the script's folder the runs in `directory` that are being written to these files."""


class WaitingRoom:
    """Holds the records in memory, and in `aside`. Only the event log's thread uses it."""

    def __init__(
        self, directory: Path, settings: RunSettings, locator: Locator | None, reporter: WarningReporter
    ) -> None:
        self.records: list[Record | Scalar] = []
        self.aside: RecordWriter | None = None
        self._directory, self._settings, self._locator, self._reporter = (
            directory,
            settings,
            locator,
            reporter,
        )
        self._new: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._size = self._stored_count = 0
        self._scan: Future[None] | None = None

    def add(self, records: list[Record | Scalar]) -> None:
        self.records += records
        for record in records:
            self._size += SCALAR_BYTES if isinstance(record, tuple) else record.size
            if isinstance(record, tuple):
                self._note_step("", record[2], record[0])
            elif isinstance(record, Scalars):
                for tag in record.tags:
                    self._note_step(record.sub_run, tag, record.step)

    def ready_directory(self, seconds_left: float | None = None) -> Path | None:
        """Return the log's folder if it can be opened at once. `seconds_left` is given at the close."""
        is_full = self._size > INBOX_BYTES
        if self._locator is not None:
            if not (found := self._locator.locate(self._new, is_final=is_full or seconds_left is not None)):
                return None
            self._directory, self._locator = found, None
        if self._scan is None and self._settings.is_shared and needs_long_scan(self._directory):
            self._scan = in_background(partial(_scan, self._directory))
        if self._scan is not None and wait([self._scan], None if is_full else seconds_left or 0).not_done:
            return None
        return self._directory

    def store(self, *, sync: bool) -> None:
        if self.aside is None and self.records and self._settings.is_shared:
            self._directory.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=ASIDE_PREFIX, dir=self._directory))
            folder.rmdir()  # it is private, and only its name is wanted
            start = replace(self._settings.start, named_step=None, means_to_train=False)
            settings = replace(self._settings, start=start, start_step=None, infers_start=False)
            self.aside = RecordWriter(folder, settings, self._reporter)
        if self.aside is not None:
            self.aside.add(self.records[self._stored_count :])
            self._stored_count = len(self.records)
            self.aside.store(sync=sync)

    def withdraw(self) -> None:
        """Delete the points, now that the log has them."""
        if self.aside is not None:
            shutil.rmtree(self.aside.directory, ignore_errors=True)

    def _note_step(self, sub_run: str, tag: str, step: int) -> None:
        if len(steps := self._new[sub_run][tag]) < _MOST_STEPS:
            steps.append(step)


def _scan(directory: Path) -> None:
    with suppress(OSError):  # opening the log reports it
        save_index(directory, load_index(directory))


class EventLog(StorageWorker):
    """Writes one attempt's records to a log folder. Only `flush` and `close` wait for storage.

    With a `locator`, `directory` is the job's log, and the locator finds the run in it. Callers add to the
    inbox and `_notes`, and set `_stop`. All else belongs to the writer thread.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        observers: Sequence[LogObserver],
        reporter: WarningReporter,
        locator: Locator | None = None,
    ) -> None:
        super().__init__("event log", directory, settings.sync_every_sec, reporter)
        self._settings, self._observers, self._locator = settings, observers, locator
        self._patience_sec = _PLAIN_WRITERS_PATIENCE_SEC if settings.is_shared else 0.0
        self._csv = CsvMirror(directory, settings, reporter) if settings.start.csv else None
        self._room: WaitingRoom | None = WaitingRoom(directory, settings, locator, reporter)
        self._opened: RecordWriter | None = None
        self._notes: deque[NoteBody] = deque(maxlen=1000)
        self._stop: StopNote | None = None
        self._is_taken_over = self._is_released = False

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
        return None if self._opened is None else self._opened.main.overview.end

    @property
    def is_open(self) -> bool:
        """Return whether the log has been opened, and no other attempt has taken it since."""
        return self._opened is not None and not self._is_taken_over

    @property
    def event_file(self) -> Path:
        """Return the file that is being written. It exists after a flush."""
        return next(iter(self._written_files()), self.directory)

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
    def _writer(self) -> RecordWriter | None:
        return self._opened or (self._room.aside if self._room else None)

    def _written_files(self) -> list[Path]:
        runs = self._writer.stored_runs if self._writer else []
        return [run.directory / run.file.written.file for run in runs]

    def _absorb(self, records: list[Record | Scalar]) -> None:
        while self._notes:
            records.append(NoteRecord(self._notes.popleft()))
        if self._opened is not None:
            self._opened.add(records)
        elif self._room is not None:
            self._room.add(records)

    def _before_flush(self, level: FlushLevel) -> None:
        if level >= FlushLevel.SYNCED:
            self._open_if_ready(self._half_of_time_left())
        if self._opened is not None:
            self._opened.before_flush(level)

    def _sleep(self) -> None:
        """Wait for the next cycle. A prompt log sleeps until a record comes, and then writes it soon."""
        is_busy = self._flush_requests or self._failing or self._awaits_device or self._room is not None
        if is_busy or not self._settings.is_prompt:
            super()._sleep()
            return
        self._is_asleep = True  # first, so that a record which comes after the next line wakes us
        if not self._inbox:
            self._collect_requests(timeout=BEAT_SEC)
        self._is_asleep = False
        if self._inbox and not self._flush_requests and not self._has_backlog:
            self._collect_requests(timeout=_PROMPT_WRITE_SEC)  # the rest of the step joins the same write

    def _cycle(self) -> None:
        """Run a cycle. After a later attempt has taken the log over, only discard what is put."""
        if not self._is_taken_over:
            try:
                super()._cycle()
                return
            except TakenOverError as error:
                self._is_taken_over, self._room = True, None
                self._release()
                message = (
                    f"a later attempt has taken over {self.directory}; this process no longer writes to it"
                )
                if not isinstance(error, AnotherRanksLogError):
                    self._reporter.storage_fault("taken over", message)
        self._take(len(self._inbox))
        for request in self._flush_requests:
            request.complete()

    def _store(self, *, sync: bool) -> None:
        self._open_if_ready()
        if self._opened is not None:
            self._opened.store(sync=sync)
            if self._room is not None:
                self._room.withdraw()
                self._room = None
        elif self._room is not None:
            self._room.store(sync=sync)
        if self._locator is not None and self._writer is not None:
            self._locator.link(self._writer.directory, self._written_files())

    def _open_if_ready(self, seconds_left: float | None = None) -> None:
        room = self._room
        if self._opened is None and room is not None and (directory := room.ready_directory(seconds_left)):
            self.directory = directory
            self._opened = RecordWriter(directory, self._settings, self._reporter, self._observers, self._csv)
            self._opened.add(room.records)

    def _finish(self) -> None:
        stop, self._stop = self._stop, None
        if stop is not None and self._writer is not None:
            self._writer.finish(stop, time.monotonic() + self._half_of_time_left())
            if self._opened is None:
                message = (
                    f"the old log is still being read, so the new points are in {self._writer.directory}"
                )
                self._reporter.warn("aside", f"{message}. Nothing is lost.")

    def _half_of_time_left(self) -> float:
        return max(request.seconds_left for request in self._flush_requests) / 2

    def _release(self) -> None:
        opened = self._opened
        if opened is not None and not self._is_released:  # or another writer may have opened its runs again
            self._is_released = True
            opened.close()
            for run in opened.stored_runs:
                closed_runs.remember(run)

    def _run(self) -> None:
        try:
            super()._run()
        finally:
            # If `close` has timed out, nobody else is left to end the mirror's thread.
            if self._csv is not None:
                self._csv.request_flush(FlushLevel.CLOSED, _LATE_CSV_CLOSE_SEC)

    def _outlives_close_timeout(self) -> bool:
        # Opening the log late could take it away from an attempt that has started in the meantime.
        return self._writer is not None
