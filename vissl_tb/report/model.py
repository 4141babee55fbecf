"""Arranges experiments for the report and the tab, and says what is left out to keep the page small."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vissl_tb.analysis.experiments import Experiment
from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.story import (
    TIME_TITLES,
    AttemptStory,
    attempt_stories,
    cause_of,
    headline_of,
    next_step,
    section_shares,
)
from vissl_tb.analysis.sweep import Query
from vissl_tb.analysis.tables import TableColumn, columns_of_rows, experiment_row, group_columns
from vissl_tb.common.text import counted, duration, short_hash
from vissl_tb.report.ranking import metric_title, telling_hparams
from vissl_tb.report.timeline import JobTimeline, timeline_of

_MOST_ROWS, _MOST_CARDS, _MOST_HPARAMS = 1500, 60, 8
_MOST_ATTEMPTS, _MOST_ALERTS = 8, 4  # in one card, and in one attempt
_ROOM_FOR_DETAILS = 400_000  # characters of stacks and tracebacks in the whole page
_PLACE = re.compile(r"\b(ranks?|step|on|at step) [\w.-]*\d[\w.-]*(, \d+)*")  # where an error struck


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
