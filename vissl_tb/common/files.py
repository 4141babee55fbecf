"""Writes files so that a kill leaves either the whole old content or the whole new one."""

import glob
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vissl_tb.common.file_names import DRAFT
from vissl_tb.common.text import hide_from_tensorboard, short_hash

_ABANDONED_AFTER_SEC = 3600


@contextmanager
def replacing(path: Path, *, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a draft that takes the place of `path` if the block ends without an error.

    Turn `durable` off only for a cache with a checksum. Then nothing is synced, and processes share a draft.
    The file is no more readable than `mode`, the umask and the file that it replaces allow.
    """
    draft = _own_draft(path) if durable else path.with_name(DRAFT.format(path.name))
    with suppress(FileNotFoundError):
        mode &= path.stat().st_mode | 0o600
    draft.unlink(missing_ok=True)  # it may be a link, or more readable
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    if durable:
        sync_directory(path.parent)


def overwrite(path: Path, content: bytes) -> None:
    """Write a small file in place. A link that someone has put there is not followed."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o666)) as file:
        file.write(content)


def _own_draft(path: Path) -> Path:
    """Name a draft that no other thread uses, and delete the drafts that killed processes left behind."""
    import psutil  # slow to import, and the commands that only read do without it

    host, name = short_hash(socket.gethostname()), hide_from_tensorboard(path.name)
    for other in path.parent.glob(f".{glob.escape(name)}.*draft"):
        owner = re.fullmatch(r"(?:(\w{10})-(\d+)-\d+\.)?draft", other.name[len(name) + 2 :])
        with suppress(OSError):
            is_dead = owner and owner[1] == host and not psutil.pid_exists(int(owner[2]))
            if is_dead or (owner and time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SEC):
                other.unlink()
    return path.with_name(DRAFT.format(f"{name}.{host}-{os.getpid()}-{threading.get_native_id()}"))


def sync_directory(directory: Path) -> None:
    """Make new names in `directory` durable, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of the data. One `os.write` may write only a part."""
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def state_folder() -> Path:
    """Return the user's folder for what our commands remember."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "vissl_tb")
