"""Hands a log from one attempt to the next: stops the earlier writer, and decides which file to go on in.

It takes no lock, because hosts may share none, and a lock needs an open file.
"""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vissl_tb.common.file_names import OWNER_NAME, SORTED_VIEW
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.layout import event_files, format_1_fence
from vissl_tb.log.read.index import Index, load_index, read_new_records
from vissl_tb.log.read.liveness import is_alive
from vissl_tb.log.read.records import BEGINNING, Position, first_damage

_TOKEN_BYTES = 32


class TakenOverError(Exception):
    """A later attempt has taken the log over."""


class OwnerToken:
    """Shows whether this attempt may still write. An attempt that rewinds puts a new token into one file.

    The file is opened afresh for each check, since that is when network file systems ask their server.
    """

    def __init__(self, directory: Path, *, takes_over: bool) -> None:
        self._path = directory / OWNER_NAME
        if takes_over:
            with suppress(PermissionError):  # some mounts never overwrite a file
                self._path.write_bytes(uuid.uuid4().hex.encode())
        self._token = self._read()

    def check(self) -> None:
        """Raise `TakenOverError` if a later attempt has replaced the token."""
        if self._read() not in (None, self._token):
            raise TakenOverError

    def _read(self) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError), open(self._path, "rb", buffering=0) as file:
            token = file.read(_TOKEN_BYTES)
            return token if len(token) == _TOKEN_BYTES else None
        return None


CHECKED_AT_ONCE_BYTES = 4 << 20  # a larger file is checked for damage once the attempt is under way
_WRITE_IN_FLIGHT_SEC = 1.0


@dataclass
class Takeover:
    """What a new attempt has found in the log, and where it appends."""

    index: Index
    append_at: Position = BEGINNING  # the beginning stands for a new file


def take_over(
    directory: Path, reporter: WarningReporter, *, fenced: bool, patient: bool, may_share: bool
) -> Takeover:
    """Load the log's index, and decide whether its newest event file is safe to append to.

    `fenced` says that the owner token was replaced, so any earlier writer will stop. With `patient`, a writer
    on another host gets a moment to finish the write that it may be in. With `may_share`, a living writer is
    no cause for a warning.
    """
    if not event_files(directory):
        return Takeover(Index())
    index = load_index(directory)
    newest = directory / index.end.file
    last = index.overview.attempts[-1] if index.overview.attempts else None
    alive = last is not None and not last.ended and is_alive(last, newest)
    if last is not None and alive and not may_share:
        if fenced and last.process_started_at is None:
            format_1_fence(newest).touch()
        reporter.warn(
            "holder",
            f"process {last.pid} on {last.host} still writes to {newest}, so this attempt starts a new event "
            "file. If both are meant to log, give one of them a run_name.",
        )
    if alive is None and fenced and patient:
        time.sleep(_WRITE_IN_FLIGHT_SEC)
        index = load_index(directory)
    extent = index.extents[-1]
    is_small = extent.size <= CHECKED_AT_ONCE_BYTES
    if extent.is_undamaged and is_small and first_damage(directory / extent.name, extent.size, extent.size):
        # The index knows tags that TensorBoard cannot read.
        return Takeover(read_new_records(directory, Index()))
    is_vacant = (alive is False or (alive is None and fenced)) and not SORTED_VIEW.fullmatch(extent.name)
    reusable = is_vacant and extent.is_undamaged and extent.size and not format_1_fence(newest).exists()
    return Takeover(index, index.end if reusable else BEGINNING)
