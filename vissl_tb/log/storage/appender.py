"""Getting records into an event file exactly once, whatever the storage does."""

import errno
import os
import time
from pathlib import Path

from vissl_tb.core.files import sync_directory, write_all
from vissl_tb.log.format.entries import version_event
from vissl_tb.log.format.framing import frame, last_boundary
from vissl_tb.log.storage import files

_SMALLEST_FULL_FILE = 1 << 20  # under a lower size limit, wait instead of making countless files


class Superseded(Exception):
    """A later attempt has taken the log over."""


class Appender:
    """Appends whole records to the newest event file of a folder.

    Invariant: the file's first `synced_size` bytes are durable, and `unsynced` holds every record
    after them, since a network file system may report a failed write only at fsync. After any
    error, the file is read back and compared with `unsynced`. If it is a prefix, writing goes on
    from there. If not, the first record that differs begins a new file.
    """

    def __init__(self, directory: Path, held: tuple[Path, int] | None) -> None:
        """Go on in the file that is `held`, as a path and a locked descriptor, or else in a new one."""
        self.directory = directory
        self.unsynced = bytearray()
        self.synced_size = 0
        self.changed_file = False
        self._written = 0
        self._error: OSError | None = None
        self._descriptor: int | None = None
        self.path = directory
        if held is not None:
            self.path, self._descriptor = held
            self.synced_size = os.fstat(self._descriptor).st_size
        if not self.synced_size:
            self._insert_version()

    def write(self, *, sync: bool = False) -> None:
        """Hand all records to the OS. After an `OSError`, call again to retry."""
        if not self.unsynced or (self._written == len(self.unsynced) and not sync and not self._error):
            return
        try:
            descriptor = self._usable_descriptor()
            write_all(descriptor, bytes(self.unsynced[self._written :]))
            self._written = len(self.unsynced)
            if sync:
                os.fsync(descriptor)
                if not self.synced_size:
                    sync_directory(self.directory)
                self.synced_size += self._written
                self.unsynced, self._written = bytearray(), 0
        except OSError as error:
            self._error = error
            raise

    def close(self) -> None:
        if self._descriptor is not None:
            files.release(self._descriptor)
            self._descriptor = None

    def _usable_descriptor(self) -> int:
        if self._descriptor is not None:
            names = os.listdir(self.directory) if self.directory.exists() else []
            if files.fence_of(self.path).name in names:
                raise Superseded
            if self.path.name not in names:
                self._leave_file(intact=0)
                raise FileNotFoundError(errno.ENOENT, "The event file was deleted", str(self.path))
            if self._error is not None:
                self._recover(self._error)
        if self._descriptor is None:
            self.directory.mkdir(parents=True, exist_ok=True)
            self.path = files.next_event_file(self.directory)
            self._descriptor = files.open_to_append(self.path, create=True)
            files.claim(self._descriptor)
        self._error = None
        return self._descriptor

    def _recover(self, error: OSError) -> None:
        size, found = self._read_back()
        too_large = error.errno == errno.EFBIG and size >= _SMALLEST_FULL_FILE
        if size < self.synced_size or too_large or not self.unsynced.startswith(found):
            self._leave_file(intact=last_boundary(self.unsynced, _shared_length(found, self.unsynced)))
            return
        self._written = len(found)
        try:
            fresh = files.open_to_append(self.path)  # the old descriptor may be stale
        except PermissionError:  # mounts of object stores never reopen a file
            self._leave_file(intact=last_boundary(self.unsynced, len(found)))
            return
        self.close()
        self._descriptor = fresh
        if files.claim(fresh) is files.Claim.TAKEN:
            raise Superseded

    def _read_back(self) -> tuple[int, bytes]:
        with open(self.path, "rb") as file:
            if hasattr(os, "posix_fadvise"):  # after a failed fsync, the page cache flatters the disk
                os.posix_fadvise(file.fileno(), self.synced_size, 0, os.POSIX_FADV_DONTNEED)
            file.seek(self.synced_size)
            return os.fstat(file.fileno()).st_size, file.read(len(self.unsynced) + 1)

    def _leave_file(self, intact: int) -> None:
        self.close()
        del self.unsynced[:intact]
        self._insert_version()
        self.synced_size = self._written = 0
        self.changed_file = True

    def _insert_version(self) -> None:
        self.unsynced[:0] = frame(version_event(time.time()).SerializeToString())


def _shared_length(found: bytes, expected: bytearray) -> int:
    pairs = enumerate(zip(found, expected, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(found), len(expected)))
