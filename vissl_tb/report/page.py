"""Fills the templates of the report and of the tab, with each chart as an inline SVG."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from vissl_tb.analysis.charts import Chart, Line
from vissl_tb.analysis.experiments import Experiment, hparam_text
from vissl_tb.analysis.runs import size_of
from vissl_tb.analysis.sweep import Query, curve_names
from vissl_tb.common.text import counted, printable
from vissl_tb.log.format.entries import is_built_in
from vissl_tb.report.model import anchor_of, clock_text, overview_of, winner_of, with_default_metrics

_WIDTH, _HEIGHT = 1000, 520  # of the area inside the axes, in whole units, which keeps the page small
_FEW_POINTS = 15
_MOST_CHARTS = 24
_POINTS_IN_ALL, _LEAST_POINTS, _MOST_POINTS = 200_000, 40, 700  # in the page, and in a line
_MOST_BYTES = 300 << 20  # of logs to read for single runs' curves
# Of the built-in tags, only these are drawn unless `--tag` asks for others.
_BUILT_IN_CHARTS = (
    "Training/Learning_rate",
    "Training/Gradient_norm",
    "Speed/Batch_processing_time_ms",
    "Speed/tokens_per_sec",
)


class Drawing(NamedTuple):
    chart: Chart
    width: int = _WIDTH
    height: int = _HEIGHT

    @property
    def left_margin(self) -> int:
        return 30 + 19 * max(map(len, self.chart.y_axis.ticks.values()), default=0)

    def x(self, values: Any) -> Any:
        return np.rint(_WIDTH * self.chart.x_axis.fraction(values)).astype(int).tolist()

    def y(self, values: Any) -> Any:
        """Return the heights of values. One that is not finite is at the top."""
        return (
            np.rint(_HEIGHT * (1 - np.nan_to_num(self.chart.y_axis.fraction(values), nan=1)))
            .astype(int)
            .tolist()
        )

    def path(self, line: Line) -> str:
        """Return a line's path, with a gap where it is not finite."""
        is_finite = np.isfinite(line.y)
        points = zip(self.x(line.x), self.y(line.y), is_finite, [False, *is_finite], strict=False)
        return "".join(
            f" {x} {y}" if goes_on else f"M{x} {y} {x} {y}" for x, y, is_drawn, goes_on in points if is_drawn
        )

    def dots(self, line: Line) -> list[tuple[int, int]]:
        is_finite = np.isfinite(line.y)
        is_sparse = is_finite.sum() < _FEW_POINTS and (
            len(self.chart.lines) < _FEW_POINTS or is_finite.sum() == 1
        )
        return (
            list(zip(self.x(line.x[is_finite]), self.y(line.y[is_finite]), strict=True)) if is_sparse else []
        )

    def band(self, line: Line) -> str:
        low, high = line.band or (line.y, line.y)
        outline = line._replace(x=np.concatenate([line.x, line.x[::-1]]), y=np.concatenate([low, high[::-1]]))
        return self.path(outline)

    @staticmethod
    def values_of(line: Line) -> str:
        """Say where a line ends, and what its extremes are."""
        finite = line.y[np.isfinite(line.y)]
        extremes = f", lowest {finite.min():.4g}, highest {finite.max():.4g}" if len(finite) > 1 else ""
        return f"last {line.y[-1]:.4g} at {line.x[-1]:.10g}{extremes}"


def render_report(
    title: str,
    found: Sequence[Experiment],
    query: Query,
    patterns: Sequence[str] = (),
    x_tag: str | None = None,
    smoothing: float = 0.0,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> str:
    """Return the report as one HTML page that needs no other file."""
    # These need NumPy, which the tab does without.
    from vissl_tb.analysis.charts import (
        ChartMaker,
        chosen_tags,
        labels_of,
    )

    query.check_metrics(found)
    known = chosen_tags(found, patterns) if patterns else curve_names(found)
    query = with_default_metrics(query, found, patterns)
    experiments = query.select(found)
    tags = [tag for tag in known if patterns or not is_built_in(tag) or tag in _BUILT_IN_CHARTS]
    tags = sorted(tags, key=lambda tag: not (query.sorting_metric or "").startswith(tag))[:_MOST_CHARTS]
    points = _POINTS_IN_ALL // max(1, len(tags) * (3 if query.is_grouped else 1))
    sizes = accumulate(size_of(run.log for runs in it.runs.values() for run in runs) for it in experiments)
    affordable = len(experiments) if query.is_grouped else sum(size <= _MOST_BYTES for size in sizes)
    lines = max(1, min(affordable, points // _LEAST_POINTS))
    charts = ChartMaker(query, x_tag, smoothing, lines, min(_MOST_POINTS, points // lines)).charts_of(
        experiments, tags, on_progress
    )
    overview = overview_of(experiments, query)
    if len(known) > len(tags):
        overview.left_out.append(
            f"There is no chart of {counted(len(known) - len(tags), 'more tag')}. Choose tags with --tag."
        )
    if query.sort is None and query.metrics and len(experiments) > 1:
        overview.left_out.append(
            f"No run is called the best. To rank them, give --metric {query.metrics[0]}:max, or :min."
        )
    names = [it.name for it in experiments]
    context = {
        "title": title,
        "overview": overview,
        "winner": winner_of(experiments, query),
        "charts": charts,
        "drawings": list(map(Drawing, charts.charts)),
        "line_numbers": {entry.name: number for number, entry in enumerate(charts.legend)},
        "labels": dict(zip(names, labels_of(names), strict=True)),
    }
    return _render("report.html", {**context, "filters": {}})


def render_tab(experiments: Sequence[Experiment], filters: Mapping[str, tuple[str, str]]) -> str:
    """Return the tab's content.

    `filters` has, by name, TensorBoard's patterns for the runs and for the loss.
    """
    context = {
        "overview": overview_of(experiments, Query()),
        "filters": filters,
        "line_numbers": {},
        "labels": {},
    }
    return _render("tab.html", context)


def _render(template: str, context: dict[str, Any]) -> str:
    return _templates().get_template(template).render(context, now=clock_text(time.time()))


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("vissl_tb.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters.update(counted=counted, hparam=hparam_text, anchor=anchor_of)
    return templates
