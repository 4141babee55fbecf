"""The settings with which an attempt writes its runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vissl_tb.log.format.notes import StartNote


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
    began_at: float = field(
        default_factory=lambda: time.time()
    )  # before its first point, unlike the thread's own time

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
