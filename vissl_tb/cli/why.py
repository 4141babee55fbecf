"""The command `vissl-tb why`, which tells what has happened to one experiment."""

from pathlib import Path

import click

from vissl_tb.analysis.experiments import jobs_with_id, only_experiment
from vissl_tb.analysis.job_story import format_story
from vissl_tb.analysis.jobs import ask_scheduler


@click.command()
@click.argument("run", metavar="FOLDER | JOB_ID")
def why(run: str) -> None:
    """Tell how each attempt of a job ended, where its time went, and what to do next.

    A folder may hold several jobs of one experiment. A job id is looked for below the current folder.

    \b
    Examples:
      vissl-tb why checkpoints
      vissl-tb why 5005_3
    """
    jobs = only_experiment(Path(run)).all_jobs if Path(run).is_dir() else jobs_with_id(run, Path())
    ask_scheduler(jobs, about_all=True)
    click.echo("\n\n".join("\n".join(format_story(job)) for job in jobs))
