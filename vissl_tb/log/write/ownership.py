"""Decides who writes a run, and on what terms: it stops a predecessor, and leaves living siblings alone.

*Siblings* are other living processes that log to the same folder. A rewind leaves their tags alone, or each
would hide what the others have just written.

Taking a run over needs no lock, because hosts may share none, and a lock needs an open file.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from vissl_tb.common.file_names import OWNER_NAME, SORTED_VIEW
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.notes import StartNote
from vissl_tb.log.layout import event_files
from vissl_tb.log.read.attempts import AttemptInfo, is_alive, numbers_of
from vissl_tb.log.read.index import Index, load_index, read_new_records
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING, Position, first_damage

_WAIT_SEC, _POLL_SEC = 1.0, 0.05
_TOKEN_BYTES = 32


@dataclass(frozen=True)
class RunSettings:
    """How an attempt writes its runs. `start` is the note that it begins each with."""

    start_step: int | None  # None supersedes nothing, unless `infers_start`
    start: StartNote
    append: bool = True
    sync_every_sec: float = 300.0
    ordered: bool = True
    infers_start: bool = False  # find out from the first points what a resume has abandoned
    suffix: str = ""  # of a new event file's name
    sums: "SumSettings | None" = None
    is_prompt: bool = False  # write each point at once, because nobody flushes before a checkpoint
    is_shared: bool = False  # plain writers write it, so other processes may do so at the same time
    joins_scalars: bool = True  # or each gets an event of its own, for scripts that read their log
    origin: Path | None = None  # the folder that the script has named, if that is not the run's
    # Taken before its first point, unlike the thread's own time.
    began_at: float = field(default_factory=lambda: time.time())

    @property
    def takes_over(self) -> bool:
        """Return whether this attempt stops the one before it, if that still runs."""
        return self.start_step is not None and not self.is_shared


@dataclass(frozen=True)
class SumSettings:
    """What to accumulate for `AGGREGATE` and `LOG_TOTALS`, and where else the sums so far may be."""

    statistics: Sequence[str]  # from "mean", "min" and "max"
    has_totals: bool
    is_written: Callable[[int, int], bool]  # says whether `on_step` writes a step, given the one before
    earlier_logs: Sequence[Path] = ()  # a branch's parent, or the log of the job that saved the checkpoint


def tags_of_siblings(overview: LogOverview, own: RunSettings) -> set[str] | None:
    """Return the tags that living siblings have written, or None if there is no sibling."""
    numbered = zip(numbers_of(overview.attempts), overview.attempts, strict=True)
    siblings = {numbers[0] for numbers, attempt in numbered if _is_sibling(attempt, own)}
    return {tag for tag, it in overview.summaries.items() if it.attempt in siblings} if siblings else None


def await_tags_of_siblings(directory: Path, own: RunSettings) -> set[str] | None:
    """Return `tags_of_siblings` for the log as it is now.

    Ranks log their first step at the same moment. A sibling that opened the log before us comes first in
    its order, so it must be the one to rewind, and gets a moment for that.
    """
    deadline = time.monotonic() + _WAIT_SEC
    while True:
        overview = load_index(directory).overview
        before_us = takewhile(lambda attempt: attempt.process != own.start.process, overview.attempts)
        undecided = (attempt for attempt in before_us if attempt.means_to_train and not attempt.is_training)
        if time.monotonic() > deadline or not any(_is_sibling(it, own) for it in undecided):
            return tags_of_siblings(overview, own)
        time.sleep(_POLL_SEC)


def _is_sibling(attempt: AttemptInfo, settings: RunSettings) -> bool:
    own = settings.start
    if attempt.ended or attempt.process_started_at is None or attempt.process == own.process:
        return False
    if settings.takes_over and attempt.rank == own.rank and attempt.is_training:
        return False  # it is a predecessor, and has been told to stop
    alive = is_alive(attempt)
    if alive is not None:
        return alive
    # We cannot look at another host's processes. One from the same start of the same job lives as we do.
    is_same_start = (attempt.job_id, attempt.restart) == (own.job_id, own.restart)
    return is_same_start and attempt.rank != own.rank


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
