"""The command `vissl-tb diff`, which compares the curves of two jobs."""

from pathlib import Path

import click

from vissl_tb.analysis.comparison import compare
from vissl_tb.analysis.experiments import differing_keys, hparam_text, only_experiment
from vissl_tb.analysis.segments import segments_of
from vissl_tb.cli.common import FOLDER, ignore_option, rtol_option
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import counted, printable
from vissl_tb.log.format.entries import is_built_in

_MOST_SHOWN = 20


@click.command()
@click.argument("a", type=FOLDER)
@click.argument("b", type=FOLDER)
@rtol_option
@ignore_option
def diff(a: Path, b: Path, rtol: float, ignore: tuple[str, ...]) -> None:
    """Compare two experiments' hyperparameters and scalars. Exits with 1 if their scalars differ.

    The tags under Speed/, Memory/, Job/ and System/ are left out.

    \b
    Example:
      vissl-tb diff baseline/tb_logs/100 variant/tb_logs/101 --rtol 1e-5
    """
    experiments = only_experiment(a), only_experiment(b)
    found = compare(
        *({path: segments_of(runs) for path, runs in it.runs.items()} for it in experiments),
        ignore=ignore,
        rtol=rtol,
    )
    if not found.tags:
        raise InputError(f"neither {a} nor {b} has a scalar to compare")
    if keys := differing_keys(it.hparams for it in experiments):
        click.echo("Hyperparameters that differ:")
    for key in keys:
        first, second = (hparam_text(it.hparams.get(key)) for it in experiments)
        click.echo(printable(f"  {key}: {first} in A, {second} in B"))
    if not found.differences:
        click.echo(f"The runs agree: {counted(found.tags, 'tag')}, {counted(found.points, 'point')}.")
        return
    click.echo(f"The runs differ in {len(found.differences)} of {counted(found.tags, 'tag')}, first at:")
    own_first = sorted(found.differences, key=lambda it: is_built_in(it.tag.removeprefix(f"{it.run}: ")))
    for difference in own_first[:_MOST_SHOWN]:
        click.echo(printable(f"  {difference.describe('A', 'B')}"))
    raise SystemExit(1)
