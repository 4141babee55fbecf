"""The alert `failure`: an exception has ended the job. It names the rank that was the cause."""

import re
import signal
import socket
import traceback
from contextlib import suppress
from typing import NamedTuple

from vissl_tb.cluster.ranks import own_rank
from vissl_tb.common.processes import process_status
from vissl_tb.common.reporting import InputError
from vissl_tb.common.secrets import masked
from vissl_tb.health.checks.stall import is_in_a_collective
from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport
from vissl_tb.log.format.notes import AlertNote, SharedFailureNote

# What a rank raises when another one is gone.
_PEER_IS_GONE = re.compile(r"^Dist\w*Error|gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)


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
