"""Draws charts as a figure for a paper, with matplotlib."""

from typing import Any, BinaryIO

import numpy as np

from vissl_tb.analysis.charts import Chart, Charts
from vissl_tb.common.reporting import import_extra
from vissl_tb.common.text import printable

FORMATS = ("pdf", "png", "svg")
# Okabe and Ito's colours survive colour blindness, and the dashes survive a print in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ((), (4, 1.5), (1, 1.2), (4, 1.2, 1, 1.2))
_COLUMN_INCHES, _CHART_INCHES, _LEGEND_ROW_INCHES = 3.3, 2.0, 0.16
_CHARACTERS_IN_A_ROW = 52
_STYLE = {
    "font.size": 8,
    "legend.fontsize": 7,
    "pdf.fonttype": 42,  # embedded TrueType; publishers refuse the default, Type 3
    "text.parse_math": False,
    "savefig.dpi": 300,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "path.simplify": False,
}


def write_figure(charts: Charts, file: BinaryIO, file_format: str) -> None:
    """Write the charts one above the other, a column wide, with one legend below them."""
    import_extra("matplotlib", "plot", "vissl-tb plot -o")
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    labels = [_wrapped(entry.label) for entry in charts.legend]
    columns = max(1, min(3, _CHARACTERS_IN_A_ROW // (max(map(len, labels)) + 7)))
    rows = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    with style.context(["default", _STYLE]):
        height = _CHART_INCHES * len(charts.charts) + _LEGEND_ROW_INCHES * rows
        figure = Figure(figsize=(_COLUMN_INCHES, height), layout="constrained")
        for axes, chart in zip(
            figure.subplots(len(charts.charts), squeeze=False)[:, 0], charts.charts, strict=True
        ):
            _draw(axes, chart)
        keys = [Line2D([], [], **_look_of(number)) for number in range(len(labels))]
        legend = figure.legend(
            keys, ["x"] * len(keys), loc="outside lower center", ncols=columns, frameon=False
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # `legend` would drop one that begins with `_`
        figure.savefig(file, format=file_format)


def _look_of(number: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[number % len(_COLOURS)],
        "dashes": _DASHES[number % len(_DASHES)],
        "linewidth": 1.1,
    }


def _wrapped(text: str, width: int = _CHARACTERS_IN_A_ROW - 7) -> str:
    return "\n".join(text[at : at + width] for at in range(0, len(text), width))


def _draw(axes: Any, chart: Chart) -> None:
    x_axis, y_axis = chart.x_axis, chart.y_axis
    for line in reversed(chart.lines):  # the first ones end up on top
        look, x, y = _look_of(line.number), x_axis.fraction(line.x), y_axis.fraction(line.y)
        axes.plot(
            x, y, marker="o" if np.isfinite(y).sum() < 15 else "", markersize=2.5, clip_on=False, **look
        )
        if line.band is not None:
            axes.fill_between(
                x, *map(y_axis.fraction, line.band), color=look["color"], alpha=0.18, linewidth=0
            )
        spikes = [
            (line.x[at], line.y[at], f"{line.y[at]:.3g}")
            for at in [np.argmax(np.where(y == 1, line.y, -np.inf))]
            if y[at] == 1
        ]
        for mark_x, mark_y, text in (*line.marks, *spikes):
            at = float(x_axis.fraction(mark_x)), float(np.nan_to_num(y_axis.fraction(mark_y), nan=0.96))
            axes.plot(*at, "x", color=look["color"], markersize=4, clip_on=False)
            axes.annotate(text, at, (3, 2), textcoords="offset points", color=look["color"], fontsize=6)
    axes.set(
        xlim=(0, 1),
        ylim=(0, 1),
        xlabel=_wrapped(printable(x_axis.title)),
        ylabel=_wrapped(printable(y_axis.title), 28),
    )
    axes.set_xticks(x_axis.fraction(list(x_axis.ticks)), list(x_axis.ticks.values()))
    axes.set_yticks(y_axis.fraction(list(y_axis.ticks)), list(y_axis.ticks.values()))
    axes.grid(axis="y", color="#e4e4e4", linewidth=0.5)
    axes.set_axisbelow(True)
