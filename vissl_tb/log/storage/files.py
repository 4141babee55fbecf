"""A log's event files: their order, their names, and who holds them."""

import fcntl
import os
import re
import socket
import time
from contextlib import suppress
from enum import Enum
from pathlib import Path

from vissl_tb.core.text import path_component, short_hash

_held: set[int] = set()


class Claim(Enum):
    OURS = "ours"
    TAKEN = "another live process holds the file"
    UNKNOWN = "the file system has no locks"


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith(".profile-empty")


def event_files(directory: Path) -> list[Path]:
    """In the order in which TensorBoard reads them."""
    with os.scandir(directory) as found:
        names = sorted(entry.name for entry in found if is_event_file(entry.name) and entry.is_file())
    return [directory / name for name in names]


def next_event_file(directory: Path) -> Path:
    """A new name that sorts after all others, even if this host's clock is behind."""
    name = f"events.out.tfevents.{int(time.time()):010d}.{path_component(socket.gethostname())[:64]}"
    newest = max((path.name for path in event_files(directory)), default="")
    if name <= newest:
        numbered = re.fullmatch(r"(.*)\.next(\d{6})", newest)
        name = f"{numbered[1]}.next{int(numbered[2]) + 1:06d}" if numbered else f"{newest}.next000001"
    return directory / name


def fence_of(path: Path) -> Path:
    """The empty file that tells a writer who still holds `path` that a later attempt has taken over."""
    return path.with_name(f".superseded-{short_hash(path.name)}")


def open_to_append(path: Path, *, create: bool = False) -> int:
    flags = os.O_WRONLY | (os.O_CREAT | os.O_EXCL if create else 0)
    descriptor = os.open(path, flags | os.O_APPEND, 0o666)
    _held.add(descriptor)
    return descriptor


def claim(descriptor: int) -> Claim:
    """Lock an event file for as long as it is open. The kernel lets go when the process dies."""
    for _ in range(3):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)  # it may be only `is_held` having a look
        except OSError:
            return Claim.UNKNOWN
        else:
            return Claim.OURS
    return Claim.TAKEN


def release(descriptor: int) -> None:
    _held.discard(descriptor)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is being forked may share it for a moment
    with suppress(OSError):
        os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _close_in_child() -> None:
    """A data loader's worker that outlives a killed trainer must not keep its lock."""
    while _held:
        with suppress(OSError):
            os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)
