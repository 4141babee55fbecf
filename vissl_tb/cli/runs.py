"""`vissl-tb runs`"""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vissl_tb.analysis.curves import warn_of_damage
from vissl_tb.analysis.history import ending_of, history_of, utc
from vissl_tb.cli.common import FOLDER, logs_under
from vissl_tb.core.problems import logger
from vissl_tb.log.storage.files import is_held
from vissl_tb.log.storage.index import load_index


@click.command()
@click.argument("folder", type=FOLDER)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with every attempt.")
def runs(folder: Path, as_json: bool) -> None:
    """List the jobs under FOLDER, and what happened to each."""
    jobs = []
    for log in logs_under(folder):
        try:
            jobs.append(describe(log, folder))
        except OSError as error:
            logger.warning("vissl_tb: skipping %s: %s", log, error)
    if as_json:
        click.echo(json.dumps(jobs, indent=2))
        return
    table = Table("Run", "Last step", "Last write", "Attempts", "Steps redone", "Goodput", "Ended", box=None)
    for column in table.columns:
        column.overflow = "fold"
    for job in jobs:
        endings = groupby(
            f"{it['ended']} ({it['cause']})" if it["cause"] else it["ended"] for it in job["attempts"]
        )
        counted = [(ending, len(list(repeats))) for ending, repeats in endings]
        ended = ", ".join(ending if count == 1 else f"{ending} x{count}" for ending, count in counted)
        cells = [job["run"], job["last_step"], job["last_write"], len(job["attempts"]), job["steps_redone"]]
        table.add_row(
            *(Text("-" if cell is None else str(cell)) for cell in [*cells, f"{job['goodput']:.0%}", ended])
        )
    console = Console()
    console.width = console.width if console.is_terminal else 1000  # one line for each job in a pipe
    console.print(table)


def describe(log: Path, root: Path) -> dict[str, Any]:
    index = load_index(log, warn_of_damage)
    attempts = index.ledger.attempts
    history = history_of(attempts)
    # Other writers resume without a rewind, so the ledger's end may be a step that they abandoned.
    last_step = attempts[-1].last_step if attempts and attempts[-1].foreign else index.ledger.end
    is_live = bool(index.extents) and is_held(log / index.extents[-1].name)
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
