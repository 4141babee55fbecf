"""Chooses the report's curves, reads them, and thins them so that a spike survives."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.analysis.curves import read_columns
from vissl_tb.analysis.folders import check_patterns, matches, size_of
from vissl_tb.analysis.job_table import hparam_cell
from vissl_tb.analysis.jobs import JobReport
from vissl_tb.analysis.sweep import did_you_mean, groups_of
from vissl_tb.common.metric_names import is_built_in, is_loss
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import counted
from vissl_tb.log.format.entries import HPARAMS_PREFIX, Column

Floats = NDArray[np.float64]

MOST_COLOURED = 8
_MOST_CHARTS, _MOST_LINES, _MOST_GROUPED_RUNS = 24, 50, 1000
_MOST_BYTES = 100 << 20  # of logs to read for curves, beside the first
_POINTS_IN_ALL, _MOST_POINTS_IN_A_LINE, _POINTS_KEPT = 150_000, 700, 4000
_MOST_ABANDONED = 20
# Of the built-in tags, only these are drawn unless `--tag` asks for others.
_BUILT_IN_CHARTS = (
    "Training/Learning_rate",
    "Training/Gradient_norm",
    "Speed/Batch_processing_time_ms",
    "Speed/tokens_per_sec",
)


class Line(NamedTuple):
    x: Floats
    y: Floats
    colour: int | None = None  # its place in the legend; None is drawn faintly
    band: tuple[Floats, Floats] | None = None


@dataclass
class Chart:
    tag: str
    lines: list[Line] = field(default_factory=list)
    abandoned: list[Line] = field(default_factory=list)
    resumes: list[float] = field(default_factory=list)

    @property
    def has_gaps(self) -> bool:
        return not all(np.isfinite(line.y).all() for line in self.lines)


@dataclass
class Charts:
    """The report's charts, and the names of their coloured lines."""

    charts: list[Chart]
    legend: list[str]
    x_title: str
    left_out: list[str]  # sentences


@dataclass(frozen=True)
class ChartOptions:
    patterns: Sequence[str] = ()
    group_by: Sequence[str] = ()
    x_tag: str | None = None


def scalar_tags(runs: Sequence[JobReport]) -> list[str]:
    """List the runs' scalar tags: the losses, the user's other tags, and then the built-in ones."""
    counts = Counter(
        tag
        for run in runs
        for tag in run.overview.summaries or run.overview.latest
        if tag not in run.overview.non_scalar_tags and not tag.startswith(HPARAMS_PREFIX)
    )
    return sorted(counts, key=lambda tag: (is_built_in(tag), not is_loss(tag), -counts[tag], tag))


def charts_of(
    jobs: Sequence[JobReport],
    sub_runs: Sequence[JobReport],
    options: ChartOptions,
    on_progress: Callable[[int, int], None],
) -> Charts:
    """Read the curves of the first jobs and of their sub-runs, or of groups of jobs."""
    left_out: list[str] = []
    tags = _chosen_tags(scalar_tags([*jobs, *sub_runs]), options, left_out)
    if options.group_by:
        groups = groups_of(jobs, options.group_by)
        names = [
            ", ".join(f"{key}={hparam_cell(it)}" for key, it in group.values.items()) for group in groups
        ]
        members = [group.jobs for group in groups]
    else:
        members = [[run] for run in (*jobs, *sub_runs) if not set(tags).isdisjoint(run.overview.latest)]
        names = [run.name for (run,) in members]
    # The groups take turns, so that each keeps some runs if there is too much to read.
    in_turns = [run for turn in zip_longest(*members[:_MOST_LINES]) for run in turn if run is not None]
    runs = _within_budget(in_turns[:_MOST_GROUPED_RUNS])
    if len(runs) < (wanted := sum(map(len, members))):
        left_out.append(
            f"The curves show {len(runs):,} of {counted(wanted, 'run')}. Name fewer folders to see others."
        )
    charts, lines = {tag: Chart(tag) for tag in tags}, {}
    for done, run in enumerate(runs):
        on_progress(done, len(runs))
        lines[run.name] = _read(run, charts, options.x_tag, shows_resumes=len(jobs) == 1 and run is jobs[0])
    members = [group for group in members[:_MOST_LINES] if group[0].name in lines]
    points = min(
        _MOST_POINTS_IN_A_LINE,
        _POINTS_IN_ALL // max(1, len(tags) * len(members) * (3 if options.group_by else 1)),
    )
    for place, group in enumerate(members):
        for tag, chart in charts.items():
            if found := [lines[run.name][tag] for run in group if tag in lines.get(run.name, ())]:
                line = _thinned(found[0] if len(found) == 1 else _mean_with_band(found), points)
                chart.lines.append(line._replace(colour=place if place < MOST_COLOURED else None))
    if len(members) > MOST_COLOURED:
        left_out.append(f"Only the first {MOST_COLOURED} curves of a chart are named. The others are grey.")
    drawn = [chart for chart in charts.values() if chart.lines]
    return Charts(drawn, names[: min(len(members), MOST_COLOURED)], options.x_tag or "step", left_out)


