"""What a log tells about one attempt, which is one process's time as its writer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vissl_tb.common.typed_json import stored_as
from vissl_tb.log.format.notes import ProvenanceNote, StartNote, TimeSpentNote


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
