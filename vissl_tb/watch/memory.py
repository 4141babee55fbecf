"""What the watcher remembers between looks and across restarts: what it has told, and what it still owes."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.common.files import replacing, state_folder
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.text import short_hash
from vissl_tb.common.typed_json import from_json, to_json


@dataclass
class WatchEvent:
    """One thing to tell. All fields but the last are the public JSON of `watch --command`."""

    run: str = ""
    kind: str = ""
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    message: str = ""
    log: str = ""  # the absolute folder, for the `why` command


@dataclass
class JobMemory:
    """What has been told of one job."""

    settled_as: str = ""  # the signature of its files, if nothing can happen until they change
    state: str = ""  # the state that was told last, with its attempt
    alerts: list[str] = field(default_factory=list)  # a hash of each alert in the index that was told
    no_progress_from: int | None = None  # the first attempt of the crash loop that was told
    no_progress_until: int = 0  # and its last so far
    is_damaged: bool = False
    suspect_since: float | None = None  # when it was first seen in a state that gets a grace time


@dataclass
class Memory:
    """The state file's content."""

    folders: list[str] = field(default_factory=list)  # those that have had their first look
    jobs: dict[str, JobMemory] = field(default_factory=dict)  # by the log's absolute path
    undelivered: dict[str, list[WatchEvent]] = field(default_factory=dict)  # by a hash of the receiver
    receivers: list[str] = field(default_factory=list)  # those hashes, as of the last look
    unreadable: list[str] = field(default_factory=list)  # the folders that were told to be so


class StateFile:
    """Loads and saves a `Memory`. If the file cannot be written, the watcher goes on with a warning."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self) -> Memory:
        try:
            saved = self.path.read_bytes()
        except FileNotFoundError:
            return Memory()
        with suppress(RecursionError, ValueError):
            fields = json.loads(saved or '{"jobs": {}}')
            if isinstance(fields, dict) and "jobs" in fields and (memory := from_json(fields, Memory)):
                return memory
        logger.warning("vissl_tb: %s is damaged, so this is a first look. It is kept as .old", self.path)
        os.replace(self.path, self.path.with_name(f"{self.path.name}.old"))
        return Memory()

    def save(self, memory: Memory) -> None:
        try:
            with replacing(self.path, mode=0o600) as file:
                file.write(json.dumps(memory, default=to_json).encode())
        except OSError as error:
            logger.warning("vissl_tb: cannot write %s: %s. A restart may repeat messages.", self.path, error)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second watcher with this file from telling everything twice."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self.path.with_name(f".{self.path.name}.lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another watcher is using {self.path}; give this one its own --state"
                ) from None
            except OSError:
                pass  # this file system has no locks
            yield


def default_state_path(folders: Sequence[Path]) -> Path:
    """Return a file in the user's state folder that is the same whenever these folders are watched."""
    name = short_hash("\0".join(sorted(str(folder) for folder in folders)))
    return state_folder() / f"watch-{name}.json"