def _chosen_tags(known: list[str], options: ChartOptions, left_out: list[str]) -> list[str]:
    check_patterns(options.patterns, known)
    if options.x_tag is not None and options.x_tag not in known:
        raise InputError(f"no run has the tag {options.x_tag!r}{did_you_mean(options.x_tag, known)}")
    if options.patterns:
        tags = [tag for tag in known if matches(tag, options.patterns)]
    else:
        tags = [tag for tag in known if not is_built_in(tag) or tag in _BUILT_IN_CHARTS]
    missing = len(tags if options.patterns else known) - len(tags[:_MOST_CHARTS])
    if missing:
        left_out.append(f"There is no chart of {counted(missing, 'more tag')}. Choose tags with `--tag`.")
    return tags[:_MOST_CHARTS]


def _within_budget(runs: Sequence[JobReport]) -> list[JobReport]:
    room, chosen = _MOST_BYTES, list(runs[:1])
    for run in runs[1:]:
        if (size := size_of([run.log])) <= room:
            room -= size
            chosen.append(run)
    return chosen


def _read(
    run: JobReport, charts: dict[str, Chart], x_tag: str | None, *, shows_resumes: bool
) -> dict[str, Line]:
    """Return a run's line for each chart.

    With `shows_resumes`, add those and what they abandoned to the charts.
    """
    abandoned: dict[str, list[Column]] = {}
    columns = read_columns(run.log, lambda tag: tag in charts or tag == x_tag, abandoned=abandoned)
    axis = None if x_tag is None else columns.get(x_tag)
    if x_tag is not None and axis is None:
        return {}

    def x_of(steps: Sequence[int]) -> Floats:
        return (
            np.array(steps, np.float64)
            if axis is None
            else np.interp(steps, axis.steps, axis.values, np.nan, np.nan)
        )

    def line_of(column: Column, points: int) -> Line:
        x, y = x_of(column.steps), np.array(column.values, np.float64)
        return _thinned(Line(x[np.isfinite(x)], y[np.isfinite(x)]), points)

    trainings = [attempt.began_at_step for attempt in run.overview.attempts if attempt.is_training]
    resumes = sorted({step for step in trainings[1:] if step})[-_MOST_ABANDONED:]
    lines = {tag: line_of(columns[tag], _POINTS_KEPT) for tag in charts.keys() & columns.keys()}
    for tag in lines if shows_resumes else ():
        steps, end = columns[tag].steps, run.overview.end or 0
        if end / 2 <= steps[-1] <= 2 * end:  # else it is on another axis than the resumes
            charts[tag].resumes = x_of(resumes).tolist()
        charts[tag].abandoned = [line_of(it, 100) for it in abandoned.get(tag, [])[-_MOST_ABANDONED:]]
    return {tag: line for tag, line in lines.items() if len(line.x)}


def _thinned(line: Line, points: int) -> Line:
    """Keep each bucket's lowest and highest point, the two ends, and the first value that is not finite."""
    if len(line.x) <= points:
        return line
    size = -(-len(line.x) // max(1, points // 2))
    low, high = line.band or (line.y, line.y)
    padding, starts = -len(line.x) % size, np.arange(0, len(line.x), size)

    def first_best(scores: Floats) -> NDArray[np.intp]:
        padded = np.pad(
            np.nan_to_num(scores, nan=-np.inf, posinf=-np.inf), (0, padding), constant_values=-np.inf
        )
        places: NDArray[np.intp] = starts + padded.reshape(-1, size).argmax(axis=1)
        return places

    not_finite = np.flatnonzero(~np.isfinite(line.y))[:1]
    kept = np.unique(np.concatenate([[0, len(line.x) - 1], first_best(-low), first_best(high), not_finite]))
    return Line(line.x[kept], line.y[kept], line.colour, line.band and (low[kept], high[kept]))


def _mean_with_band(lines: list[Line]) -> Line:
    """Return the mean of some lines, with a band from the lowest to the highest.

    Each counts where it exists.
    """
    x = np.unique(np.concatenate([line.x for line in lines]))
    if len(x) > 4 * _POINTS_KEPT:  # keep each line's extremes among the places that are compared
        x = np.unique(np.concatenate([_thinned(line, 4 * _POINTS_KEPT // len(lines)).x for line in lines]))
    rows = np.array([np.interp(x, line.x, line.y, np.nan, np.nan) for line in lines])
    rows[~np.isfinite(rows)] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # where no line is finite
        return Line(x, np.nanmean(rows, axis=0), band=(np.nanmin(rows, axis=0), np.nanmax(rows, axis=0)))
