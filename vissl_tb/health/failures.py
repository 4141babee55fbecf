"""The alerts of things that went wrong: `failure` for an exception, `non_finite` for a NaN, and `user`.

Each rank inspects its own metrics at every step, so `non_finite` can name the rank and the step.
"""

import math
import re
import signal
import socket
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from vissl_tb.cluster.ranks import own_rank
from vissl_tb.common.processes import process_status
from vissl_tb.common.records import has_arrived
from vissl_tb.common.reporting import InputError, WarningReporter
from vissl_tb.common.secrets import masked
from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport
from vissl_tb.health.stalls import is_in_a_collective
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.entries import DIVERGED_AFTER_POINTS, is_loss, overflows_routinely
from vissl_tb.log.format.notes import AlertNote, SharedFailureNote

# What a rank raises when another one is gone.
_PEER_IS_GONE = re.compile(r"^Dist\w*Error|gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_MOST_TAGS = 20
_PROMPT_SPELLS = 3  # of a loss
_PATIENCE = 2  # a rank's monitor first has to wake
_WINDOW_SEC = 600
_MOST_IN_A_WINDOW = 25


def failure_report(error: BaseException, step: int | None) -> RankReport:
    """Describe the exception that is ending this rank."""
    summary = " ".join(f"{type(error).__name__}: {masked(_text_of(error))}".split()).removesuffix(":")
    details = masked("".join(traceback.format_exception(error)))[-LONGEST_DETAILS:]
    return RankReport("failure", step, summary=summary[:500], details=details)


def own_failure_alert(error: BaseException, step: int | None) -> AlertNote:
    """Make the alert of a process that has no monitor, and so knows nothing of other ranks."""
    report, host = failure_report(error, step), socket.gethostname()
    ranks = [0]
    with suppress(InputError):
        ranks = [own_rank()]
    message = f"rank {ranks[0]} on {host} raised {report.summary}"
    return AlertNote("failure", step, ranks, [host], message, report.details, is_shared=True)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class _Victim(NamedTuple):
    """A rank whose error only says that another rank is gone, and the query that will find which."""

    rank: int
    report: RankReport
    query: RankQuery
    gone_before: set[int]
    bystanders: set[int]  # they outlived the error, or were ended by a launcher's SIGTERM


class FailureCheck(HealthCheck):
    """Blames the first rank that reports an error, because a rank reports before it exits.

    If that error came from a collective, it blames the ranks that no longer answer, that hang, or that
    left early.
    """

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._victim: _Victim | None = None
        self._has_alerted = False
        self._pids: dict[int, int] = {}
        self._victims: set[int] = set()
        self._raisers: set[int] = set()  # ranks with an error of their own

    def on_report(self, rank: int, report: RankReport) -> None:
        context = self.context
        if report.kind == "process":
            self._pids[rank] = int(report.numbers["pid"])
        elif report.kind == "failure" and _PEER_IS_GONE.search(report.summary) and context.world_size > 1:
            self._note_victim(rank, report)
        elif report.kind == "failure":
            self._raisers.add(rank)
            if not self._has_alerted:
                self._blame(rank, report)
            if len(self._raisers) == context.world_size // 2 + 1:
                context.log.put_note(SharedFailureNote())

    def on_tick(self) -> None:
        if self._victim is not None and self.context.is_over(self._victim.query):
            self.on_close()

    def is_busy(self) -> bool:
        return self._victim is not None

    def on_close(self) -> None:
        if self._victim is None:
            return
        context, (rank, report, query, gone_before, bystanders) = self.context, self._victim
        silent = context.silent(query) - {rank, context.rank}
        hung = {it: query.answers[it] for it in query.answers.keys() - self._victims}
        hung = {it: answer for it, answer in hung.items() if not is_in_a_collective(answer)}
        details = report.details
        if silent:
            culprits, what = silent - bystanders or silent, "went silent, as when killed"
        elif hung and _TIMED_OUT.search(report.summary):
            culprits, what = set(hung), "hung"
            details = f"{context.name([min(hung)])} is here:\n{hung[min(hung)].details}\n{details}"
        elif gone_before:
            culprits, what = gone_before, "left the job early"
        else:
            self._blame(rank, report)
            context.log.put_note(SharedFailureNote())  # it has only waited, so its host is not at fault
            return
        self._victim, self._has_alerted = None, True
        message = f"{context.name(culprits)} {what}; then rank {rank} raised {report.summary}"
        context.alert("failure", report.step, culprits, message, details)

    def _note_victim(self, rank: int, report: RankReport) -> None:
        context = self.context
        self._victims.add(rank)
        if self._has_alerted or self._victim is not None:
            return
        if _TIMED_OUT.search(report.summary):
            if context.is_stalled:  # that alert has named the rank, and this is only its consequence
                self._has_alerted = True
                return
            context.stalled_sec += context.quiet_sec
        self._victim = _Victim(rank, report, context.ask("stack"), context.closed_ranks(), self._bystanders())

    def _bystanders(self) -> set[int]:
        """Look at once at the ranks on this host, since a launcher will end them all within 0.1 s."""
        local = {
            rank: process_status(pid)
            for rank, pid in self._pids.items()
            if self.context.is_on_this_host(rank)
        }
        return {
            rank
            for rank, status in local.items()
            if status is not None and (not status.has_ended or status.ending_signal == signal.SIGTERM)
        }

    def _blame(self, rank: int, report: RankReport) -> None:
        self._victim, self._has_alerted = None, True
        message = f"{self.context.name([rank])} raised {report.summary}"
        self.context.alert("failure", report.step, [rank], message, report.details)


@dataclass(slots=True)
class _Spell:
    """A tag's values in a row that are not finite."""

    first_step: int
    length: int = 0
    is_reported: bool = False


class SpellFinder:
    """Follows one rank's metrics, and reports when a tag stops being finite and when it recovers.

    A loss is reported at once. So is the first spell of another tag that has been finite, unless it
    overflows routinely. All other spells must last for a few points, so that a flickering tag stays quiet.
    """

    def __init__(self, status: TrainingStatus) -> None:
        self._unchecked = status.unchecked
        self._spells: dict[str, _Spell] = {}
        self._have_been_finite: set[str] = set()
        self._reported = Counter[str]()

    def new_reports(self) -> Iterator[RankReport]:
        unchecked = self._unchecked
        while unchecked and has_arrived(unchecked[0].values) and has_arrived(unchecked[0].weight):
            step, tags, values, weight = unchecked.popleft()
            if weight[0] > 0:
                yield from self._follow(step, dict(zip(tags, values, strict=True)))

    def _follow(self, step: int, metrics: dict[str, float]) -> Iterator[RankReport]:
        begun: dict[str, float] = {}
        ended: dict[str, float] = {}
        for tag, value in metrics.items():
            if math.isfinite(value):
                self._have_been_finite.add(tag)
                if tag in self._spells and self._spells.pop(tag).is_reported:
                    ended[tag] = value
                continue
            spell = self._spells.setdefault(tag, _Spell(step))
            spell.length += 1
            if not spell.is_reported and spell.length >= self._needed_length(tag) and len(begun) < _MOST_TAGS:
                spell.is_reported, begun[tag] = True, value
                self._reported[tag] += 1
        if ended:
            yield RankReport("finite", step, numbers=ended)
        if begun:
            yield RankReport("non_finite", min(self._spells[tag].first_step for tag in begun), numbers=begun)

    def _needed_length(self, tag: str) -> float:
        if is_loss(tag):
            return 1 if self._reported[tag] < _PROMPT_SPELLS else DIVERGED_AFTER_POINTS
        if tag not in self._have_been_finite:  # such as the score of a class with no samples
            return math.inf
        return DIVERGED_AFTER_POINTS if self._reported[tag] or overflows_routinely(tag) else 1


class NonFiniteCheck(HealthCheck):
    """Collects the ranks' reports for a moment, and then blames those with the earliest step."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._ranks_in_spell: defaultdict[str, set[int]] = defaultdict(set)  # by tag
        self._known: set[str] = set()  # tags whose present spell has had its alert
        self._reports: list[tuple[int, RankReport]] = []
        self._judge_at = math.inf

    def on_report(self, rank: int, report: RankReport) -> None:
        for tag in report.numbers if report.kind == "finite" else ():
            self._ranks_in_spell[tag].discard(rank)
            if not self._ranks_in_spell[tag]:
                self.on_close()
                self._known.discard(tag)
        for tag in report.numbers if report.kind == "non_finite" else ():
            self._ranks_in_spell[tag].add(rank)
        if report.kind == "non_finite" and not self._known.issuperset(report.numbers):
            self._reports.append((rank, report))
            # Wait for the other ranks' reports, one of which may have an earlier step.
            self._judge_at = min(self._judge_at, time.monotonic() + self.context.answer_sec * _PATIENCE)

    def on_tick(self) -> None:
        if time.monotonic() >= self._judge_at:
            self.on_close()

    def on_close(self) -> None:
        reports, self._reports, self._judge_at = self._reports, [], math.inf
        if reports:
            self._known.update(tag for _, report in reports for tag in report.numbers)
            step = min(report.step or 0 for _, report in reports)
            first = {rank: report for rank, report in reports if report.step == step}
            values = {tag: value for report in first.values() for tag, value in report.numbers.items()}
            listed = ", ".join(f"{tag!r} is {value}" for tag, value in list(values.items())[:3])
            self.context.alert(
                "non_finite", step, first, f"{listed} at step {step}, from {self.context.name(first)}"
            )


class AlertLimiter:
    """Keeps a call at every step from flooding the log, or a phone."""

    def __init__(self, reporter: WarningReporter) -> None:
        self._reporter = reporter
        self._recent: dict[object, float] = {}  # when each alert was let through

    def admits(self, alert: object) -> bool:
        now = time.monotonic()
        self._recent = {key: at for key, at in self._recent.items() if now - at < _WINDOW_SEC}
        if alert in self._recent:
            return False
        if len(self._recent) >= _MOST_IN_A_WINDOW:
            message = (
                f"dropping alerts, as there were {_MOST_IN_A_WINDOW} in ten minutes; call hook.alert less"
            )
            self._reporter.warn("many alerts", message)
            return False
        self._recent[alert] = now
        return True


class UserAlerts(HealthCheck):
    """Writes each message as an alert. Each rank limits its own, and this limits those of all ranks."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._limiter = AlertLimiter(context.reporter)

    def on_report(self, rank: int, report: RankReport) -> None:
        if report.kind == "user" and self._limiter.admits((rank, report.summary)):
            self.context.alert("user", report.step, [rank], report.summary)
