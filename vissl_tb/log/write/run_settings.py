"""The settings with which an attempt writes its runs."""

from dataclasses import dataclass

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
    is_prompt: bool = False  # write each point at once, because nobody flushes before a checkpoint
