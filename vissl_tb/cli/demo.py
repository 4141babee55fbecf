"""The command `vissl-tb demo`, which shows a job that is interrupted and resumes."""

import shlex

import click
from rich.progress import MofNCompleteColumn, Progress

from vissl_tb.analysis.job_story import format_time_account
from vissl_tb.analysis.jobs import job_reports
from vissl_tb.common.extras import MissingExtraError
from vissl_tb.demo.job import DemoJob
from vissl_tb.report.file import write_report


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
    (summary,) = job_reports(folder)
    click.echo(f"Test accuracy: {summary.metric('Testing/accuracy'):.1%}")
    click.echo(f"Attempts: {len(summary.overview.attempts)}, steps redone: {summary.history.steps_redone}")
    click.echo(f"Predictions: {folder / 'predictions.csv'}")
    click.echo("\n".join(format_time_account(summary.history)))
    try:
        write_report([folder], folder / "report.html")
        click.echo(f"Report: {folder / 'report.html'}")
    except MissingExtraError as error:
        click.echo(f"No report: {error}")
    click.echo(f"See the curves: tensorboard --logdir {shlex.quote(str(folder))}")
