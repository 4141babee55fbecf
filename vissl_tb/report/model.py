"""Arranges experiments for the report and the tab: the winner, each job's timeline, and what is left out."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vissl_tb.analysis.experiments import (
    Experiment,
    differing_keys,
    hparam_text,
    split_metric,
    tags_in_metric,
)
from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.runs import matches
from vissl_tb.analysis.story import (
    TIME_TITLES,
    AttemptStory,
    attempt_stories,
    cause_of,
    headline_of,
    next_step,
    section_shares,
)
from vissl_tb.analysis.sweep import Group, Query, curve_names
from vissl_tb.analysis.tables import TableColumn, columns_of_rows, experiment_row, group_columns
from vissl_tb.common.text import counted, duration, short_hash, utc
from vissl_tb.log.format.entries import is_built_in, is_loss
from vissl_tb.log.read.attempts import numbers_of

# The log knows how much of each kind an attempt had, but not when. So they are drawn in this order.
_ORDER = ("startup", "useful", "checkpoint", "redone", "stalled")
_MOST_ON_A_BAR, _MOST_MARKS = 40, 20
_MOST_DEFAULT_METRICS = 3
_VALIDATION = re.compile(r"(^|[/_.-])(val|valid|validation|eval|dev)([/_.-]|$)", re.IGNORECASE)
_STATISTIC_TITLES = {"min": "lowest", "max": "highest", "last": "last"}
_MOST_ROWS, _MOST_CARDS, _MOST_HPARAMS = 1500, 60, 8
_MOST_ATTEMPTS, _MOST_ALERTS = 8, 4  # in one card, and in one attempt
_ROOM_FOR_DETAILS = 400_000  # characters of stacks and tracebacks in the whole page
_PLACE = re.compile(r"\b(ranks?|step|on|at step) [\w.-]*\d[\w.-]*(, \d+)*")  # where an error struck


class Segment(NamedTuple):
    kind: str
    percent: float  # of its attempt's bar
    title: str


class Bar(NamedTuple):
    left: float
    width: float
    segments: list[Segment]


class Mark(NamedTuple):
    left: float
    title: str


class JobTimeline(NamedTuple):
    bars: list[Bar]
    marks: list[Mark]
    began: str
    ended: str


def timeline_of(job: Job) -> JobTimeline | None:
    """Return the timeline of a job's latest attempts, or None if its log does not tell."""
    attempts = job.run.overview.attempts
    rows = list(zip(numbers_of(attempts), attempts, job.run.time_account.by_attempt, strict=True))[
        -_MOST_ON_A_BAR:
    ]
    rows = [row for row in rows if 0 < row[2].allocated < math.inf]
    if not rows or job.run.time_account.goodput is None:
        return None
    first = min(attempt.startup_began_at or attempt.started for _, attempt, _ in rows)
    last = max(attempt.last_write for _, attempt, _ in rows)

    def percent(seconds: float) -> float:
        return round(100 * seconds / (last - first), 2)

    bars = []
    for numbers, attempt, seconds in rows:
        parts = [(kind, getattr(seconds, kind)) for kind in _ORDER if getattr(seconds, kind) > 0]
        segments = [
            Segment(
                kind,
                round(100 * part / seconds.allocated, 2),
                f"Attempt {numbers[0]}, {TIME_TITLES[kind].lower()}: {duration(part)}",
            )
            for kind, part in parts
        ]
        began = attempt.startup_began_at or attempt.started
        bars.append(Bar(percent(began - first), percent(attempt.last_write - began), segments))
    marks = [
        Mark(min(100.0, percent(alert.wall_time - first)), f"{alert.kind}: {alert.message[:200]}")
        for alert in job.run.overview.alerts[-_MOST_MARKS:]
        if alert.wall_time >= first
    ]
    return JobTimeline(bars, marks, clock_text(first), clock_text(last))


def clock_text(wall_time: float) -> str:
    return (utc(wall_time) or "").replace("T", " ").replace("Z", " UTC")


class Winner(NamedTuple):
    name: str
    result: str
    remarks: list[str]  # sentences on how far to trust it
    title: str = "Best"  # or "Lowest" or "Highest", if `--sort` has asked for an order of its own


def with_default_metrics(query: Query, experiments: Sequence[Experiment], patterns: Sequence[str]) -> Query:
    """Fill in the metrics and the order that were not asked for. The best validation loss comes first."""
    names = [
        it for it in curve_names(experiments) if (matches(it, patterns) if patterns else not is_built_in(it))
    ]
    names.sort(key=lambda name: (not is_loss(name), not _VALIDATION.search(name)))
    metrics = list(query.metrics)
    for metric in (f"{name}:min" if is_loss(name) else name for name in names if not query.metrics):
        if len(metrics) == _MOST_DEFAULT_METRICS:
            break
        tells_apart = len({found.value for it in experiments if (found := it.metric(metric))}) > 1
        metrics += [metric] if tells_apart or len(experiments) == 1 or not metrics else []
    candidates = metrics if query.metrics else metrics[:1]
    sort = query.sort or next(filter(None, (_deciding_metric(it, experiments) for it in candidates)), None)
    metrics += [sort] if sort and not query.sort and sort not in metrics else []
    return replace(query, metrics=metrics, sort=sort)


