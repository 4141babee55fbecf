"""Keeps a plain writer's points on the disk until its log can be opened.

That may take a while: an old log with no index must be read whole, and under `vissl-tb run` only the points
can show which run a new folder continues. Meanwhile they go to a log of their own, which outlasts a kill.
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from vissl_tb.common.file_names import ASIDE_PREFIX
from vissl_tb.common.records import SCALAR_BYTES, Record, Scalar, Scalars
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import INBOX_BYTES, in_background
from vissl_tb.log.read.index import load_index, needs_long_scan, save_index
from vissl_tb.log.read.resume import NewSteps
from vissl_tb.log.write.ownership import RunSettings
from vissl_tb.log.write.record_writer import RecordWriter

_MOST_STEPS = 128  # of a tag, which the locator is shown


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
