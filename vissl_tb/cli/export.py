"""The command `vissl-tb export`, which writes scalars as CSV."""

import sys
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import click

from vissl_tb.analysis.export import Selection, csv_lines
from vissl_tb.cli.common import FOLDER, attempt_option, reading, stitch_option
from vissl_tb.common.files import replacing


@click.command()
@click.argument("folder", type=FOLDER)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Instead of stdout.")
@click.option("--format", "shape", type=click.Choice(["long", "wide"]), default="long", show_default=True)
@click.option("--tag", "patterns", multiple=True, metavar="PATTERN", help="Only these, as in 'Training/*'.")
@attempt_option
@stitch_option
def export(
    folder: Path,
    output: Path | None,
    shape: str,
    patterns: tuple[str, ...],
    attempt: int | None,
    stitch: bool,
) -> None:
    """Write the scalars under FOLDER as CSV."""
    selection = Selection(folder, attempt=attempt, stitch=stitch)
    with reading(folder) as on_bytes:
        lines = csv_lines(selection, patterns, on_bytes, wide=shape == "wide")
        header = next(lines)
    with _opened(output) as file:
        file.writelines(line.encode(errors="surrogateescape") for line in chain([header], lines))
        file.flush()


def _opened(output: Path | None) -> AbstractContextManager[BinaryIO]:
    if output is None:
        return nullcontext(sys.stdout.buffer)
    # A pipe or a device is written to, and a link is followed: neither may be replaced.
    return output.open("wb") if output.exists() and not output.is_file() else replacing(output.resolve())
