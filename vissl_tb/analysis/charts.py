"""Describes charts: their lines, bands, labels, axes and marks.

The terminal, the figure and the report draw them.
The numbers are those of `export`. Thinning comes last, and keeps spikes.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vissl_tb.analysis.curves import CurveReaders, curves_of, group_curve, smoothed, tags_behind
from vissl_tb.analysis.experiments import Experiment
from vissl_tb.analysis.runs import check_patterns, matches
from vissl_tb.analysis.sweep import Group, Query, curve_names
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import counted, printable, what_there_is
from vissl_tb.log.format.entries import Column

Floats = NDArray[np.float64]
_LOG_SCALE_RATIO = 300
_SPIKE_SPANS = 4  # a value this many times the usual range away from it would flatten the rest
_MOST_ABANDONED = 20
_LONGEST_LABEL = 60


class UsualRange(NamedTuple):
    """Where the finite values of a line lie, apart from the 2% at either end."""

    low: float
    high: float
    positive_low: float  # the tenth percentile, or 0 if a log axis would hide more than a stray 0

    @classmethod
    def of(cls, values: Floats) -> "UsualRange | None":
        ordered = np.sort(values[np.isfinite(values)])
        if not (count := len(ordered)):
            return None
        stray = -(-count // 50) if count >= 10 else 0
        is_positive = ordered[0] >= 0 and ordered[stray] > 0
        return cls(
            ordered[stray], ordered[-1 - stray], ordered[max(stray, count // 10)] if is_positive else 0.0
        )


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def fraction(self, values: Any) -> Floats:
        """Return where values lie, from 0 to 1.

        One beyond an end lies on it, and one that is not finite is NaN.
        """
        scale: Any = np.log10 if self.is_log else np.asarray
        inside = np.where(np.isfinite(values), np.clip(values, self.low, self.high), np.nan)
        fractions: Floats = (scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return fractions


def x_axis(title: str, values: Floats) -> Axis:
    low, high = _widened(values.min(), values.max())
    return Axis(title, low, high, _linear_ticks(low, high, is_whole=bool((values % 1 == 0).all())))


def y_axis(title: str, values: Floats, ranges: Sequence[UsualRange]) -> Axis:
    """Return an axis on which the lines can be read.

    Spikes, and a 0 on a log axis, may lie beyond its ends.
    """
    values = values[np.isfinite(values)]
    if not ranges:
        return Axis(title, 0.0, 1.0, {})
    low, high = min(it.low for it in ranges), max(it.high for it in ranges)
    if 0 < _LOG_SCALE_RATIO * min(it.positive_low for it in ranges) < high:
        low, high = values[values > 0].min() / 1.2, values.max() * 1.2
        decades = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        ticks = [10.0**it for it in decades[:: -(-len(decades) // 6)]]
        return Axis(f"{title} (log scale)", low, high, _labelled(ticks), is_log=True)
    reach = _SPIKE_SPANS * (high - low) or math.inf
    shown = np.append(values[(values >= low - reach) & (values <= high + reach)], [low, high])
    margin = (shown.max() - shown.min()) / 25
    low, high = _widened(shown.min() - margin, shown.max() + margin)
    return Axis(title, low, high, _linear_ticks(low, high))


def _widened(low: float, high: float) -> tuple[float, float]:
    room = 0.0 if high - low > 1e-12 * abs(high) else abs(high) / 10 or 1.0
    return float(low - room), float(high + room)


def _linear_ticks(low: float, high: float, *, is_whole: bool = False) -> dict[float, str]:
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 5))
    stride = next(it * magnitude for it in (1, 2, 5, 10) if (high - low) / (it * magnitude) <= 6.5)
    stride = max(stride, 1.0) if is_whole else stride
    return _labelled([it * stride for it in range(math.ceil(low / stride), math.floor(high / stride) + 1)])


def _labelled(ticks: list[float]) -> dict[float, str]:
    short = {tick: _short_label(tick) for tick in ticks}
    return short if len(set(short.values())) == len(ticks) else {tick: f"{tick:,.13g}" for tick in ticks}


def _short_label(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size * (10 if suffix == "k" else 1) <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}".replace("e-0", "e-")


class Mark(NamedTuple):
    """A remark on a point of a line. `y` is NaN if the point has no place on the axis."""

    x: float
    y: float
    text: str


class Line(NamedTuple):
    """A run's curve, or a group's mean with a band of one standard deviation.

    `number` is its place in the legend.
    """

    number: int
    x: Floats
    y: Floats
    band: tuple[Floats, Floats] | None = None
    marks: Sequence[Mark] = ()
    usual: UsualRange | None = None


class Chart(NamedTuple):
    """One tag's lines.

    For a single experiment it also has the resumes, and the stretches that they abandoned.
    """

    tag: str
    lines: list[Line]
    x_axis: Axis
    y_axis: Axis
    resumes: list[float]
    abandoned: list[Line]
    notes: list[str]  # sentences


class Entry(NamedTuple):
    """One line's entry in the legend. `label` is the part of `name` that tells it from the others."""

    name: str
    label: str


