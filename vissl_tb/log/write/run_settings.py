"""The settings with which an attempt writes its runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class SumSettings:
    """What to accumulate for `AGGREGATE` and `LOG_TOTALS`, and where else the sums so far may be."""

    statistics: Sequence[str]  # from "mean", "min" and "max"
    has_totals: bool
    is_written: Callable[[int], bool]  # says which steps `on_step` writes
    earlier_logs: Sequence[Path] = ()  # a branch's parent, or the log of the job that saved the checkpoint
