"""The command `vissl-tb diff`, which compares the curves of two jobs."""

from pathlib import Path

import click

from vissl_tb.analysis.comparison import compare
from vissl_tb.analysis.folders import only_job
from vissl_tb.cli.common import FOLDER, ignore_option, rtol_option
from vissl_tb.common.reporting import InputError

_MOST_SHOWN = 20


@click.command()
@click.argument("a", type=FOLDER)
@click.argument("b", type=FOLDER)
@rtol_option
@ignore_option
def diff(a: Path, b: Path, rtol: float, ignore: tuple[str, ...]) -> None:
    """Compare two jobs' scalars, but for Speed/, Memory/, Job/ and System/. Exits with 1 if they differ."""
    found = compare(only_job(a), only_job(b), ignore, rtol)
    if not found.tags:
        raise InputError(f"neither {a} nor {b} has a scalar to compare")
    if not found.differences:
        click.echo(f"The runs agree: {found.tags} tags, {found.points} points.")
        return
    click.echo(f"The runs differ in {len(found.differences)} of {found.tags} tags, first at:")
    for difference in found.differences[:_MOST_SHOWN]:
        click.echo(f"  {difference.describe('A', 'B')}")
    raise SystemExit(1)
