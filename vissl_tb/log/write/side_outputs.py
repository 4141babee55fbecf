"""Writes what a log keeps beside its own event files: sub-runs, as from `add_scalars`, and embeddings.

If one of them cannot be written, the others and the main run go on.
"""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vissl_tb.common.records import Embedding, Encoded, Scalars
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.entries import Points
from vissl_tb.log.format.notes import StopNote, SubRunNote
from vissl_tb.log.layout import safe_names
from vissl_tb.log.read.index import load_index
from vissl_tb.log.write.closed_runs import open_run
from vissl_tb.log.write.csv_mirror import CsvMirror
from vissl_tb.log.write.projector import Projector
from vissl_tb.log.write.run_writer import RunWriter
from vissl_tb.log.write.unordered import UnorderedRunWriter

_ROOM_BYTES = 16 << 20  # for all that failing sides hold
_RETRY_SEC = 1.0


class _SubRun:
    """One sub-run. Its records wait in memory until its folder can be opened."""

    def __init__(self, directory: Path, csv: CsvMirror | None, reporter: WarningReporter) -> None:
        self.directory = directory
        self.run: RunWriter | UnorderedRunWriter | None = None
        self.waiting: list[Scalars | Encoded | StopNote] = []
        self.deadline = 0.0  # for what is left to do after a `StopNote`
        self._csv = csv
        self._reporter = reporter

    def store(self, main: RunWriter | None, *, sync: bool) -> None:
        run = self.run = self.run or self._open(main)
        if isinstance(run, RunWriter) and main is not None and not main.awaits_start:
            run.settle(is_closing=False)  # it follows the main run's start
        waiting, self.waiting = self.waiting, []
        for record in waiting:
            if isinstance(record, StopNote):
                run.settle(is_closing=True)
                run.add_note(record)
                run.finish(self.deadline - time.monotonic())
            elif isinstance(record, Encoded):
                run.add_event(record.event, "write", record.clock)
            elif record.tags:
                points = Points(record.step, record.wall_time, record.tags, record.values, clock=record.clock)
                run.add_scalars(points, record.on_repeat)
        run.store(sync=sync)

    def _open(self, main: RunWriter | None) -> RunWriter | UnorderedRunWriter:
        if main is None:
            return UnorderedRunWriter(self.directory)
        main.file.owner.check()
        start = main.settings.start
        parent = start.parent and f"../{start.parent}/{self.directory.name}"
        origin = main.settings.origin and main.settings.origin / self.directory.relative_to(main.directory)
        settings = replace(main.settings, start=replace(start, parent=parent, is_sub_run=True), origin=origin)
        run = open_run(self.directory, settings, self._reporter, main)
        if self._csv is not None:
            self._csv.follow(run)
        return run


class SideOutputs:
    """All sub-runs and embeddings of one attempt. Only the event log's thread uses it."""

    def __init__(self, directory: Path, csv: CsvMirror | None, reporter: WarningReporter) -> None:
        self._directory = directory
        self._csv = csv
        self._reporter = reporter
        self._main: RunWriter | None = None  # a log whose steps come in any order has none
        self._projector = Projector(directory)
        self._sub_runs: dict[str, _SubRun] = {}
        self._failed_at: dict[_SubRun | Projector, float] = {}
        self._faults: set[object] = set()  # the causes that were reported
        self._held: dict[_SubRun | Projector, int] = {}  # bytes that each has been given since it failed

    def follow(self, main: RunWriter) -> None:
        """Rewind the side outputs as the main run was rewound. A new branch gets its parent's sub-runs."""
        self._main, overview, start_step = main, main.overview, main.settings.start_step
        main.listeners.append(self._projector.on_change)
        if overview.attempts[0].parent and not overview.has_copied_history:
            with suppress(OSError):
                for name in load_index(self._directory / overview.attempts[0].parent).overview.sub_runs:
                    main.add_note(SubRunNote(name))
        if start_step is not None or main.settings.infers_start:
            for name in safe_names(overview.sub_runs):
                self._sub_run(name)

    def add(self, record: Scalars | Encoded) -> None:
        """Queue a record for the sub-run that it names."""
        if self._has_room(sub_run := self._sub_run(record.sub_run), record.size):
            sub_run.waiting.append(record)

    def add_embedding(self, embedding: Embedding) -> None:
        if self._has_room(self._projector, embedding.size):
            self._projector.add(embedding)

    def stop(self, stop: StopNote, deadline: float) -> None:
        for sub_run in self._sub_runs.values():
            sub_run.waiting.append(stop)
            sub_run.deadline = deadline

    def store(self, *, sync: bool) -> None:
        sides: list[_SubRun | Projector] = [*self._sub_runs.values(), self._projector]
        for side in sides:
            if not sync and side in self._failed_at and time.monotonic() - self._failed_at[side] < _RETRY_SEC:
                continue
            try:
                if isinstance(side, _SubRun):
                    side.store(self._main, sync=sync)
                elif side.has_work:
                    if self._main is not None:
                        self._main.file.owner.check()
                    side.store()
            except OSError as error:
                self._failed_at[side] = time.monotonic()
                what = "the embeddings" if side is self._projector else "the sub-run"
                message = f"cannot write {what} in {side.directory}: {error}. The rest of the log goes on."
                self._faults.add((what, error.errno))
                self._reporter.storage_fault((what, error.errno), message, error)
            else:
                self._failed_at.pop(side, None)
                self._held.pop(side, None)
        if sync and not self._failed_at:
            self._reporter.forget(self._faults)

    def stored_runs(self) -> list[RunWriter]:
        return [
            it.run
            for it in self._sub_runs.values()
            if isinstance(it.run, RunWriter) and it not in self._failed_at
        ]

    def close(self) -> None:
        for sub_run in self._sub_runs.values():
            if sub_run.run is not None:
                sub_run.run.close()

    def _sub_run(self, name: str) -> _SubRun:
        if name not in self._sub_runs:
            self._sub_runs[name] = _SubRun(self._directory / name, self._csv, self._reporter)
        return self._sub_runs[name]

    def _has_room(self, side: _SubRun | Projector, size: int) -> bool:
        """Return whether a record may be queued. Only outputs that are failing have a limit."""
        if side not in self._failed_at:
            return True
        if sum(self._held.values()) > _ROOM_BYTES:
            message = f"new records for {side.directory} are being dropped, as it cannot be written"
            self._reporter.storage_fault("side full", message)
            return False
        self._held[side] = self._held.get(side, 0) + size
        return True
