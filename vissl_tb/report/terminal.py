"""Draws charts as text for a terminal, with plotext. No text from a log goes through it."""

import textwrap
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from vissl_tb.analysis.charts import Chart, Charts
from vissl_tb.common.reporting import import_extra
from vissl_tb.common.text import printable

_COLOURS = (
    33,
    208,
    35,
    170,
    44,
    160,
    136,
    99,
    244,
    112,
    211,
    30,
)  # of the 256, for light and dark backgrounds
_MARKERS = "*o+x#@%&$=ZS"  # with no colour, these tell the lines apart
MOST_LINES = len(_COLOURS)
_LEAST_HEIGHT, _MOST_HEIGHT = 10, 22


def draw_in_terminal(charts: Charts, width: int, height: int, *, has_colour: bool) -> str:
    """Return the charts, their legend and their notes, in lines of at most `width` characters."""

    def wrapped(text: str) -> list[str]:
        return textwrap.wrap(printable(text), width, subsequent_indent="  ")

    below = []
    for number, entry in enumerate(charts.legend):
        first, *rest = wrapped(f"{_MARKERS[number] * 2} {entry.label}")
        below += [click.style("━━", fg=_COLOURS[number]) + first[2:] if has_colour else first, *rest]
    below += [line for note in charts.notes for line in wrapped(note)]
    remarks = [[line for it in _remarks(chart, charts) for line in wrapped(it)] for chart in charts.charts]
    room = (height - 1 - len(below) - sum(map(len, remarks))) // max(1, len(remarks)) - 2
    lines = []
    for chart, remark in zip(charts.charts, remarks, strict=True):
        lines += wrapped(f"{chart.y_axis.title} by {chart.x_axis.title}")
        lines += [*_plot(chart, width, max(_LEAST_HEIGHT, min(room, _MOST_HEIGHT)), has_colour), *remark, ""]
    return "\n".join([*lines, *below])


def _remarks(chart: Chart, charts: Charts) -> Iterator[str]:
    yield from chart.notes
    for line in (it for it in chart.lines if it.marks):
        marks = ", ".join(f"{mark.text} at {mark.x:.10g}" for mark in line.marks)
        yield f"{charts.legend[line.number].label}: {marks}"


def _plot(chart: Chart, width: int, height: int, has_colour: bool) -> list[str]:
    plotext = import_extra("plotext", "plot", "vissl-tb plot")
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, height)
    figure.theme("colorless")

    def draw(x: Any, y: Any, symbol: str, number: int) -> None:
        x, y = chart.x_axis.fraction(x), chart.y_axis.fraction(y)
        if (is_finite := np.isfinite(y)).any():
            marker = plotext.marker(symbol, plotext.pixel(_COLOURS[number]))
            figure.draw(figure.signal(x[is_finite].tolist(), y[is_finite].tolist(), marker=marker).lines())

    for line in chart.lines:
        for edge in line.band or ():
            draw(line.x, edge, ".", line.number)
    for line in reversed(chart.lines):  # the first ones end up on top
        draw(line.x, line.y, "braille" if has_colour else _MARKERS[line.number], line.number)
    for name, axis in (("x", chart.x_axis), ("y", chart.y_axis)):
        figure.ruler(name).lim(0, 1)
        figure.ruler(name).ticks(axis.fraction(list(axis.ticks)).tolist(), list(axis.ticks.values()))
    text = str(figure.build().string())
    return [line.rstrip() for line in (text if has_colour else click.unstyle(text)).splitlines()]
