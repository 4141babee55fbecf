"""The command `vissl-tb export`, which writes scalars as CSV or Parquet."""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import BinaryIO

import click

from vissl_tb.analysis.export import Selection, table_of, write_csv, write_parquet
from vissl_tb.analysis.sweep import Query
from vissl_tb.cli.common import (
    FOLDER,
    attempt_option,
    check_output,
    query_options,
    reading,
    smooth_option,
    stitch_option,
    tag_option,
)
from vissl_tb.common.files import replacing
from vissl_tb.common.reporting import InputError


@click.command()
@click.argument("folder", type=FOLDER)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Instead of stdout. A name that ends in .parquet gets Parquet.",
)
@click.option("--format", "shape", type=click.Choice(["long", "wide"]), default="long", show_default=True)
@tag_option
@click.option("--x", "x_tag", metavar="TAG", help="Add a column x, with this tag's value at each row's step.")
@query_options
@smooth_option
@attempt_option
@stitch_option
@click.option("--everything", is_flag=True, help="Also earlier-N, aside-N, and what later jobs have redone.")
def export(
    folder: Path,
    output: Path | None,
    shape: str,
    patterns: tuple[str, ...],
    x_tag: str | None,
    attempt: int | None,
    stitch: bool,
    everything: bool,
    query: Query,
    smooth: float,
) -> None:
    """Write the scalars under FOLDER as CSV or Parquet.

    \b
    Example:
      vissl-tb export checkpoints --tag 'val/*' --x Training/Tokens_seen -o scores.csv
    """
    if output is not None:
        check_output(output)
    suffix = "" if output is None else output.suffix.lower()
    if suffix in (".xlsx", ".feather", ".json"):
        raise InputError(f"export cannot write {suffix} files; choose .csv or .parquet")
    write = write_parquet if suffix in (".parquet", ".pq") else write_csv
    selection = Selection(folder, attempt, stitch, everything, query)
    with ExitStack() as stack:
        with reading(folder) as on_bytes:
            table = stack.enter_context(
                table_of(selection, patterns, x_tag, on_bytes, wide=shape == "wide", smoothing=smooth)
            )
        with _opened(output) as file:
            write(table, file)
            file.flush()


def _opened(output: Path | None) -> AbstractContextManager[BinaryIO]:
    if output is None:
        return nullcontext(sys.stdout.buffer)
    # A pipe or a device is written to, and a link is followed: neither may be replaced.
    return output.open("wb") if output.exists() and not output.is_file() else replacing(output.resolve())
