"""The command `vissl-tb plot`, which draws curves in the terminal or as a figure."""

import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from vissl_tb.analysis.charts import ChartMaker, Charts, chosen_tags
from vissl_tb.analysis.experiments import Experiment, experiments_under, tags_in_metric
from vissl_tb.analysis.sweep import Query, curve_names
from vissl_tb.cli.common import (
    check_output,
    folders_argument,
    query_options,
    smooth_option,
    tag_option,
    x_option,
)
from vissl_tb.cluster.signals import treat_term_as_ctrl_c
from vissl_tb.cluster.slurm import REFRESH_SEC
from vissl_tb.common.files import replacing
from vissl_tb.common.reporting import InputError, import_extra
from vissl_tb.common.text import counted, printable
from vissl_tb.log.format.entries import is_built_in, is_loss
from vissl_tb.report.figure import FORMATS, write_figure
from vissl_tb.report.terminal import MOST_LINES, draw_in_terminal

_FOLLOW_SEC = 2
_MOST_DEFAULT_CHARTS, _MOST_CHARTS = 4, 24
_POINTS_IN_A_FIGURE = 2000


@click.command()
@folders_argument
@tag_option
@x_option
@smooth_option
@query_options
@click.option("--follow", is_flag=True, help=f"Draw again every {_FOLLOW_SEC} s, until Ctrl-C.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write a PDF, PNG or SVG."
)
def plot(
    folders: tuple[Path, ...],
    patterns: tuple[str, ...],
    x_tag: str | None,
    smooth: float,
    query: Query,
    follow: bool,
    output: Path | None,
) -> None:
    """Draw the curves under FOLDERS in the terminal, or as a figure. The default is the losses.

    \b
    Examples:
      vissl-tb plot checkpoints --follow
      vissl-tb plot sweep --tag val/loss --across seed -o loss.pdf
    """
    if output is not None:
        check_output(output)
        if follow or output.suffix.lower()[1:] not in FORMATS:
            raise InputError("-o takes a name that ends in .pdf, .png or .svg, and excludes --follow")
    import_extra("matplotlib" if output else "plotext", "plot", "vissl-tb plot")  # before the long work
    points = _POINTS_IN_A_FIGURE if output else 4 * shutil.get_terminal_size().columns
    maker = ChartMaker(query, x_tag, smooth, MOST_LINES, points, follows=follow)
    again: dict[str, Any] = {"max_age_sec": REFRESH_SEC, "indexes": {}} if follow else {}

    def read() -> Charts:
        asks_slurm = bool(query.where or query.is_grouped)
        return _charts_of(experiments_under(*folders, asks_slurm=asks_slurm, **again), maker, patterns)

    if follow:
        _follow(read)
    elif output is None:
        click.echo(_as_text(read()))
    else:
        charts = read()
        with replacing(output.resolve()) as file:
            write_figure(charts, file, output.suffix.lower()[1:])
        notes = [*charts.notes, *(f"{chart.tag}: {note}" for chart in charts.charts for note in chart.notes)]
        click.echo(printable("\n".join([f"Wrote {output}", *notes])))


def _charts_of(found: list[Experiment], maker: ChartMaker, patterns: tuple[str, ...]) -> Charts:
    maker.query.check_metrics(found)
    names = curve_names(found)
    of_metrics = [
        parts[0] for metric in maker.query.metrics if (parts := tags_in_metric(metric, names.__contains__))
    ]
    own = [name for name in names if not is_built_in(name)]
    tags = (
        chosen_tags(found, patterns)
        or list(dict.fromkeys(of_metrics))
        or list(filter(is_loss, own))
        or own
        or names
    )
    most = _MOST_CHARTS if patterns else _MOST_DEFAULT_CHARTS
    charts = maker.charts_of(maker.query.select(found), tags[:most])
    if tags[most:]:
        charts.notes.append(
            f"There is no chart of {counted(len(tags[most:]), 'more tag')}. Choose with --tag."
        )
    if not charts.charts:
        raise InputError(printable(" ".join(["there is no point to draw.", *charts.notes])))
    return charts


def _as_text(charts: Charts) -> str:
    has_colour = sys.stdout.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
    columns, lines = shutil.get_terminal_size()  # Python 3.10 gives 0 for a terminal that has no size
    return draw_in_terminal(charts, columns or 80, lines or 24, has_colour=has_colour)


def _follow(read: Callable[[], Charts]) -> None:
    """Draw on the terminal's alternate screen, so that it is as it was afterwards."""
    from rich.console import Console
    from rich.text import Text

    treat_term_as_ctrl_c()
    console, shown = Console(), ""
    with suppress(KeyboardInterrupt), console.screen() as screen:
        while True:
            try:
                text = _as_text(read())
            except InputError as error:  # a job that is queued has logged nothing yet
                text = printable(f"Waiting: {error}")
            if console.is_terminal and not console.is_dumb_terminal:
                screen.update(Text.from_ansi(text))
            elif text != shown:
                click.echo(shown := text)
            time.sleep(_FOLLOW_SEC)
