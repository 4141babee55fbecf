"""Gets each record into an event file exactly once, whatever errors the storage reports."""

import errno
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from vissl_tb.common.files import replacing, sync_directory, write_all
from vissl_tb.log.format.events import framed, version_event
from vissl_tb.log.format.framing import frame, last_boundary
from vissl_tb.log.layout import next_event_file
from vissl_tb.log.read.records import Position

_SMALLEST_FULL_FILE = 1 << 20  # under a lower size limit, wait instead of making countless files
_MOST_REPEATED_BYTES = 64 << 20
_CANNOT_APPEND = (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.ESPIPE)


class ConcurrentWriteError(Exception):
    """Another process has appended to this attempt's file."""


class Appender:
    """Appends whole records to the newest event file of a folder. Add to `unsynced`, and then call `write`.

    The file is durable up to `synced`, and `unsynced` holds every record after that, because a network file
    system may report a failed write only at fsync. After any error, the file is read back and compared with
    `unsynced`. If it is a prefix, writing goes on from there. If not, the first record that differs begins a
    new file.

    The file is open only during a write. A forked child would inherit an open one, and closing that waits
    for the mount. The exception is `is_write_once`, for mounts of object stores, which cannot append to a
    closed file. There the file stays open until it is sealed, and the next write begins a new one.
    """

    def __init__(
        self,
        directory: Path,
        at: Position,
        *,
        is_write_once: bool,
        may_start_over: bool = True,
        suffix: str = "",
    ) -> None:
        """Go on at the position `at`, which is a file's end. The log's beginning stands for a new file."""
        self.directory = directory
        self.is_write_once = is_write_once
        self.unsynced = bytearray()
        self._suffix = suffix
        self._is_sealed = False
        self._name = at.file
        self._is_made = bool(at.file)
        self._size = at.offset
        self._written = 0  # how much of `unsynced` the OS has
        # Where this attempt's records begin in the file, or -1 if they are not all in this file.
        self._own_from = at.offset if may_start_over else -1
        self._error: OSError | None = None
        self._descriptor: int | None = None
        if not at.file:
            self._insert_version()

    @property
    def synced(self) -> Position:
        return Position(self._name, self._size)

    @property
    def written(self) -> Position:
        return Position(self._name, self._size + self._written)

    def has_work(self, *, sync: bool) -> bool:
        if sync and self._descriptor is not None:
            return True
        return bool(self.unsynced) and (sync or self._written < len(self.unsynced) or self._error is not None)

    def write(self, *, sync: bool, seal: bool) -> None:
        """Hand all records to the OS. After an `OSError`, call again to retry."""
        try:
            if self._error is not None and self._is_made:
                self._recover(self._error)
            self._write(sync=sync, seal=seal)
        except OSError as error:
            self._error = error
            with suppress(OSError):
                self.close()
            raise
        self._error = None

    def start_over(self, rewrite: Callable[[bytes], bytes]) -> None:
        """Move this attempt's records to a new file, as `rewrite` returns them."""
        if self._own_from < 0 or self._size - self._own_from > _MOST_REPEATED_BYTES:
            self.move_to_new_file()
            return
        with suppress(OSError):
            self.close()
        with open(self._path, "rb") as file:
            file.seek(self._own_from)
            self.unsynced[:] = rewrite(file.read(self._size - self._own_from) + self.unsynced)
        self._leave_file(intact=0)
        self._own_from = 0

    def move_to_new_file(self) -> None:
        """Go on in a new file, with the records that are not yet written."""
        with suppress(OSError):
            self.close()
        self._leave_file(intact=last_boundary(self.unsynced, self._written))

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    @property
    def _path(self) -> Path:
        return self.directory / self._name

    def _write(self, *, sync: bool, seal: bool) -> None:
        if self._is_sealed:
            self._leave_file(intact=0)
        is_reopened = self._is_made and self._descriptor is None
        try:
            descriptor = self._descriptor = self._opened() if self._descriptor is None else self._descriptor
            write_all(descriptor, bytes(self.unsynced[self._written :]))
        except OSError as error:
            if not is_reopened or error.errno not in _CANNOT_APPEND:
                raise
            with suppress(OSError):
                self.close()
            # An earlier attempt's file may just be another user's.
            self.is_write_once |= self._own_from <= 0 or error.errno != errno.EACCES
            self._leave_file(intact=last_boundary(self.unsynced, self._written))
            self._write(sync=sync, seal=seal)
            return
        self._written = len(self.unsynced)
        if sync:
            os.fsync(descriptor)
        if seal or not self.is_write_once:
            self.close()
            self._is_sealed = self.is_write_once and sync
        if sync:
            if not self._size:
                sync_directory(self.directory)
            self._size += self._written
            self.unsynced, self._written = bytearray(), 0

    def _opened(self) -> int:
        """Open the file for appending, or make a new one, and return its descriptor."""
        if not self._is_made:
            self.directory.mkdir(parents=True, exist_ok=True)
        while not self._is_made:
            self._name = next_event_file(self.directory, self._name, self._suffix).name
            with suppress(FileExistsError):  # another process has just made it
                descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
                self._is_made = True
                return descriptor
        try:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            self._leave_file(intact=0)
            raise FileNotFoundError(errno.ENOENT, "The event file was deleted", str(self._path)) from None
        if os.fstat(self._descriptor).st_size > self._size + self._written:
            raise ConcurrentWriteError
        return self._descriptor

    def _recover(self, error: OSError) -> None:
        """After an error, find out how much of `unsynced` the file has, or give the file up."""
        try:
            size, found = self._read_back()
        except FileNotFoundError:
            return
        too_large = error.errno == errno.EFBIG and size >= _SMALLEST_FULL_FILE
        if size < self._size or too_large or not self.unsynced.startswith(found):
            self._leave_file(intact=last_boundary(self.unsynced, _shared_length(found, self.unsynced)))
        else:
            self._written = len(found)

    def _read_back(self) -> tuple[int, bytes]:
        with open(self._path, "rb") as file:
            if hasattr(os, "posix_fadvise"):  # after a failed fsync, the page cache flatters the disk
                os.posix_fadvise(file.fileno(), self._size, 0, os.POSIX_FADV_DONTNEED)
            file.seek(self._size)
            return os.fstat(file.fileno()).st_size, file.read(len(self.unsynced) + 1)

    def _leave_file(self, intact: int) -> None:
        """Go on in a new file. The first `intact` bytes of `unsynced` are safe in the old one."""
        del self.unsynced[:intact]
        self._insert_version()
        self._is_made, self._is_sealed, self._own_from = False, False, -1
        self._size = self._written = 0

    def _insert_version(self) -> None:
        self.unsynced[:0] = _version()


def _version() -> bytes:
    return frame(version_event(time.time()).SerializeToString())


def _shared_length(found: bytes, expected: bytearray) -> int:
    pairs = enumerate(zip(found, expected, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(found), len(expected)))


def publish(path: Path, payloads: Iterable[bytes]) -> None:
    """Write a whole event file, so that it appears complete or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(framed(version_event(time.time())))
        file.writelines(map(frame, payloads))