def _deciding_metric(metric: str, experiments: Sequence[Experiment]) -> str | None:
    """Return the metric that picks the best run for this one, or None if its better end is not known.

    For `test/acc@val/loss:min` that is `val/loss:min`, which picks the run as it picks the step.
    """
    parts = (tags_in_metric(metric, it.curve_named) for it in experiments)
    shown, chooser, statistic = next(filter(None, parts), ("", "", "last"))
    if statistic != "last":
        return f"{chooser}:{statistic}"
    return metric if is_loss(shown) else None


def metric_title(metric: str) -> str:
    """Put a metric into words, as `val/loss, lowest`."""
    tags, statistic = split_metric(metric)
    return f"{tags}, {_STATISTIC_TITLES[statistic]}"


def telling_hparams(experiments: Sequence[Experiment], query: Query) -> list[str]:
    """List the hyperparameters that differ: those that were asked for first, and mere names last."""
    asked = " ".join([*query.group_by, *query.across, *query.where, query.sort or ""])
    telling = differing_keys((it.hparams for it in experiments), ignoring_names=True)

    def rank(key: str) -> tuple[bool, bool, bool, int]:
        values = [it.hparams.get(key) for it in experiments]
        count = len(set(map(hparam_text, values)))
        is_a_name = count == len(values) and all(isinstance(value, str) for value in values)
        return key not in re.split(r"[\s<>=!]+", asked), key not in telling, is_a_name, -count

    return sorted(differing_keys(it.hparams for it in experiments), key=rank)


def winner_of(ranked: Sequence[Experiment], query: Query) -> Winner | None:
    """Return the first run or group, if they are sorted by a metric."""
    metric = query.sorting_metric
    if metric is None or len(ranked) < 2:
        return None
    winner = _best_group(query.groups(ranked), metric) if query.is_grouped else _best_run(ranked, metric)
    if winner is not None and (lacking := sum(it.metric(metric) is None for it in ranked)):
        winner.remarks.append(f"There is no such value for {counted(lacking, 'run')}.")
    if winner is not None and (going := sum(it.state in ("running", "queued", "signalled") for it in ranked)):
        winner.remarks.append(f"The order may change, with {counted(going, 'run')} still to finish.")
    is_reversed = (query.sort or "").startswith("-")
    if winner is not None and (is_reversed or _deciding_metric(metric, ranked) != metric):
        return winner._replace(title="Highest" if query.descends else "Lowest")
    return winner


def _best_run(ranked: Sequence[Experiment], metric: str) -> Winner | None:
    first, second = ranked[:2]
    if (best := first.metric(metric)) is None:
        return None
    remarks = [f"Next is {second.name}, with {it.value:.4g}." for it in [second.metric(metric)] if it]
    if (last := first.metric(split_metric(metric)[0])) is not None and last.step != best.step:
        remarks.append(f"Its last value is {last.value:.4g}, at step {last.step}.")
    if first.state != "finished":
        remarks.append(f"Its state is {first.state}.")
    remarks.append("This compares single runs. --across seed compares means.")
    return Winner(first.name, f"{metric_title(metric)}: {best.value:.4g} at step {best.step}", remarks)


def _best_group(groups: Sequence[Group], metric: str) -> Winner | None:
    mean, std, n = groups[0].spread(metric)
    if mean is None:
        return None
    remarks = [f"Its mean leaves out {groups[0].left_out}."] if groups[0].left_out else []
    for second in groups[1:2]:
        if (other := second.spread(metric)).mean is not None:
            is_close = abs(other.mean - mean) < max(std or 0, other.std or 0)
            remarks.append(
                f"Next is {second.name}, with "
                f"{other.mean:.4g}{', less than a standard deviation away' * is_close}."
            )
    spread = "" if std is None else f" ± {std:.2g}"
    return Winner(
        groups[0].name,
        f"{metric_title(metric)}: {mean:.4g}{spread}, the mean of {counted(n, 'run')}",
        remarks,
    )


class Table(NamedTuple):
    """Each row has a name, which is its first cell, and its experiment unless it is a group's."""

    titles: list[str]
    rows: list[tuple[str, Experiment | None, tuple[str, ...]]]


@dataclass
class Card:
    """All that is shown of one job."""

    name: str
    job: Job
    headline: str
    cause: str
    advice: str
    timeline: JobTimeline | None
    times: list[tuple[str, str, str]]  # each kind of time, with its title and its length
    sections: list[tuple[str, str]]
    attempts: list[AttemptStory]
    attempts_left_out: int


@dataclass
class Overview:
    """The part of the page that needs no curves."""

    experiments: Sequence[Experiment]
    states: dict[str, int]
    gpu_hours: float | None
    goodput: float | None
    restarts: int
    table: Table
    groups: Table | None
    cards: dict[str, Card]  # by name
    left_out: list[str] = field(default_factory=list)  # sentences

    @property
    def attention_count(self) -> int:
        return sum(it.needs_attention for it in self.experiments)

    @property
    def troubles(self) -> list[list[Card]]:
        """Return the cards of the jobs that need attention, with those of one cause together."""
        by_cause: dict[tuple[str, str], list[Card]] = {}
        for card in (it for it in self.cards.values() if it.job.needs_attention):
            by_cause.setdefault((card.job.state, _PLACE.sub("", card.cause)), []).append(card)
        return list(by_cause.values())


