"""Keeping a finished run as `earlier-N` when a new one starts over it."""

import itertools
from pathlib import Path

from vissl_tb.log.ledger import Ledger
from vissl_tb.log.storage.copies import COPY_NAME, publish
from vissl_tb.log.storage.files import event_files
from vissl_tb.log.survivors import Survivors
from vissl_tb.log.timeline import Begin


def folders_to_fill(log: Path, ledger: Ledger, start_step: int | None) -> tuple[list[str], str | None]:
    """All that a new attempt must fill, and the one of them that is for the run that it supersedes.

    A run that closed with no error and no signal counts, even short of `max_steps`: it may stop early.
    """
    owed = [name for attempt in ledger.attempts[-1:] for name in attempt.keeps if name not in ledger.kept]
    owed = [name for name in owed if name.removeprefix("earlier-").isdecimal()]  # they come from disk
    last = ledger.training
    if start_step != 0 or last is None or last.ended != "closed" or last.cause:
        return owed, None
    if ledger.end is None or ledger.end < 0:
        return owed, None
    names = (f"earlier-{number}" for number in itertools.count(len(ledger.kept) + 1))
    name = next(name for name in names if name not in owed and not (log / name).exists())
    return [*owed, name], name


def keep(log: Path, name: str, sub_runs: list[str]) -> None:
    """Event files only grow, so what came before the attempt that named the folder is still all there."""

    def is_the_rerun(begin: Begin) -> bool:
        keeps = begin.facts.get("keeps")
        return isinstance(keeps, list) and name in keeps

    for part in ["", *sub_runs]:
        target = log / name / part / COPY_NAME
        if (log / part).is_dir() and event_files(log / part) and not target.exists():
            survivors = iter(Survivors([log / part], ends_at=is_the_rerun))
            if (first := next(survivors, None)) is not None:
                publish(target, itertools.chain([first], survivors))
