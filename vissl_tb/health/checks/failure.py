"""The alert `failure`."""

import re
import traceback
from typing import NamedTuple

from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport

# What a rank raises when another one is gone.
_OF_A_PEER = re.compile(r"^Dist\w*Error|gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)


def failure_report(error: BaseException, step: int | None) -> RankReport:
    summary = " ".join(f"{type(error).__name__}: {_text_of(error)}".split()).removesuffix(":")
    details = "".join(traceback.format_exception(error))[-LONGEST_DETAILS:]
    return RankReport("failure", step, summary=summary[:500], details=details)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class _Victim(NamedTuple):
    """A rank that failed for want of another."""

    rank: int
    report: RankReport
    call: RankQuery
    gone_before: set[int]


class FailureCheck(HealthCheck):
    """A rank reports before it exits, so the first report is the cause, unless it misses a peer."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._victim: _Victim | None = None
        self._has_alerted = False

    def on_report(self, rank: int, report: RankReport) -> None:
        if report.kind != "failure" or self._has_alerted:
            return
        if not _OF_A_PEER.search(report.summary):
            self._blame(rank, report)
        elif self._victim is None:
            self._victim = _Victim(rank, report, self.context.ask("stack"), self.context.closed_ranks())

    def on_tick(self) -> None:
        if self._victim is not None and self.context.is_over(self._victim.call):
            self.on_close()

    def is_busy(self) -> bool:
        return self._victim is not None

    def on_close(self) -> None:
        if self._victim is None:
            return
        context, (rank, report, call, gone_before) = self.context, self._victim
        silent = context.silent(call) - {rank, context.rank}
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
