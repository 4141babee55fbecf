"""What ranks report, and what a watch on rank 0 is given to judge that."""

import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import name_ranks, printable
from vissl_tb.config.options import Options
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.write.event_log import EventLog
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.protocol import RankState

LONGEST_DETAILS = 12_000
_MOST_NAMED = 256


@dataclass
class RankReport:
    """Of a `failure` or a `non_finite` metric, or an answer about the `stack` or the `system`."""

    kind: str
    step: int | None = None
    question: int = 0
    summary: str = ""
    details: str = ""
    numbers: dict[str, float] = field(default_factory=dict)


@dataclass
class RankQuery:
    """One question to all ranks, which is over when they have answered or their time is up."""

    number: int
    expected: set[int]
    deadline: float
    answers: dict[int, RankReport] = field(default_factory=dict)


class HealthContext:
    """Rank 0's means of asking the ranks and of raising alerts."""

    def __init__(
        self,
        options: Options,
        status: TrainingStatus,
        log: EventLog,
        ranks: Collector | None,
        rank: int,
        reporter: WarningReporter,
    ) -> None:
        self.options, self.status, self.log, self.rank, self.reporter = options, status, log, rank, reporter
        self.question = (0, "")
        self.on_question: Callable[[], None] = lambda: None
        self.quiet_sec = self.longest_gap_sec = self.stalled_sec = 0.0
        self.is_stalled = False
        self.answer_sec = 0.0 if ranks is None else min(ranks.answer_sec, max(1.0, options.timeout_sec / 2))
        self._ranks = ranks
        self._call: RankQuery | None = None

    def ask(self, kind: str) -> RankQuery:
        """It replaces any other question, so those of one kind share a roll call while it lasts."""
        if self._call is None or self.question[1] != kind or self.is_over(self._call):
            self.question = (self.question[0] + 1, kind)
            self._call = RankQuery(
                self.question[0], self._open_ranks(), time.monotonic() + self.answer_sec + 0.3
            )
            if self._ranks is not None:
                self._ranks.question = self.question
            self.on_question()
        return self._call

    @property
    def is_asking(self) -> bool:
        return self._call is not None and not self.is_over(self._call)

    def take_answer(self, rank: int, report: RankReport) -> None:
        if self._call is not None and report.question == self._call.number:
            self._call.answers[rank] = report

    def silent(self, call: RankQuery) -> set[int]:
        return (call.expected & self._open_ranks()) - call.answers.keys()

    def closed_ranks(self) -> set[int]:
        """Those that have left with no error."""
        return set(() if self._ranks is None else self._ranks.ranks_in(RankState.CLOSED)) - {self.rank}

    def is_over(self, call: RankQuery) -> bool:
        return time.monotonic() > call.deadline or not self.silent(call)

    def name(self, ranks: Iterable[int]) -> str:
        ranks = sorted(ranks)
        hosts = self._hosts(ranks)
        more = f" and {len(hosts) - 4} more" if len(hosts) > 4 else ""
        return f"{name_ranks(ranks)} on {', '.join(hosts[:4])}{more}" if hosts else name_ranks(ranks)

    def alert(
        self, kind: str, step: int | None, ranks: Iterable[int], message: str, details: str = ""
    ) -> None:
        named = sorted(ranks)[:_MOST_NAMED]
        self.reporter.warn((kind, step, message), printable(message))
        self.log.put_note(
            AlertNote(kind, step, named, self._hosts(named), message, details[:LONGEST_DETAILS])
        )

    def _open_ranks(self) -> set[int]:
        return {self.rank, *(() if self._ranks is None else self._ranks.ranks_in(RankState.OPEN))}

    def _hosts(self, ranks: Iterable[int]) -> list[str]:
        known = {**({} if self._ranks is None else self._ranks.hosts), self.rank: socket.gethostname()}
        return list(dict.fromkeys(known[rank] for rank in ranks if rank in known))


class HealthCheck:
    """Looks out for one kind of trouble, on rank 0 and off the training thread."""

    def __init__(self, context: HealthContext) -> None:
        self.context = context

    def on_report(self, rank: int, report: RankReport) -> None:
        pass

    def on_tick(self) -> None:
        pass

    def is_busy(self) -> bool:
        """Whether closing should wait for it."""
        return False

    def on_close(self) -> None:
        pass
