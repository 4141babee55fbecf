"""Lays a job's attempts and alerts out along the wall clock, as percentages of a bar's width."""

import math
from typing import NamedTuple

from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.story import TIME_TITLES
from vissl_tb.common.text import duration, utc
from vissl_tb.log.read.attempts import numbers_of

# The log knows how much of each kind an attempt had, but not when. So they are drawn in this order.
_ORDER = ("startup", "useful", "checkpoint", "redone", "stalled")
_MOST_ON_A_BAR, _MOST_MARKS = 40, 20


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
