"""The command `vissl-tb report`, which writes one HTML page about some jobs."""

from pathlib import Path

import click

from vissl_tb.cli.common import check_output, folders_argument, progress_bar
from vissl_tb.common.reporting import InputError
from vissl_tb.report.file import write_report


@click.command()
@folders_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
)
@click.option("--tag", "patterns", multiple=True, metavar="PATTERN", help="Draw only these, as in 'val/*'.")
@click.option(
    "--group-by", multiple=True, metavar="KEY", help="Draw a mean for each value of a hyperparameter."
)
@click.option("--x", "x_tag", metavar="TAG", help="Draw against this tag, such as Training/Tokens_seen.")
def report(
    folders: tuple[Path, ...],
    output: Path,
    patterns: tuple[str, ...],
    group_by: tuple[str, ...],
    x_tag: str | None,
) -> None:
    """Write one HTML file about the jobs under FOLDERS, to look at or to pass on.

    \b
    Example:
      vissl-tb report sweep -o sweep.html --group-by lr --tag 'val/*'
    """
    check_output(output)
    if output.exists() and not output.is_file():
        raise InputError(f"cannot write {output}; name a file in a folder that exists")
    with progress_bar("Reading") as on_progress:
        write_report(folders, output, patterns, group_by, x_tag, on_progress)
    click.echo(f"Wrote {output}")
