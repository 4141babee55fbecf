"""`vissl-tb diff`"""

from pathlib import Path

import click

from vissl_tb.analysis.comparison import differences, job_curves
from vissl_tb.cli.common import FOLDER, BadInput, ignore_option, job_of, logs_under, rtol_option

_MOST_SHOWN = 20


@click.command()
@click.argument("a", type=FOLDER)
@click.argument("b", type=FOLDER)
@rtol_option
@ignore_option
def diff(a: Path, b: Path, rtol: float, ignore: tuple[str, ...]) -> None:
    """Compare two jobs' scalars, but for Speed/, Memory/ and Job/. Exits with 1 if they differ."""
    first, second = (job_curves(_only_job(folder), ignore) for folder in (a, b))
    if not first and not second:
        raise BadInput(f"neither {a} nor {b} has a scalar to compare")
    found = differences(first, second, rtol)
    if not found:
        click.echo(f"The runs agree: {len(first)} tags, {sum(map(len, first.values()))} points.")
        return
    click.echo(f"The runs differ in {len(found)} of {len(first.keys() | second.keys())} tags, first at:")
    for difference in found[:_MOST_SHOWN]:
        click.echo(f"  {difference.describe('A', 'B')}")
    raise SystemExit(1)


def _only_job(folder: Path) -> Path:
    logs = logs_under(folder)
    jobs = sorted({job_of(log, logs) for log in logs})
    if len(jobs) > 1:
        raise BadInput(f"{folder} holds {len(jobs)} jobs; name one of them, such as {jobs[0]}")
    return jobs[0]
