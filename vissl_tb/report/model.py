"""Arranges jobs for the report and the tab: what comes first, and what is left out to keep the page small."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vissl_tb.analysis.advice import cause_of, next_step, verdict_of
from vissl_tb.analysis.job_story import TIME_TITLES, AttemptStory, attempt_stories, section_shares
from vissl_tb.analysis.job_table import TableColumn, job_columns
from vissl_tb.analysis.jobs import JobReport
from vissl_tb.analysis.states import NEEDS_ATTENTION
from vissl_tb.analysis.sweep import differing_hparams
from vissl_tb.common.text import counted, duration
from vissl_tb.report.timeline import JobTimeline, timeline_of

_MOST_ROWS, _MOST_CARDS, _MOST_HPARAMS = 1500, 60, 8
_MOST_ATTEMPTS, _MOST_ALERTS = 8, 4  # in one card, and in one attempt
_ROOM_FOR_DETAILS = 400_000  # characters of stacks and tracebacks in the whole page
_STATE_ORDER = (*NEEDS_ATTENTION[::-1], "running", "queued")


class Row(NamedTuple):
    """One job's line in the table. `card` is the number of its card, if it has one."""

    job: JobReport
    cells: list[str]
    card: int | None


@dataclass
class Card:
    """All that is shown of one job."""

    job: JobReport
    verdict: str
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

    jobs: list[JobReport]  # those that need attention first
    states: list[tuple[str, int]]
    gpu_hours: float | None
    goodput: float | None
    restarts: int
    titles: list[str]
    rows: list[Row]
    cards: list[Card]
    left_out: list[str] = field(default_factory=list)  # sentences

    @property
    def attention_count(self) -> int:
        return sum(job.needs_attention for job in self.jobs)

    @property
    def troubles(self) -> list[list[tuple[int, Card]]]:
        """Return the numbered cards of the jobs that need attention, with those of one cause together."""
        by_cause: dict[tuple[str, str], list[tuple[int, Card]]] = {}
        for number, card in enumerate(self.cards[: self.attention_count]):
            # Without its numbers, the same error reads alike on every rank and host.
            by_cause.setdefault((card.job.state, re.sub(r"\d+", "", card.cause)), []).append((number, card))
        return list(by_cause.values())


def overview_of(reports: Sequence[JobReport], metrics: Sequence[str] = ()) -> Overview:
    """Arrange the jobs among these reports. `metrics` become columns of the table."""
    jobs = sorted(
        (job for job in reports if job.owner is None),
        key=lambda job: (not job.needs_attention, _rank_of(job.state)),
    )
    states = sorted(Counter(job.state for job in jobs).items(), key=lambda item: _rank_of(item[0]))
    hparams, listed = differing_hparams(jobs), jobs[:_MOST_ROWS]
    columns: list[TableColumn] = job_columns(listed, metrics, hparams[:_MOST_HPARAMS]) if jobs else []
    rows = [
        Row(job, [column.cells[at] for column in columns], at if at < _MOST_CARDS else None)
        for at, job in enumerate(listed)
    ]
    timed = [job.history for job in jobs if job.history.goodput is not None]
    allocated = sum(history.seconds.allocated for history in timed)
    overview = Overview(
        jobs,
        states,
        sum(history.gpu_hours or 0 for history in timed) or None,
        sum(history.seconds.useful for history in timed) / allocated if allocated else None,
        sum(job.history.restarts for job in jobs),
        [column.title for column in columns],
        rows,
        _cards(jobs[:_MOST_CARDS]),
    )
    if len(jobs) > _MOST_ROWS:
        overview.left_out.append(
            f"The table lacks {counted(len(jobs) - _MOST_ROWS, 'job')}. `vissl-tb runs` has all."
        )
    if len(hparams) > _MOST_HPARAMS:
        overview.left_out.append(
            f"The table lacks {counted(len(hparams) - _MOST_HPARAMS, 'more hyperparameter')} that differ."
        )
    if len(jobs) > _MOST_CARDS:
        overview.left_out.append(
            f"Only the first {_MOST_CARDS} jobs have a timeline. `vissl-tb why` tells of any job."
        )
    return overview


def _rank_of(state: str) -> int:
    return _STATE_ORDER.index(state) if state in _STATE_ORDER else len(_STATE_ORDER)


def _cards(jobs: Sequence[JobReport]) -> list[Card]:
    cards, room = [], _ROOM_FOR_DETAILS
    for job in jobs:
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
        cards.append(_card(job, shown, len(stories) - len(shown)))
    return cards


def _card(job: JobReport, attempts: list[AttemptStory], attempts_left_out: int) -> Card:
    seconds, titles = vars(job.history.seconds), {**TIME_TITLES, "queued": "Between attempts"}
    # The page may be served to others, so it holds nothing from outside the log folders.
    causes = [cause_of(job, reads_stderr=False).text, job.no_progress.message if job.no_progress else ""]
    return Card(
        job,
        verdict_of(job),
        "; ".join(filter(None, causes)),
        next_step(job),
        timeline_of(job),
        [(kind, title, duration(seconds[kind])) for kind, title in titles.items() if seconds[kind] >= 0.05],
        [(name, f"{fraction:.0%}") for name, _, fraction in section_shares(job.history)],
        attempts,
        attempts_left_out,
    )
