"""What happened to each job under a folder."""

from pathlib import Path
from typing import Any

from vissl_tb.analysis.curves import warn_of_damage
from vissl_tb.analysis.folders import logs_under
from vissl_tb.analysis.history import ending_of, history_of, utc
from vissl_tb.core.problems import logger
from vissl_tb.log.storage.index import load_index
from vissl_tb.log.storage.ownership import is_alive


def describe_all(folder: Path) -> list[dict[str, Any]]:
    jobs = []
    for log in logs_under(folder):
        try:
            jobs.append(describe(log, folder))
        except OSError as error:
            logger.warning("vissl_tb: skipping %s: %s", log, error)
    return jobs


def describe(log: Path, root: Path) -> dict[str, Any]:
    index = load_index(log, warn_of_damage)
    attempts = index.ledger.attempts
    history = history_of(attempts)
    # Other writers resume without a rewind, so the ledger's end may be a step that they abandoned.
    last_step = attempts[-1].last_step if attempts and attempts[-1].foreign else index.ledger.end
    is_live = bool(attempts and is_alive(attempts[-1], log / index.end.file))
    return {
        "run": str(log.relative_to(root)) if log != root else log.resolve().name,
        "log_dir": str(log.resolve()),
        "last_step": None if last_step == -1 else last_step,
        "last_write": utc(attempts[-1].last_write) if attempts else None,
        "restarts": history.restarts,
        "steps_redone": history.steps_redone,
        "goodput": history.goodput,
        "attempts": [
            {
                "started": utc(attempt.started),
                "host": attempt.host,
                "start_step": attempt.start_step,
                "last_step": attempt.last_step,
                "steps_lost": lost,
                "ended": ending_of(attempt, alive=is_live and attempt is attempts[-1]),
                "cause": attempt.cause,
            }
            for attempt, lost in zip(attempts, history.steps_lost, strict=True)
        ],
    }