def anchor_of(name: str) -> str:
    """Return a part of an element's id that stays the same from one refresh of the tab to the next."""
    return short_hash(name)


def overview_of(experiments: Sequence[Experiment], query: Query) -> Overview:
    """Arrange experiments, which keep their order. The query's metrics become columns of the table."""
    hparams, listed = telling_hparams(experiments, query), experiments[:_MOST_ROWS]
    columns = columns_of_rows(
        list(map(experiment_row, listed)), query.metrics, hparams[:_MOST_HPARAMS], with_steps=True
    )
    groups = query.groups(experiments) if query.is_grouped else []
    names = TableColumn("Group", [group.name for group in groups], 0)
    figures = group_columns(groups, query.metrics)[len(groups[0].values) :] if groups else []
    jobs = [(it.name if job is it.job else job.name, job) for it in experiments for job in it.all_jobs]
    urgent = {name for name, _ in sorted(jobs, key=lambda it: not it[1].needs_attention)[:_MOST_CARDS]}
    timed = [it.time_account for it in experiments if it.time_account.goodput is not None]
    allocated = sum(account.seconds.allocated for account in timed)
    overview = Overview(
        experiments,
        Counter(it.state for it in sorted(experiments, key=lambda it: (not it.needs_attention, it.state))),
        sum(account.gpu_hours or 0 for account in timed) or None,
        sum(account.seconds.useful for account in timed) / allocated if allocated else None,
        sum(it.time_account.restarts for it in experiments),
        _table(columns, query.metrics, listed),
        _table([names, *figures], query.metrics, [None] * len(groups)) if groups else None,
        _cards([(name, job) for name, job in jobs if name in urgent]),
    )
    if len(experiments) > _MOST_ROWS:
        overview.left_out.append(
            f"The table lacks {counted(len(experiments) - _MOST_ROWS, 'run')}. vissl-tb runs has all."
        )
    if len(hparams) > _MOST_HPARAMS:
        overview.left_out.append(
            f"The table lacks {counted(len(hparams) - _MOST_HPARAMS, 'more hyperparameter')} that differ."
        )
    if len(jobs) > _MOST_CARDS:
        overview.left_out.append(f"Only {_MOST_CARDS} jobs have a timeline. vissl-tb why tells of any job.")
    return overview


def _table(
    columns: list[TableColumn], metrics: Sequence[str], experiments: Sequence[Experiment | None]
) -> Table:
    """Put the metrics right after the names, so that a phone shows the first one."""
    name, *others = columns
    others.sort(
        key=lambda column: (
            column.title not in metrics[:1],
            column.title != "State",
            column.title not in metrics,
        )
    )
    titles = [name.title, *(metric_title(it.title) if it.title in metrics else it.title for it in others)]
    cells = zip(*(column.cells for column in others), strict=True)
    return Table(titles, list(zip(name.cells, experiments, cells, strict=True)))


def _cards(jobs: Sequence[tuple[str, Job]]) -> dict[str, Card]:
    cards, room = {}, _ROOM_FOR_DETAILS
    for job_name, job in jobs:
        stories = list(attempt_stories(job))
        shown = stories[-_MOST_ATTEMPTS:]
        for place, story in reversed(list(enumerate(shown))):
            alerts = [
                replace(it, details=it.details if room > 0 else "") for it in story.alerts[-_MOST_ALERTS:]
            ]
            room -= sum(len(alert.details) for alert in alerts)
            shown[place] = story._replace(alerts=alerts)
        if len(shown) < len(stories):  # the first one shown must have the facts that earlier ones gave
            facts = {
                name.removesuffix(" changed to"): text
                for it in stories[: 1 - _MOST_ATTEMPTS]
                for name, text in it.facts
            }
            shown[0] = shown[0]._replace(facts=list(facts.items()))
        cards[job_name] = _card(job_name, job, shown, len(stories) - len(shown))
    return cards


def _card(name: str, job: Job, attempts: list[AttemptStory], attempts_left_out: int) -> Card:
    seconds, titles = vars(job.run.time_account.seconds), {**TIME_TITLES, "queued": "Between attempts"}
    # The page may be served to others, so it holds nothing from outside the log folders.
    causes = [cause_of(job, reads_stderr=False).text, job.no_progress.message if job.no_progress else ""]
    return Card(
        name,
        job,
        headline_of(job),
        "; ".join(filter(None, causes)),
        next_step(job),
        timeline_of(job),
        [(kind, title, duration(seconds[kind])) for kind, title in titles.items() if seconds[kind] >= 0.05],
        [(section, f"{fraction:.0%}") for section, _, fraction in section_shares(job.run.time_account)],
        attempts,
        attempts_left_out,
    )
