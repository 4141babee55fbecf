"""The options and the progress bar that several commands share."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from vissl_tb.analysis.runs import logs_under, size_of
from vissl_tb.analysis.sweep import Query
from vissl_tb.common.file_names import CSV_FOLDER, CSV_POSITION_NAME, is_event_file
from vissl_tb.common.reporting import InputError

_BAR_AFTER_SEC = 0.3
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

folders_argument = click.argument("folders", type=FOLDER, nargs=-1, required=True)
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
smooth_option = click.option(
    "--smooth",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.0,
    metavar="WEIGHT",
    help="As in TensorBoard.",
)
tag_option = click.option(
    "--tag", "patterns", multiple=True, metavar="PATTERN", help="Only these, as in 'val/*'."
)
x_option = click.option(
    "--x", "x_tag", metavar="TAG", help="Draw against this tag, such as Training/Tokens_seen."
)
stitch_option = click.option("--stitch", is_flag=True, help="Join each folder's jobs into one run.")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on a terminal, once the work has taken a moment.

    Call the yielded function with how much is done, and how much there is.
    """
    started = time.monotonic()
    with ExitStack() as stack:
        shown: list[Any] = []

        def update(done: int, total: int) -> None:
            if not shown and sys.stderr.isatty() and time.monotonic() - started > _BAR_AFTER_SEC:
                from rich.console import Console  # slow to import, so short commands do without
                from rich.progress import Progress

                progress = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
                shown.extend((progress, progress.add_task(title)))
            if shown:
                shown[0].update(shown[1], completed=done, total=total)

        yield update


@contextmanager
def reading(folder: Path) -> Iterator[Callable[[int], None]]:
    """Show the progress of reading a folder's logs. Call the yielded function with each count of bytes."""
    total, done = size_of(logs_under(folder)), 0
    with progress_bar("Reading") as update:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            update(done, total)

        yield advance


def check_output(path: Path) -> None:
    """Refuse an output file that is a part of a log, or whose folder is missing."""
    real = path.resolve()
    is_in_mirror = real.parent.name == CSV_FOLDER and (real.parent.parent / CSV_POSITION_NAME).exists()
    if any(is_event_file(it.name) or it.name.startswith("vissl_tb.") for it in (path, real)) or is_in_mirror:
        raise InputError(f"{path} is a part of a log, or would be taken for one; choose another name")
    if not real.parent.is_dir():
        raise InputError(f"cannot write {path}; name a file in a folder that exists")


def query_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that choose and compare experiments, as its one argument `query`."""

    @click.option(
        "--where", multiple=True, metavar="EXPR", help="Only these, as in state=finished or lr<0.01."
    )
    @click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="TAG[@OTHER][:min|max]",
        help="A tag's last or best value.",
    )
    @click.option(
        "--sort", metavar="COLUMN", help="Lowest first, but best first for TAG:max. -COLUMN reverses it."
    )
    @click.option(
        "--group-by", multiple=True, metavar="KEY", help="One group for each value of a hyperparameter."
    )
    @click.option(
        "--across", multiple=True, metavar="KEY", help="Group by all else that differs, as with seed."
    )
    @functools.wraps(command)
    def with_query(**options: Any) -> None:
        command(query=Query(**{it.name: options.pop(it.name) for it in fields(Query)}), **options)

    return with_query
