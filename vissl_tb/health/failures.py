"""The alert `failure`."""

import re
import traceback

from vissl_tb.health.watch import LONGEST_DETAILS, Desk, Report, RollCall, Watch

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


class Failures(Watch):
    """A rank reports before it exits, so the first report is the cause, unless that rank was killed."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._victim: tuple[int, Report, RollCall] | None = None
        self._has_alerted = False

    def on_report(self, rank: int, report: Report) -> None:
        if report.kind != "failure" or self._has_alerted:
            return
        if not _OF_A_PEER.search(report.summary):
            self._blame(rank, report)
        elif self._victim is None:
            self._victim = rank, report, self.desk.ask("stack")

    def on_tick(self) -> None:
        if self._victim is not None and self.desk.is_over(self._victim[2]):
            self.on_close()

    def is_busy(self) -> bool:
        return self._victim is not None

    def on_close(self) -> None:
        if self._victim is None:
            return
        desk, (rank, report, call) = self.desk, self._victim
        if not (silent := desk.silent(call) - {rank, desk.rank}):
            self._blame(rank, report)
            return
        self._victim, self._has_alerted = None, True
        message = f"{desk.name(silent)} went silent, as when killed; then rank {rank} raised {report.summary}"
        desk.alert("failure", report.step, silent, message, report.details)

    def _blame(self, rank: int, report: Report) -> None:
        self._victim, self._has_alerted = None, True
        message = f"{self.desk.name([rank])} raised {report.summary}"
        self.desk.alert("failure", report.step, [rank], message, report.details)
