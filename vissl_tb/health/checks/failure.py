"""The alert `failure`: an exception has ended the job. It names the rank that was the cause."""

import re
import traceback
from typing import NamedTuple

from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport

# What a rank raises when another one is gone.
_PEER_IS_GONE = re.compile(r"^Dist\w*Error|gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)


def failure_report(error: BaseException, step: int | None) -> RankReport:
    """Describe the exception that is ending this rank."""
    summary = " ".join(f"{type(error).__name__}: {_text_of(error)}".split()).removesuffix(":")
    details = "".join(traceback.format_exception(error))[-LONGEST_DETAILS:]
    return RankReport("failure", step, summary=summary[:500], details=details)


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


class FailureCheck(HealthCheck):
    """Blames the first rank that reports an error, because a rank reports before it exits.

    If that error is a lost connection, it blames the ranks that no longer answer, or that left early.
    """

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._victim: _Victim | None = None
        self._has_alerted = False

    def on_report(self, rank: int, report: RankReport) -> None:
        if report.kind != "failure" or self._has_alerted:
            return
        if not _PEER_IS_GONE.search(report.summary):
            self._blame(rank, report)
        elif self._victim is None:
            self._victim = _Victim(rank, report, self.context.ask("stack"), self.context.closed_ranks())

    def on_tick(self) -> None:
        if self._victim is not None and self.context.is_over(self._victim.query):
            self.on_close()

    def is_busy(self) -> bool:
        return self._victim is not None

    def on_close(self) -> None:
        if self._victim is None:
            return
        context, (rank, report, query, gone_before) = self.context, self._victim
        silent = context.silent(query) - {rank, context.rank}
        if not (culprits := silent or gone_before):
            self._blame(rank, report)
            return
        self._victim, self._has_alerted = None, True
        what = "went silent, as when killed" if silent else "left the job early"
        message = f"{context.name(culprits)} {what}; then rank {rank} raised {report.summary}"
        context.alert("failure", report.step, culprits, message, report.details)

    def _blame(self, rank: int, report: RankReport) -> None:
        self._victim, self._has_alerted = None, True
        message = f"{self.context.name([rank])} raised {report.summary}"
        self.context.alert("failure", report.step, [rank], message, report.details)
