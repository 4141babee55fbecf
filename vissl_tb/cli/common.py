"""The options and the progress bar that several commands share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from vissl_tb.analysis.folders import logs_under, size_of

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

rtol_option = click.option(
    "--rtol",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Relative tolerance. By default values must be equal.",
)
ignore_option = click.option(
    "--ignore", multiple=True, metavar="PATTERN", help="More tags that may differ, as in 'eval/*runtime'."
)
attempt_option = click.option(
    "--attempt", type=click.IntRange(min=1), help="What this attempt wrote, superseded or not."
)
stitch_option = click.option("--stitch", is_flag=True, help="Join each folder's jobs into one run.")


@contextmanager
def reading(folder: Path) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal. Call the yielded function with each count of bytes read."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Reading", total=size_of(logs_under(folder)))
        yield lambda done: progress.advance(bar, done)
