"""Fills the templates: the whole report, and the part of it that the tab shows."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vissl_tb.analysis.experiments import Experiment, hparam_text
from vissl_tb.analysis.runs import size_of
from vissl_tb.analysis.sweep import Query, curve_names
from vissl_tb.common.text import counted, printable
from vissl_tb.log.format.entries import is_built_in
from vissl_tb.report.model import anchor_of, clock_text, overview_of, winner_of, with_default_metrics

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
    from vissl_tb.analysis.charts import (
        ChartMaker,
        chosen_tags,
        labels_of,
    )  # these need NumPy, which the tab does without
    from vissl_tb.report.drawing import Drawing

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
