"""The command `vissl-tb why`, which tells what has happened to one experiment."""

import sys
from pathlib import Path

import click

from vissl_tb.analysis.experiments import jobs_with_id, only_experiment
from vissl_tb.analysis.jobs import ask_scheduler
from vissl_tb.analysis.story import config_of, diff_of, format_story, packages_of
from vissl_tb.common.text import printable


@click.command()
@click.argument("run", metavar="FOLDER | JOB_ID")
@click.option("--config", is_flag=True, help="Print the config that it was launched with.")
@click.option("--diff", is_flag=True, help="Print how its snapshot differs from its commit, as a patch.")
@click.option("--packages", is_flag=True, help="Print the versions of Python and the packages.")
def why(run: str, config: bool, diff: bool, packages: bool) -> None:
    """Tell how each attempt of a job ended, where its time went, and what to do next.

    A folder may hold several jobs of one experiment. A job id is looked for below the current folder.

    \b
    Examples:
      vissl-tb why checkpoints
      vissl-tb why 5005_3
    """
    experiment = only_experiment(Path(run)) if Path(run).is_dir() else None
    jobs = experiment.all_jobs if experiment else jobs_with_id(run, Path())
    asked = [
        part for part, is_asked in [(config_of, config), (diff_of, diff), (packages_of, packages)] if is_asked
    ]
    for part in asked:
        lines = part(experiment.job if experiment else jobs[-1]).split("\n")
        # In a pipe, a patch must keep its tabs.
        click.echo("\n".join(map(printable, lines) if sys.stdout.isatty() else lines), nl=False)
    if not asked:
        ask_scheduler(jobs, about_all=True)
        click.echo("\n\n".join("\n".join(format_story(job)) for job in jobs))
