"""Records which of a script's folders each run of a job came from, under `vissl-tb run --checkpoint-dir`.

Each record is a file that is made only if it is missing. So of processes that claim a run, one wins.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vissl_tb.common.file_names import FOLDER_RECORDS
from vissl_tb.common.text import short_hash
from vissl_tb.common.typed_json import from_json
from vissl_tb.log.layout import safe_names

_BEING_WRITTEN_SEC = 2.0


class FolderRecord(NamedTuple):
    """Says that a run got its points from a folder. `generation` counts the run's folders from 0."""

    run: str  # its path in the job's log; empty for the job's own run
    folder: str
    generation: int = 0


class FolderRecords:
    """The records of one job. They never change, so each is read once."""

    def __init__(self, log: Path) -> None:
        self._directory = log / FOLDER_RECORDS
        self._known: dict[str, FolderRecord] = {}

    def read(self) -> list[FolderRecord]:
        """Return all records, with each run's newest one last."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self._directory) - self._known.keys():
                if (record := _read(self._directory / name)) is not None:
                    self._known[name] = record
        return sorted(self._known.values(), key=lambda record: (record.generation, record.run))

    def claim(self, record: FolderRecord) -> bool:
        """Write a record, and return False if the run has one of this generation already."""
        self._directory.mkdir(parents=True, exist_ok=True)
        path = self._directory / f"{short_hash(record.run)}-{record.generation}"
        try:
            with open(path, "x") as file:
                json.dump(record, file)
        except FileExistsError:
            return False
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return True


def _read(path: Path) -> FolderRecord | None:
    with suppress(OSError, RecursionError, ValueError):
        deadline = time.monotonic() + _BEING_WRITTEN_SEC
        while not (content := path.read_bytes()) and time.monotonic() < deadline:
            time.sleep(0.01)
        if not content:  # its writer was killed, and it must not block the run
            path.unlink()
        record = from_json(json.loads(content), FolderRecord)
        return record if record and (not record.run or safe_names([record.run])) else None
    return None
