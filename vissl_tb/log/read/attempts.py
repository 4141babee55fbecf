"""What a log tells about its attempts: how each ended, where the time went, and whether one still lives.

Goodput is the fraction of the job's allocated time that went into steps which still count.

On the writer's own host, its process can be looked up. Other hosts go by the age of its heartbeat file.
"""

import math
import os
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from vissl_tb.common.file_names import CLOCK_PREFIX, HEARTBEAT_NAME
from vissl_tb.common.files import overwrite
from vissl_tb.common.processes import process_status
from vissl_tb.common.text import short_hash
from vissl_tb.common.typed_json import stored_as
from vissl_tb.log.format.notes import ProvenanceNote, StartNote, TimeSpentNote

BEAT_SEC = 10.0
DEAD_AFTER_SEC = 45.0


@dataclass
class AttemptInfo(StartNote):
    """An attempt's start note, together with what its later records have shown."""

    started: float = 0.0  # the wall times of its first record and of its last
    last_write: float = 0.0
    start_step: int | None = None  # from where it superseded earlier points
    first_step: int | None = None
    last_step: int | None = None
    ended: str = ""  # as in its stop note; empty if it was killed or still runs
    cause: str = ""
    at_exit: bool = False
    exit_cause: str | None = None  # as in its exit note, if it has one
    has_clock: bool = False
    replaced_hparams: str = ""  # the JSON of those that the log had, if this attempt gave others
    foreign: bool = False  # another writer wrote it, such as torch's
    first_write: float | None = None  # when `first_step` was logged
    last_point_at: float | None = None
    longest_pause_sec: float = 0.0  # between two points
    is_early_stop: bool = False
    provenance: ProvenanceNote = field(default_factory=ProvenanceNote)
    time_spent: TimeSpentNote = stored_as("spent", default_factory=TimeSpentNote)
    folded: int = 0  # how many later attempts this entry also stands for
    folded_gap_sec: float = 0.0  # the time between those

    @property
    def began_at_step(self) -> int | None:
        """Return the step from which it ran: the one that it named, or else the first that it logged."""
        return self.first_step if self.start_step is None else self.start_step

    @property
    def is_training(self) -> bool:
        """Return False for an attempt that only added to the log, as an evaluation does."""
        return self.foreign or self.start_step is not None

    @property
    def closed_cleanly(self) -> bool:
        """Return whether it closed with no error and no signal."""
        return self.ended == "closed" and not self.cause

    @property
    def can_be_folded(self) -> bool:
        is_one_point = self.means_to_train and (self.folded or self.first_step == self.last_step)
        return self.closed_cleanly and (not self.is_training or bool(is_one_point))

    @property
    def was_cut_short(self) -> bool:
        """Return whether it was meant to train, and ended in any way but a clean close or a Ctrl-C."""
        failed_early = self.means_to_train and self.last_step is None
        return (self.is_training or failed_early) and not self.closed_cleanly and self.cause != "SIGINT"

    @property
    def has_process_finished(self) -> bool:
        """Return whether its process is known to have come to its end by itself."""
        return self.closed_cleanly and (self.at_exit or self.exit_cause == "" or not self.tells_exit)

    def has_reached_max_steps(self, log_end: int | None) -> bool:
        """Return whether it has run the last step, or has resumed after it. False with no `max_steps`."""
        reached = (-1 if log_end is None else log_end) + self.time_spent.step_size
        return self.max_steps is not None and max(reached, self.start_step or 0) >= self.max_steps

    def fold_in(self, later: "AttemptInfo") -> None:
        """Make this entry stand for the next attempt too."""
        self.folded += 1
        self.folded_gap_sec += max(0.0, (later.startup_began_at or later.started) - self.last_write)
        self.last_write = max(self.last_write, later.last_write)
        steps = [
            it
            for it in (self.first_step, self.last_step, later.first_step, later.last_step)
            if it is not None
        ]
        self.first_step, self.last_step = min(steps, default=None), max(steps, default=None)
        self.time_spent.checkpoint_sec += later.time_spent.checkpoint_sec
        self.time_spent.stalled_sec += later.time_spent.stalled_sec


def numbers_of(attempts: Sequence[AttemptInfo]) -> Iterator[range]:
    """Yield the attempt numbers, counted from 1, that each entry stands for. Most stand for just one."""
    first = 1
    for attempt in attempts:
        yield range(first, first + 1 + attempt.folded)
        first += 1 + attempt.folded


