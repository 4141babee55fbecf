"""Draws a chart as inline SVG, with matplotlib. Its colours are the page's, so it follows a dark theme.

No text from a log goes through matplotlib: titles and legends are HTML.
"""

import io
import re
from typing import Any

import numpy as np

from vissl_tb.common.extras import import_extra
from vissl_tb.report.lines import MOST_COLOURED, Chart, Line

# Colour alone must not tell lines apart. The style sheet's legend has the same dashes.
DASHES = ((), (5, 2), (1, 1.5), (5, 1.5, 1, 1.5))
# matplotlib takes no CSS variable, so it draws with stand-ins that are then replaced.
_VARIABLES = ("muted", "grid", "faint", "bad", *(f"line-{place}" for place in range(MOST_COLOURED)))
_STAND_INS = {name: f"#0101{number:02x}" for number, name in enumerate(_VARIABLES)}
_LOG_SCALE_RATIO = 300


def draw(chart: Chart, number: int) -> str:
    """Return a chart's `<svg>` element. `number` keeps its ids apart from other charts'."""
    matplotlib = import_extra("matplotlib", "report", "vissl-tb report")
    from matplotlib.figure import Figure

    style = {"svg.fonttype": "none", "svg.hashsalt": str(number), "font.size": 9, "path.simplify": False}
    with (
        matplotlib.rc_context({**matplotlib.rcParamsDefault, **style, "backend": "svg"}),
        np.errstate(all="ignore"),
    ):
        figure = Figure(figsize=(4.2, 2.4))
        axes = figure.add_axes((0.125, 0.11, 0.85, 0.86))
        _plot(axes, chart)
        _style(axes, chart)
        text = io.StringIO()
        figure.savefig(
            text,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
        )
    return _for_the_page(text.getvalue())


def _plot(axes: Any, chart: Chart) -> None:
    for x in chart.resumes:
        axes.axvline(x, color=_STAND_INS["muted"], linewidth=0.8, dashes=(2, 3))
    for line in chart.abandoned:
        axes.plot(line.x, _finite(line), color=_STAND_INS["line-0"], linewidth=1.2, alpha=0.3)
    for line in reversed(chart.lines):  # the first ones end up on top
        colour = _STAND_INS["faint" if line.colour is None else f"line-{line.colour}"]
        marker = "o" if np.isfinite(line.y).sum() < 15 else ""
        width, dashes = (0.7, ()) if line.colour is None else (1.3, DASHES[line.colour % len(DASHES)])
        axes.plot(
            line.x, _finite(line), color=colour, linewidth=width, dashes=dashes, marker=marker, markersize=2.5
        )
        if line.band is not None:
            axes.fill_between(line.x, *line.band, color=colour, alpha=0.15, linewidth=0)
        for x in line.x[~np.isfinite(line.y)][:1]:
            axes.plot(
                x, 0.96, "x", color=_STAND_INS["bad"], transform=axes.get_xaxis_transform(), clip_on=False
            )
            axes.update_datalim([(x, 0)], updatey=False)


def _style(axes: Any, chart: Chart) -> None:
    from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

    values = np.concatenate([line.y[np.isfinite(line.y)] for line in chart.lines])
    if len(values) and values.min() > 0 and values.max() > _LOG_SCALE_RATIO * np.quantile(values, 0.1):
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: _tick_text(value)))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelcolor=_STAND_INS["muted"])
    axes.grid(axis="y", color=_STAND_INS["grid"], linewidth=0.7)
    axes.set_axisbelow(True)


def _finite(line: Line) -> Any:
    return np.where(np.isfinite(line.y), line.y, np.nan)


def _tick_text(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size * (10 if suffix == "k" else 1) <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}".replace("e-0", "e-")


def _for_the_page(svg: str) -> str:
    """Drop the file's header and global style, round the coordinates, and put in the page's colours."""
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'^<svg[^>]*(viewBox="[^"]*")[^>]*>', r'<svg \1 role="img">', svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(
        r' d="[^"]*"', lambda path: re.sub(r"(\.\d)\d+", r"\1", " ".join(["", *path[0].split()])), svg
    )
    svg = re.sub(r"font: [^;\"]*|font-family: [^;\"]*", "font-size: 9px", svg)
    for name, stand_in in _STAND_INS.items():
        svg = svg.replace(stand_in, f"var(--{name})")
    return re.sub(r">\s+<", "><", svg)
