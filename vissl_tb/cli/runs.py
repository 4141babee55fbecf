"""The command `vissl-tb runs`, which lists jobs and their states."""

import json
import shutil
import sys
import time
from pathlib import Path

import click

from vissl_tb.analysis.job_text import format_table
from vissl_tb.analysis.jobs import NEEDS_ATTENTION, job_reports
from vissl_tb.cli.common import FOLDER

_WATCH_SEC = 5


@click.command()
@click.argument("folder", type=FOLDER)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with every attempt and alert.")
@click.option("--metric", "metrics", multiple=True, metavar="TAG", help="Show this tag's latest value.")
@click.option("--watch", is_flag=True, help=f"Look again every {_WATCH_SEC} s.")
@click.option("--check", is_flag=True, help=f"Exit with 1 if a job is {', '.join(NEEDS_ATTENTION)}.")
def runs(folder: Path, as_json: bool, metrics: tuple[str, ...], watch: bool, check: bool) -> None:
    """List the jobs under FOLDER, and how each is doing."""
    while True:
        jobs = job_reports(folder)
        if as_json:
            shown = json.dumps([job.as_json(metrics) for job in jobs], indent=2)
        else:
            shown = "\n".join(
                format_table(
                    jobs, metrics, shutil.get_terminal_size().columns if sys.stdout.isatty() else 100
                )
            )
        if watch:
            click.clear()
        click.echo(shown)
        if check and any(job.state in NEEDS_ATTENTION for job in jobs):
            raise SystemExit(1)
        if not watch:
            return
        time.sleep(_WATCH_SEC)
