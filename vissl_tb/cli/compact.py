"""The command `vissl-tb compact`, which makes a clean copy of logs."""

from pathlib import Path

import click

from vissl_tb.analysis import export
from vissl_tb.analysis.export import Selection
from vissl_tb.cli.common import FOLDER, attempt_option, reading, stitch_option


@click.command()
@click.argument("src", type=FOLDER)
@click.argument("dst", type=click.Path(file_okay=False, path_type=Path))
@attempt_option
@stitch_option
@click.option("--drop", multiple=True, metavar="PATTERN", help="Leave these tags out, as in 'Gradients/*'.")
@click.option(
    "--every", type=click.IntRange(min=1), default=1, help="Keep one in so many of each tag's points."
)
def compact(
    src: Path, dst: Path, attempt: int | None, stitch: bool, drop: tuple[str, ...], every: int
) -> None:
    """Copy the logs under SRC to DST, without the points that a resume abandoned.

    \b
    Example:
      vissl-tb compact checkpoints clean --drop 'Gradients/*'
    """
    selection = Selection(src, attempt=attempt, stitch=stitch, everything=True)
    with reading(src) as on_bytes:
        count = export.compact(selection, dst, export.Thinning(drop, every), on_bytes)
    click.echo(f"Wrote {count} {'run' if count == 1 else 'runs'} to {dst}")
