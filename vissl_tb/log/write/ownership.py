"""Hands a log from one attempt to the next: stops the earlier writer, and decides which file to go on in.

It takes no lock, because hosts may share none, and a lock needs an open file.
"""

import time
import uuid
from contextlib import suppress
from pathlib import Path

from vissl_tb.common.file_names import OWNER_NAME, SORTED_VIEW
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.attempts import is_alive
from vissl_tb.log.read.index import Index, load_index, read_new_records
from vissl_tb.log.read.records import BEGINNING, Position, first_damage
from vissl_tb.log.write.run_settings import RunSettings

_TOKEN_BYTES = 32


class TakenOverError(Exception):
    """A later attempt has taken the log over."""


class AnotherRanksLogError(TakenOverError):
    """The log has turned out to be rank 0's, which is no cause for a warning."""


class OwnerToken:
    """Shows whether an attempt that has taken the log over may still write. It concerns no other attempt.

    Each puts a new token into one file for its rank. The file is opened afresh for each check, since that is
    when network file systems ask their server.
    """

    def __init__(self, directory: Path, settings: RunSettings) -> None:
        rank = settings.start.rank
        self._path = directory / (f"{OWNER_NAME}-{rank}" if rank else OWNER_NAME)
        self._takes_over = settings.takes_over
        if self._takes_over:
            with suppress(PermissionError):  # some mounts never overwrite a file
                if self._path.is_symlink():
                    self._path.unlink()
                self._path.write_bytes(uuid.uuid4().hex.encode())
            self._token = self._read()

    def check(self) -> None:
        """Raise `TakenOverError` if a later attempt has replaced the token."""
        if self._takes_over and self._read() not in (None, self._token):
            raise TakenOverError

    def _read(self) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError), open(self._path, "rb", buffering=0) as file:
            token = file.read(_TOKEN_BYTES)
            return token if len(token) == _TOKEN_BYTES else None
        return None


CHECKED_AT_ONCE_BYTES = 4 << 20  # a larger file is checked for damage once the attempt is under way
_WRITE_IN_FLIGHT_SEC = 1.0


def take_over(
    directory: Path, reporter: WarningReporter, settings: RunSettings, *, patient: bool
) -> tuple[Index, Position]:
    """Return the log's index, and where it is safe to append. The log's beginning stands for a new file.

    With `patient`, a predecessor on another host gets a moment to finish the write that it may be in.
    """
    if not event_files(directory):
        return Index(), BEGINNING
    index = load_index(directory)
    newest = directory / index.end.file
    last = index.overview.attempts[-1] if index.overview.attempts else None
    alive = last is not None and not last.ended and is_alive(last)
    is_stopped = (
        settings.takes_over and last is not None and last.is_training and last.rank == settings.start.rank
    )
    if last is not None and alive and not settings.is_shared:
        reporter.warn(
            "holder",
            f"process {last.pid} on {last.host} still writes to {newest}, so this attempt starts a new event "
            "file. If both are meant to log, give one of them a run_name.",
        )
    if alive is None and is_stopped and patient:
        time.sleep(_WRITE_IN_FLIGHT_SEC)
        index = load_index(directory)
    extent = index.extents[-1]
    is_small = extent.size <= CHECKED_AT_ONCE_BYTES
    if extent.is_undamaged and is_small and first_damage(directory / extent.name, extent.size, extent.size):
        return read_new_records(directory, Index()), BEGINNING  # it knew tags that TensorBoard cannot read
    is_vacant = (alive is False or (alive is None and is_stopped)) and not SORTED_VIEW.fullmatch(extent.name)
    is_reusable = settings.append and is_vacant and extent.is_undamaged and extent.size > 0
    is_another_runs = newest.is_symlink() or newest.stat().st_nlink > 1
    return index, index.end if is_reusable and not is_another_runs else BEGINNING
