"""The command `vissl-tb why`, which tells what has happened to one job."""

from pathlib import Path

import click

from vissl_tb.analysis.folders import find_job_by_id, only_job
from vissl_tb.analysis.job_story import format_story
from vissl_tb.analysis.jobs import job_reports


@click.command()
@click.argument("run", metavar="FOLDER | JOB_ID")
def why(run: str) -> None:
    """Tell how each attempt of a job ended, where its time went, and what to do next.

    A job id is looked for below the current folder.

    \b
    Examples:
      vissl-tb why checkpoints/tb_logs/5005
      vissl-tb why 5005
    """
    log = only_job(Path(run)) if Path(run).is_dir() else find_job_by_id(run, Path())
    for job in job_reports(log, asks_about_all=True)[:1]:  # the others are its sub-runs
        click.echo("\n".join(format_story(job)))
