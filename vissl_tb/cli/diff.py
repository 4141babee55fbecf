"""The command `vissl-tb diff`, which compares the curves of two jobs."""

from pathlib import Path

import click

from vissl_tb.analysis.comparison import compare
from vissl_tb.analysis.folders import only_job
from vissl_tb.analysis.job_table import hparam_cell
from vissl_tb.analysis.jobs import job_reports
from vissl_tb.analysis.sweep import differing_hparams
from vissl_tb.cli.common import FOLDER, ignore_option, rtol_option
from vissl_tb.common.metric_names import is_built_in
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import printable

_MOST_SHOWN = 20


@click.command()
@click.argument("a", type=FOLDER)
@click.argument("b", type=FOLDER)
@rtol_option
@ignore_option
def diff(a: Path, b: Path, rtol: float, ignore: tuple[str, ...]) -> None:
    """Compare two jobs' hyperparameters and scalars. Exits with 1 if their scalars differ.

    The tags under Speed/, Memory/, Job/ and System/ are left out.

    \b
    Example:
      vissl-tb diff baseline/tb_logs/100 variant/tb_logs/101 --rtol 1e-5
    """
    logs = only_job(a), only_job(b)
    found = compare(*logs, ignore, rtol)
    if not found.tags:
        raise InputError(f"neither {a} nor {b} has a scalar to compare")
    jobs = [job_reports(log)[0] for log in logs]
    if keys := differing_hparams(jobs):
        click.echo("Hyperparameters that differ:")
    for key in keys:
        first, second = (hparam_cell(job.hparams.get(key)) for job in jobs)
        click.echo(printable(f"  {key}: {first} in A, {second} in B"))
    if not found.differences:
        click.echo(f"The runs agree: {found.tags} tags, {found.points} points.")
        return
    click.echo(f"The runs differ in {len(found.differences)} of {found.tags} tags, first at:")
    own_first = sorted(found.differences, key=lambda it: is_built_in(it.tag.removeprefix(f"{it.run}: ")))
    for difference in own_first[:_MOST_SHOWN]:
        click.echo(printable(f"  {difference.describe('A', 'B')}"))
    raise SystemExit(1)