@dataclass
class Seconds:
    """A job's time, by what it was spent on."""

    useful: float = 0.0
    redone: float = 0.0
    startup: float = 0.0
    checkpoint: float = 0.0
    stalled: float = 0.0
    queued: float = 0.0  # between attempts

    @property
    def allocated(self) -> float:
        return self.useful + self.redone + self.startup + self.checkpoint + self.stalled


class TimeAccount(NamedTuple):
    """What a job's restarts have cost. None stands for a figure that the log cannot tell."""

    restarts: int
    steps_redone: int | None
    goodput: float | None
    steps_lost: list[int]  # for each attempt: its steps that a later one superseded
    seconds: Seconds
    gpu_hours: float | None
    section_sec: dict[str, float]  # parts of the time in steps
    by_attempt: list[Seconds]


def account_time(attempts: Sequence[AttemptInfo]) -> TimeAccount:
    """Add up the time of all attempts. An attempt's time in steps is shared evenly among its steps.

    Say one ran steps 0-149 in 150 s, and the next ran 100-199 in 100 s, each after 25 s of start-up.
    Then 50 steps were redone, and goodput is 200 s out of 300.
    """
    steps_lost: list[int] = []
    by_attempt: list[Seconds] = []
    seconds, gpu_seconds, sections = Seconds(), 0.0, dict[str, float]()
    superseded_from, next_began = math.inf, None
    for attempt in reversed(attempts):
        start = attempt.began_at_step
        steps = 0 if start is None or attempt.last_step is None else attempt.last_step + 1 - start
        kept = 0 if start is None else int(max(0, min(steps, superseded_from - start)))
        # Its numbers may count tokens.
        steps_lost.append(-((kept - steps) // max(1, attempt.time_spent.step_size)))
        if start is not None and attempt.is_training:
            superseded_from = min(superseded_from, start)

        by_attempt.append(own := Seconds())
        began = attempt.started if attempt.startup_began_at is None else attempt.startup_began_at
        total = attempt.last_write - began - attempt.folded_gap_sec
        if not 0 <= total < math.inf:  # its clock jumped, or its times are damaged
            continue
        for account in (seconds, own):
            _add_attempt(account, attempt, began, total, kept / steps if steps > 0 else None)
        for name, section_sec in attempt.time_spent.section_sec.items():
            sections[name] = sections.get(name, 0.0) + section_sec
        gpu_seconds += total * (attempt.gpu_count or attempt.time_spent.uses_gpu * (attempt.world_size or 1))
        seconds.queued += attempt.folded_gap_sec
        if next_began is not None:
            seconds.queued += max(0.0, next_began - attempt.last_write)
        next_began = began

    steps_lost.reverse()
    trainings = [attempt for attempt in attempts if attempt.is_training]
    starts = [attempt for attempt in trainings if attempt.rank == trainings[0].rank]  # not its siblings
    # A hook that starts again before its first step, to join a process group, has not restarted.
    restarts = sum(it.process != later.process or it.last_step is not None for it, later in pairwise(starts))
    gpu_hours = gpu_seconds / 3600 or None
    if all(attempt.foreign and attempt.last_step is None for attempt in attempts):
        return TimeAccount(restarts, None, None, steps_lost, seconds, gpu_hours, sections, by_attempt[::-1])
    goodput = seconds.useful / seconds.allocated if seconds.allocated else 1.0
    is_known = not all(attempt.foreign for attempt in attempts)  # other writers do not say when they ran
    return TimeAccount(
        restarts,
        sum(steps_lost),
        goodput if is_known else None,
        steps_lost,
        seconds,
        gpu_hours,
        sections,
        by_attempt[::-1],
    )


def _add_attempt(
    seconds: Seconds, attempt: AttemptInfo, began: float, total: float, kept_fraction: float | None
) -> None:
    """Split one attempt's `total` time. `kept_fraction` is None if it ran no step."""
    stalled = min(total, max(0.0, attempt.time_spent.stalled_sec))
    checkpoint = min(total - stalled, max(0.0, attempt.time_spent.checkpoint_sec))
    left = total - stalled - checkpoint
    startup = left if kept_fraction is None else min(left, max(0.0, _first_step_began(attempt) - began))
    seconds.stalled += stalled
    seconds.checkpoint += checkpoint
    seconds.startup += startup
    seconds.useful += (left - startup) * (kept_fraction or 0.0)
    seconds.redone += (left - startup) * (1 - (kept_fraction or 0.0))


def _first_step_began(attempt: AttemptInfo) -> float:
    """Estimate when start-up ended.

    The steps before the first point count at the pace of the later ones. The rest of that time went into
    compiling and the like.
    """
    first, last, written = attempt.first_step, attempt.last_step, attempt.first_write
    if first is None or last is None or written is None or attempt.start_step is None or last <= first:
        return attempt.started
    pauses = attempt.time_spent.checkpoint_sec + attempt.time_spent.stalled_sec
    pace = max(0.0, attempt.last_write - written - pauses) / (last - first)
    steps_before = max(attempt.time_spent.step_size, first + 1 - attempt.start_step)
    return max(attempt.started, written - pace * steps_before)


def ending_of(attempt: AttemptInfo, *, alive: bool) -> str:
    """Say in one word how an attempt ended: closed, exited, signalled, killed, running or unknown."""
    if attempt.ended:
        return "exited" if attempt.at_exit and attempt.closed_cleanly else attempt.ended
    if attempt.foreign:
        return "unknown"
    return "running" if alive else "killed"


class Liveness(Enum):
    ALIVE = "alive"
    FROZEN = "its process is there, but has stopped beating"
    DEAD = "dead"


class HeartbeatFile:
    """Rewrites a small file every few seconds, so that the file server stamps it with its own clock.

    The file holds the log's path, which tells a live log from a copy of it.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._beat_at = -math.inf

    def beat(self) -> bool:
        """Rewrite the file if that is due, and return whether it was."""
        if time.monotonic() - self._beat_at < BEAT_SEC:
            return False
        self._beat_at = time.monotonic()
        with suppress(OSError):
            overwrite(self._directory / HEARTBEAT_NAME, os.fsencode(self._directory.resolve()))
        return True


class LivenessChecker:
    """Judges any number of logs at about one moment. It reads each file server's clock only once."""

    def __init__(self) -> None:
        self._offsets: dict[int, float] = {}  # by device: how far its clock is ahead of ours

    def liveness(self, writer: StartNote, newest_file: Path) -> Liveness:
        """Judge the writer of an attempt that has not closed."""
        log, on_this_host = newest_file.parent, is_alive(writer)
        if on_this_host is False or writer.process_started_at is None:
            return Liveness.ALIVE if on_this_host else Liveness.DEAD
        if writer.is_sub_run:  # its process beats in the main run
            log = next((it for it in log.absolute().parents[:3] if (it / HEARTBEAT_NAME).exists()), log)
        try:
            with open(log / HEARTBEAT_NAME, "rb") as file:  # opening makes NFS ask its server
                status, folder = os.fstat(file.fileno()), file.read(4096)
        except OSError:
            return Liveness.ALIVE if on_this_host else Liveness.DEAD
        if on_this_host and folder not in (b"", os.fsencode(log.resolve())):  # a copy
            return Liveness.DEAD
        if time.time() + self._offset(log, status.st_dev) - status.st_mtime < DEAD_AFTER_SEC:
            return Liveness.ALIVE
        return Liveness.FROZEN if on_this_host else Liveness.DEAD

    def _offset(self, log: Path, device: int) -> float:
        """Return how far the file server's clock is ahead of ours, or 0 if the folder is read-only."""
        if device not in self._offsets:
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=log, prefix=CLOCK_PREFIX) as stamp:
                self._offsets[device] = os.fstat(stamp.fileno()).st_mtime - time.time()
        return self._offsets.get(device, 0.0)


def this_process() -> StartNote:
    """Make a start note that identifies this process."""
    import psutil  # slow to import, and a reader on Linux does without it

    note = StartNote(socket.gethostname(), os.getpid(), _machine(), psutil.Process().create_time())
    note.start_ticks = status.start_ticks if (status := process_status(note.pid)) else None
    return note


def is_alive(writer: StartNote) -> bool | None:
    """Return whether the writer's process exists, or None if it ran where this process cannot look."""
    if writer.process_started_at is None:  # another writer's attempt names no process, and nor does format 1
        return False
    if (writer.host, writer.machine) != (socket.gethostname(), _machine()):
        return None
    if writer.start_ticks is not None:
        status = process_status(writer.pid)
        if status is None:
            return None if _exists(writer.pid) else False  # some sites hide other users' processes
        return status.start_ticks == writer.start_ticks and not status.has_ended
    import psutil

    try:
        process = psutil.Process(writer.pid)
        return (
            abs(process.create_time() - writer.process_started_at) < 2
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.AccessDenied:
        return None
    except (psutil.Error, ArithmeticError, ValueError):
        return False


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


@cache
def _machine() -> str:
    """Return a value that is equal wherever process ids mean the same. Containers may share a host name."""
    with suppress(OSError):
        return short_hash(
            Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        )
    return ""
