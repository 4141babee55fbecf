"""The command `vissl-tb demo`, which shows a job that is interrupted and resumes."""

import shlex

import click
from rich.progress import MofNCompleteColumn, Progress

from vissl_tb.analysis.experiments import only_experiment
from vissl_tb.analysis.story import format_time_account
from vissl_tb.analysis.sweep import Query
from vissl_tb.demo.job import DemoJob
from vissl_tb.report.page import render_report


@click.command()
def demo() -> None:
    """Train a small convnet on 2 ranks, interrupt it once, and resume it.
    It writes under ./runs/.

    \b
    Example:
      vissl-tb demo
    """
    job = DemoJob()
    click.echo(
        f"Training on 2 ranks. At step {job.warned_at} the job gets a time-limit warning, and is requeued."
    )
    with Progress(*Progress.get_default_columns()[:2], MofNCompleteColumn()) as progress:
        bar = progress.add_task("Starting", total=job.cfg.DEMO.STEPS)
        failure = job.run(lambda done, state: progress.update(bar, completed=done, description=state))
    if failure is not None:
        raise click.ClickException(f"the demo failed: {failure}")
    folder = job.folder
    experiment = only_experiment(folder)
    account, accuracy = experiment.time_account, experiment.metric("Testing/accuracy")
    click.echo(f"Test accuracy: {accuracy.value if accuracy else 0:.1%}")
    click.echo(f"Attempts: {len(account.by_attempt)}, steps redone: {account.steps_redone}")
    click.echo(f"Predictions: {folder / 'predictions.csv'}")
    click.echo("\n".join(format_time_account(account)))
    page = folder / "report.html"
    page.write_bytes(render_report(folder.name, [experiment], Query()).encode())
    click.echo(f"Report: {page}")
    click.echo(f"See the curves: tensorboard --logdir {shlex.quote(str(folder))}")
