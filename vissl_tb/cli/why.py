"""The command `vissl-tb why`, which tells what has happened to one job."""

from pathlib import Path

import click

from vissl_tb.analysis.folders import only_job
from vissl_tb.analysis.job_text import format_history
from vissl_tb.analysis.jobs import job_reports
from vissl_tb.cli.common import FOLDER


@click.command()
@click.argument("run", type=FOLDER)
def why(run: Path) -> None:
    """Tell how each attempt of a job ended, its alerts, and where its time went."""
    for job in job_reports(only_job(run))[:1]:  # the others are its sub-runs
        click.echo("\n".join(format_history(job)))
