"""The command `vissl-tb report`, which writes one HTML page about some experiments."""

from pathlib import Path

import click

from vissl_tb.analysis.experiments import experiments_under
from vissl_tb.analysis.runs import common_folder
from vissl_tb.analysis.sweep import Query
from vissl_tb.cli.common import (
    check_output,
    folders_argument,
    progress_bar,
    query_options,
    smooth_option,
    tag_option,
    x_option,
)
from vissl_tb.common.files import replacing
from vissl_tb.common.reporting import InputError
from vissl_tb.report.page import render_report


@click.command()
@folders_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    show_default=True,
)
@tag_option
@x_option
@smooth_option
@query_options
def report(
    folders: tuple[Path, ...],
    output: Path,
    patterns: tuple[str, ...],
    x_tag: str | None,
    smooth: float,
    query: Query,
) -> None:
    """Write one HTML file about the experiments under FOLDERS, to look at or to pass on.

    They are ranked by their best validation loss, unless --metric or --sort says otherwise.

    \b
    Example:
      vissl-tb report sweep -o sweep.html --across seed --metric val/accuracy:max
    """
    check_output(output)
    if output.suffix.lower() in (".pdf", ".png", ".svg", ".jpg", ".jpeg", ".eps"):
        raise InputError(f"a report is an HTML page; for a figure, use `vissl-tb plot -o {output}`")
    if output.exists() and not output.is_file():
        raise InputError(f"cannot write {output}; name a file in a folder that exists")
    with progress_bar("Reading") as on_progress, replacing(output.resolve()) as file:
        found, title = (
            experiments_under(*folders, on_progress=on_progress),
            common_folder(folders).resolve().name,
        )
        file.write(render_report(title, found, query, patterns, x_tag, smooth, on_progress).encode())
    click.echo(f"Wrote {output}")
