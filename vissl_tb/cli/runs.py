"""`vissl-tb runs`"""

import json
from itertools import groupby
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vissl_tb.analysis.runs import describe_all
from vissl_tb.cli.common import FOLDER


@click.command()
@click.argument("folder", type=FOLDER)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with every attempt.")
def runs(folder: Path, as_json: bool) -> None:
    """List the jobs under FOLDER, and what happened to each."""
    jobs = describe_all(folder)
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
