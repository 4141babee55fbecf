"""What the health checks on rank 0 work with: the ranks' reports, a way to query them, and alerts."""

import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vissl_tb.cluster.ranks import collective_timeout_sec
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
_AUTO_STALL_SEC, _AUTO_STALL_GAPS = 600.0, 5


@dataclass
class RankReport:
    """What a rank tells rank 0 about its health.

    Its `kind` is `process`, `failure`, `non_finite`, `finite` or `user`. For an answer to a query it is
    `stack` or `system`.
    """

    kind: str
    step: int | None = None
    question: int = 0
    summary: str = ""
    details: str = ""
    numbers: dict[str, float] = field(default_factory=dict)


@dataclass
class RankQuery:
    """One question to all ranks. It is over when they have answered, or their time is up."""

    number: int
    expected: set[int]
    deadline: float
    answers: dict[int, RankReport] = field(default_factory=dict)


class HealthContext:
    """Lets rank 0's checks query the ranks and raise alerts.

    The monitor's thread writes its fields. The exchange's thread adds answers and may start a query, and so
    may the training thread as it closes. Checks run under the monitor's lock.
    """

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
        self.collective_timeout_sec = collective_timeout_sec()
        self.world_size = 1 if ranks is None else ranks.world_size
        # How long a living rank may take to answer a query.
        self.answer_sec = 0.0 if ranks is None else min(ranks.answer_sec, max(1.0, options.timeout_sec / 2))
        self._ranks = ranks
        self._query: RankQuery | None = None

    def ask(self, kind: str) -> RankQuery:
        """Ask all ranks for their `stack` or `system`. If that query is open already, return it."""
        if self._query is None or self.question[1] != kind or self.is_over(self._query):
            self.question = (self.question[0] + 1, kind)
            self._query = RankQuery(
                self.question[0], self._open_ranks(), time.monotonic() + self.answer_sec + 0.3
            )
            if self._ranks is not None:
                self._ranks.question = self.question
            self.on_question()
        return self._query

    @property
    def is_asking(self) -> bool:
        return self._query is not None and not self.is_over(self._query)

    def take_answer(self, rank: int, report: RankReport) -> None:
        if self._query is not None and report.question == self._query.number:
            self._query.answers[rank] = report

    def silent(self, query: RankQuery) -> set[int]:
        """Return the ranks that are still running and have not answered."""
        return (query.expected & self._open_ranks()) - query.answers.keys()

    def closed_ranks(self) -> set[int]:
        """Return the other ranks that have closed with no error."""
        return set(() if self._ranks is None else self._ranks.ranks_in(RankState.CLOSED)) - {self.rank}

    def is_on_this_host(self, rank: int) -> bool:
        return self._hosts([rank]) == [socket.gethostname()]

    @property
    def stall_limit_sec(self) -> float:
        """Return how long the job may show no sign of life, or 0 for any time."""
        if self.options.stall_after_sec is not None:
            return self.options.stall_after_sec
        # The stacks must be taken before the group's timeout ends the job. Pauses that it has survived count.
        timeout, longest = self.collective_timeout_sec, self.longest_gap_sec
        before_timeout = max(0.5 * timeout, min(1.5 * longest, 0.85 * timeout))
        return min(max(_AUTO_STALL_SEC, _AUTO_STALL_GAPS * longest), before_timeout)

    def is_over(self, query: RankQuery) -> bool:
        return time.monotonic() > query.deadline or not self.silent(query)

    def name(self, ranks: Iterable[int]) -> str:
        """Name ranks and their hosts for a message, as in `ranks 0, 2 on node0, node2`."""
        ranks = sorted(ranks)
        hosts = self._hosts(ranks)
        more = f" and {len(hosts) - 4} more" if len(hosts) > 4 else ""
        return f"{name_ranks(ranks)} on {', '.join(hosts[:4])}{more}" if hosts else name_ranks(ranks)

    def alert(
        self, kind: str, step: int | None, ranks: Iterable[int], message: str, details: str = ""
    ) -> None:
        """Warn, and write an alert that blames these ranks into the log."""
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
    """The base of the checks. Each looks for one kind of trouble, on rank 0 and off the training thread."""

    def __init__(self, context: HealthContext) -> None:
        self.context = context

    def on_report(self, rank: int, report: RankReport) -> None:
        """Called with each report from any rank."""

    def on_tick(self) -> None:
        """Called about once a second, and more often while a query is open."""

    def is_busy(self) -> bool:
        """Return whether closing should wait, because the check is about to raise an alert."""
        return False

    def on_close(self) -> None:
        """Called once, before the log closes."""
