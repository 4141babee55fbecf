"""The alert `failure`."""

import re
import traceback
from typing import NamedTuple

from vissl_tb.health.context import LONGEST_DETAILS, Desk, Report, RollCall, Watch

# What a rank raises when another one is gone.
_OF_A_PEER = re.compile(r"^Dist\w*Error|gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)


def failure_report(error: BaseException, step: int | None) -> Report:
    summary = " ".join(f"{type(error).__name__}: {_text_of(error)}".split()).removesuffix(":")
    details = "".join(traceback.format_exception(error))[-LONGEST_DETAILS:]
    return Report("failure", step, summary=summary[:500], details=details)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class _Victim(NamedTuple):
    """A rank that failed for want of another."""

    rank: int
    report: Report
    call: RollCall
    gone_before: set[int]


class Failures(Watch):
    """A rank reports before it exits, so the first report is the cause, unless it misses a peer."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._victim: _Victim | None = None
        self._has_alerted = False

    def on_report(self, rank: int, report: Report) -> None:
        if report.kind != "failure" or self._has_alerted:
            return
        if not _OF_A_PEER.search(report.summary):
            self._blame(rank, report)
        elif self._victim is None:
            self._victim = _Victim(rank, report, self.desk.ask("stack"), self.desk.closed_ranks())

    def on_tick(self) -> None:
        if self._victim is not None and self.desk.is_over(self._victim.call):
            self.on_close()

    def is_busy(self) -> bool:
        return self._victim is not None

    def on_close(self) -> None:
        if self._victim is None:
            return
        desk, (rank, report, call, gone_before) = self.desk, self._victim
        silent = desk.silent(call) - {rank, desk.rank}
        if not (culprits := silent or gone_before):
            self._blame(rank, report)
            return
        self._victim, self._has_alerted = None, True
        what = "went silent, as when killed" if silent else "left the job early"
        message = f"{desk.name(culprits)} {what}; then rank {rank} raised {report.summary}"
        desk.alert("failure", report.step, culprits, message, report.details)

    def _blame(self, rank: int, report: Report) -> None:
        self._victim, self._has_alerted = None, True
        message = f"{self.desk.name([rank])} raised {report.summary}"
        self.desk.alert("failure", report.step, [rank], message, report.details)
