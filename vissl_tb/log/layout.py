"""Finds logs and their event files, and keeps the records of a launch and of a script's folders.

Each `FolderRecord` is a file that is made only if it is missing. So of processes that claim a run, one wins.
"""

import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vissl_tb.common.file_names import (
    CSV_FOLDER,
    CSV_POSITION_NAME,
    FOLDER_RECORDS,
    LAUNCHED_NAME,
    SUBMITTED_NAME,
    event_file_name,
    is_event_file,
)
from vissl_tb.common.files import replacing
from vissl_tb.common.reporting import logger
from vissl_tb.common.text import short_hash
from vissl_tb.common.typed_json import from_json, to_json
from vissl_tb.log.format.notes import StartNote

_IS_SAFE = re.compile(r"(?!\.)[^\0]{1,255}")
_BEING_WRITTEN_SEC = 2.0


def event_files(directory: Path) -> list[Path]:
    """List a log's event files in the order in which TensorBoard reads them."""
    with os.scandir(directory) as found:
        names = sorted(entry.name for entry in found if is_event_file(entry.name) and entry.is_file())
    return [directory / name for name in names]


def next_event_file(directory: Path, after: str = "", suffix: str = "") -> Path:
    """Return a path for a new event file that sorts last. `after` names one that a stale listing may lack."""
    newest = max([after, *(path.name for path in event_files(directory))])
    return directory / event_file_name(time.time(), socket.gethostname(), suffix, newest)


def find_logs(root: Path, belongs: Callable[[str], bool] = is_event_file) -> list[Path]:
    """List every folder at or under `root` that has event files, but for those that only link to another."""
    found = {Path(folder): list(filter(belongs, names)) for folder, names in _walk(root)}
    logs = [folder for folder, names in found.items() if names]
    linking = {log: found[log] for log in logs if all((log / name).is_symlink() for name in found[log])}
    return sorted(set(logs) - repeated_logs(linking, logs))


def repeated_logs(linking: Mapping[Path, list[str]], logs: Iterable[str | Path]) -> set[Path]:
    """Of some folders whose files are all links, return those that only lead to another of `logs`."""
    real = {Path(log).resolve() for log in logs} if linking else set()
    return {
        log
        for log, names in linking.items()
        if all((target := (log / it).resolve().parent) in real and target != log.resolve() for it in names)
    }


def _walk(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder with its files. Links are followed, as by TensorBoard, but only to new folders."""
    roots, walked = [os.fspath(root)], list[str]()
    for top in roots:
        real = os.path.realpath(top)
        if Path(os.path.dirname(top)).resolve().is_relative_to(real) and walked:
            logger.warning("vissl_tb: skipping %s, a link that leads in a circle", top)
        elif not any(Path(real).is_relative_to(it) for it in walked if real.startswith(it)):
            walked.append(real)
            for folder, inner, names in os.walk(top):
                if CSV_POSITION_NAME in names and CSV_FOLDER in inner:
                    inner.remove(CSV_FOLDER)
                roots += filter(os.path.islink, (os.path.join(folder, name) for name in sorted(inner)))
                yield folder, names


def safe_names(sub_runs: list[str]) -> list[str]:
    """Keep the names that stay inside the log's folder. Names that were read from a log may be anything."""
    return [name for name in sub_runs if all(map(_IS_SAFE.fullmatch, name.split("/")))]


@dataclass
class Submission:
    """What `launch` knows of a job. Secrets are masked in all of it."""

    scheduler: str = ""  # empty for a job on the submitting machine
    job_id: str = ""
    submitted_at: float = 0.0
    host: str = ""
    command: str = ""
    stderr: str = ""
    result: str = ""  # the file in which submitit stores rank 0's outcome
    cluster: str = ""
    user_id: int | None = None
    array_task: str = ""
    config: str = ""  # as YAML, with the overrides applied
    identity: str = ""  # a hash of the config and the command, which a job shares with its twin
    overrides: dict[str, str] = field(default_factory=dict)  # those that are hyperparameters
    snapshot: str = ""  # its folder
    commit: str = ""  # of the snapshot
    follows: str = ""  # the folder name of the job that this one was submitted to go on from


def write_submission(log: Path, submission: Submission, name: str = SUBMITTED_NAME) -> None:
    log.mkdir(parents=True, exist_ok=True)
    with replacing(log / name, durable=False) as file:
        file.write(json.dumps(to_json(submission)).encode())


def read_submission(log: Path, name: str = SUBMITTED_NAME) -> Submission | None:
    with suppress(OSError, RecursionError, ValueError):
        return from_json(json.loads((log / name).read_bytes()), Submission)
    return None


def mark_as_launched(submitted_in: Path, log: Path) -> None:
    """Move a job's record into the log that it has opened, unless that is not the one that `launch` meant.

    The two folders differ in the job id for an array's task, and with `FOLLOW_CHECKPOINT`.
    """
    differing = sum(ours != theirs for ours, theirs in zip(submitted_in.parts, log.parts, strict=False))
    if differing <= 1 and len(submitted_in.parts) == len(log.parts):
        with suppress(OSError):
            (submitted_in / SUBMITTED_NAME).replace(log / LAUNCHED_NAME)
            os.removedirs(submitted_in)  # if it is empty now


class FolderRecord(NamedTuple):
    """Says that a run got its points from a folder. `generation` counts the run's folders from 0."""

    run: str  # its path in the job's log; empty for the job's own run
    folder: str
    generation: int = 0
    claimant: StartNote | None = None  # the process that has named the folder; it may not have written yet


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
                json.dump(record, file, default=to_json)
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
