"""Fills the templates: the whole report, and the part of it that the tab shows."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vissl_tb.analysis.folders import matches
from vissl_tb.analysis.job_table import hparam_cell
from vissl_tb.analysis.jobs import JobReport
from vissl_tb.common.metric_names import is_built_in
from vissl_tb.common.text import counted, printable
from vissl_tb.report.model import overview_of
from vissl_tb.report.timeline import clock_text

_METRIC_COLUMNS = 3


def render_report(
    title: str,
    reports: Sequence[JobReport],
    patterns: Sequence[str],
    group_by: Sequence[str],
    x_tag: str | None,
    on_progress: Callable[[int, int], None],
) -> str:
    """Return the report as one HTML page that needs no other file."""
    from vissl_tb.report.drawing import draw  # these two need NumPy, which the tab does without
    from vissl_tb.report.lines import ChartOptions, charts_of, scalar_tags

    tags = [
        tag for tag in scalar_tags(reports) if (matches(tag, patterns) if patterns else not is_built_in(tag))
    ]
    overview = overview_of(reports, tags[:_METRIC_COLUMNS])
    sub_runs = [run for run in reports if run.owner is not None]
    charts = charts_of(overview.jobs, sub_runs, ChartOptions(patterns, group_by, x_tag), on_progress)
    figures = []
    for number, chart in enumerate(charts.charts):
        on_progress(number, len(charts.charts))
        figures.append((chart, Markup(draw(chart, number))))
    context = {
        "title": title,
        "overview": overview,
        "charts": charts,
        "figures": figures,
        "is_grouped": bool(group_by),
    }
    return _render("report.html", {**context, "run_filters": {}})


def render_tab(reports: Sequence[JobReport], run_filters: Mapping[str, str]) -> str:
    """Return the tab's content. `run_filters` has, by job name, a pattern for its runs in TensorBoard."""
    return _render("tab.html", {"overview": overview_of(reports), "run_filters": run_filters})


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
    templates.filters.update(counted=counted, hparam=hparam_cell)
    return templates