class Charts(NamedTuple):
    charts: list[Chart]
    legend: list[Entry]
    notes: list[str]  # sentences on what the lines are, and on what is left out


def chosen_tags(experiments: Sequence[Experiment], patterns: Sequence[str]) -> list[str]:
    """Return the curves' names that match, and raise if a pattern matches none."""
    names = curve_names(experiments)
    check_patterns(patterns, names)
    return [name for name in names if matches(name, patterns)]


@dataclass
class ChartMaker:
    """Makes charts of at most `most_lines` lines, of about `most_points` points each.

    With `follows`, it keeps the points, so that the next call reads only what is new.
    """

    query: Query
    x_tag: str | None = None
    smoothing: float = 0.0
    most_lines: int = 12
    most_points: int = 700
    follows: bool = False
    _readers: dict[frozenset[str], CurveReaders] = field(default_factory=dict)

    def charts_of(
        self,
        experiments: Sequence[Experiment],
        tags: Sequence[str],
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Charts:
        """Return a chart for each tag, with a line for each of the first experiments or groups."""
        if self.x_tag is not None and self.x_tag not in (known := curve_names(experiments)):
            raise InputError(f"no run has the tag {self.x_tag!r}{what_there_is(self.x_tag, known)}")
        groups = (
            self.query.groups(experiments)
            if self.query.is_grouped
            else [Group({}, [it]) for it in experiments]
        )
        having = [
            group for group in groups if any(it.curve_named(tag) for it in group.experiments for tag in tags)
        ]
        drawn = having[: self.most_lines]
        wanted = tags_behind(experiments, [*tags, self.x_tag or ""])
        readers = self._readers.get(wanted) or CurveReaders(wanted.__contains__, keeps=self.follows)
        self._readers = {wanted: readers}
        lines: defaultdict[str, list[Line]] = defaultdict(list)
        unplaced: defaultdict[str, Counter[str]] = defaultdict(Counter)
        curves: dict[str, Column] = {}
        for number, group in enumerate(drawn):
            on_progress(number, len(drawn))
            members = defaultdict(list)
            for experiment in group.sound if self.query.is_grouped else group.experiments:
                curves = curves_of(experiment, [*tags, self.x_tag or ""], readers)
                for tag in curves.keys() & tags:
                    x = self._x_of(curves[tag], curves)
                    unplaced[tag][experiment.name] += int(np.isnan(x).sum())
                    members[tag].append(
                        (np.array(curves[tag].steps), x, smoothed(curves[tag], self.smoothing))
                    )
            for tag, points in members.items():
                line = (
                    _mean_line(number, points) if self.query.is_grouped else _run_line(number, *points[0][1:])
                )
                lines[tag] += [thinned(line, self.most_points)] if len(line.x) else []
        alone = experiments[0] if len(experiments) == 1 and not self.query.is_grouped else None
        charts = [self._chart(tag, lines[tag], alone, curves, readers) for tag in tags if lines[tag]]
        return Charts(
            charts, self._legend(drawn), self._notes(len(drawn), len(having), len(groups), unplaced)
        )

    def _x_of(self, column: Column, curves: dict[str, Column]) -> Floats:
        if self.x_tag is None:
            return np.array(column.steps, np.float64)
        return (
            placed_on(curves[self.x_tag], column)
            if self.x_tag in curves
            else np.full(len(column.steps), np.nan)
        )

    def _chart(
        self,
        tag: str,
        lines: list[Line],
        alone: Experiment | None,
        curves: dict[str, Column],
        readers: CurveReaders,
    ) -> Chart:
        values = np.concatenate([part for line in lines for part in (line.y, *(line.band or ()))])
        y = y_axis(tag, values, [line.usual for line in lines if line.usual])
        x = x_axis(
            self.x_tag or "step", np.concatenate([[*line.x, *(it.x for it in line.marks)] for line in lines])
        )
        finite = np.concatenate([line.y[np.isfinite(line.y)] for line in lines])
        notes = (
            [f"Values up to {finite.max():.4g} are drawn at the top edge."] if (finite > y.high).any() else []
        )
        notes += (
            [f"Values down to {finite.min():.4g} are drawn at the bottom edge."]
            if (finite < y.low).any()
            else []
        )
        if alone is None or alone.curve_named(tag) != ("", tag):
            return Chart(tag, lines, x, y, [], [], notes)
        resumes = self._resumes(alone, curves[tag], self._x_of(curves[tag], curves))
        stretches = [] if self.x_tag else readers.abandoned.get(tag, [])[-_MOST_ABANDONED:]
        abandoned = [
            _run_line(0, np.array(it.steps, np.float64), smoothed(it, self.smoothing)) for it in stretches
        ]
        return Chart(
            tag, lines, x, y, resumes[-_MOST_ABANDONED:], [thinned(it, 100) for it in abandoned], notes
        )

    def _resumes(self, experiment: Experiment, column: Column, x: Floats) -> list[float]:
        """Place each resume at its start step, or at its first point if the tag counts something else."""
        found = set()
        for attempt in [it for job in experiment.jobs for it in job.main.overview.attempts if it.is_training][
            1:
        ]:
            if 0 < (at := int(np.searchsorted(column.wall_times, attempt.started))) < len(x):
                step = attempt.began_at_step or 0
                is_between = self.x_tag is None and x[at - 1] < step <= x[at]
                found.add(float(step if is_between else x[at]))
        return sorted(filter(np.isfinite, found))

    def _legend(self, groups: Sequence[Group]) -> list[Entry]:
        if not self.query.is_grouped:
            names = [group.experiments[0].name for group in groups]
            return list(map(Entry, names, labels_of(names)))
        counts = [
            f"n={len(it.sound)}" + f" of {len(it.experiments)}, {it.left_out}" * bool(it.left_out)
            for it in groups
        ]
        return [
            Entry(it.name, f"{printable(it.name)} ({count})")
            for it, count in zip(groups, counts, strict=True)
        ]

    def _notes(self, drawn: int, having: int, total: int, unplaced: dict[str, Counter[str]]) -> list[str]:
        noun = "group" if self.query.is_grouped else "run"
        notes = [
            "Each line is a group's mean, and its band is one standard deviation."
        ] * self.query.is_grouped
        notes += [f"The curves are smoothed with the weight {self.smoothing:g}."] * bool(self.smoothing)
        if drawn < having:
            notes.append(
                f"The curves show the first {drawn:,} of {counted(having, noun)}. Choose with "
                "--where or --sort."
            )
        if having < total:
            notes.append(f"There is no curve of {counted(total - having, noun)}, for lack of these tags.")
        for tag, counts in unplaced.items():
            if names := list(+counts):
                listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
                notes.append(
                    f"{tag} lacks {counted(counts.total(), 'point')} with no {self.x_tag} to be "
                    f"placed by, in {listed}."
                )
        return notes


def placed_on(axis: Column, column: Column) -> Floats:
    """Return the value that the tag `axis` had at each point of another tag, or NaN where that is not known.

    Two tags count the same steps if points that were logged side by side have steps side by side. Otherwise,
    as for a tag that counts epochs, a point takes the last value that was logged before it.
    """
    axis_steps, axis_values, steps = np.array(axis.steps), np.array(axis.values), np.array(column.steps)
    latest = np.searchsorted(np.maximum.accumulate(axis.wall_times), column.wall_times, "right") - 1
    by_step = np.searchsorted(axis_steps, steps, "right") - 1
    if np.mean(abs(by_step - latest) <= 1) > 0.5 or np.array_equal(axis_steps, steps):
        values = np.interp(steps, axis_steps, axis_values, np.nan, np.nan)
    else:
        values = np.where(latest >= 0, axis_values[latest], np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def labels_of(names: Sequence[str]) -> list[str]:
    """Shorten long names to the words in which they differ."""
    if len(names) > 1 and max(map(len, names)) > _LONGEST_LABEL // 2:
        head = re.sub(r"[^/_,-]*$", "", os.path.commonprefix(list(names)))
        tail = re.sub(r"[^/_,-]*$", "", os.path.commonprefix([name[len(head) :][::-1] for name in names]))
        middles = [name[len(head) : len(name) - len(tail)] for name in names]
        names = ["..." * bool(head) + middle + "..." * bool(tail) for middle in middles]
    short = [name if len(name) <= _LONGEST_LABEL else f"{name[:27]}...{name[-30:]}" for name in names]
    return [
        printable(it).replace("\n", " ") for it in (short if len(set(short)) == len(set(names)) else names)
    ]


def _run_line(number: int, x: Floats, y: Floats) -> Line:
    x, y = x[np.isfinite(x)], y[np.isfinite(x)]
    marks = [
        Mark(x[at], np.nan, str(y[at]).replace("nan", "NaN")) for at in np.flatnonzero(~np.isfinite(y))[:1]
    ]
    return Line(number, x, y, marks=marks, usual=UsualRange.of(y))


def _mean_line(number: int, members: Sequence[tuple[NDArray[np.int64], Floats, Floats]]) -> Line:
    """Return a group's line, with a mark wherever one of its runs ends before the others."""
    steps, mean, std, _ = group_curve([(steps, y) for steps, _, y in members])
    placed = group_curve([(steps, x) for steps, x, _ in members])
    is_placed = np.isin(steps, placed.steps)
    steps, mean, std = steps[is_placed], mean[is_placed], np.nan_to_num(std[is_placed])
    x = placed.mean[np.searchsorted(placed.steps, steps)]
    ends = np.array([own[np.isfinite(y)][-1] for own, _, y in members if np.isfinite(y).any()])
    places = np.unique(np.searchsorted(steps, ends, "right"))
    marks = [Mark(x[at], mean[at], f"n={(ends >= steps[at]).sum()}") for at in places if at < len(steps)]
    return Line(number, x, mean, (mean - std, mean + std), marks, UsualRange.of(mean))


def thinned(line: Line, points: int) -> Line:
    """Keep each bucket's lowest and highest point, the two ends, and the first value that is not finite."""
    if len(line.x) <= points:
        return line
    size = -(-len(line.x) // max(1, points // 2))
    padding, starts = -len(line.x) % size, np.arange(0, len(line.x), size)

    def first_best(scores: Floats) -> NDArray[np.intp]:
        padded = np.pad(np.where(np.isfinite(scores), scores, -np.inf), (0, padding), constant_values=-np.inf)
        places: NDArray[np.intp] = starts + padded.reshape(-1, size).argmax(axis=1)
        return places

    not_finite = np.flatnonzero(~np.isfinite(line.y))[:1]
    kept = np.unique(
        np.concatenate([[0, len(line.x) - 1], first_best(-line.y), first_best(line.y), not_finite])
    )
    return line._replace(
        x=line.x[kept], y=line.y[kept], band=line.band and (line.band[0][kept], line.band[1][kept])
    )
