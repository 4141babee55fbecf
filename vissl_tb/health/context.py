"""What ranks report, and what a watch on rank 0 is given to judge that."""

import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from vissl_tb.common.problems import Problems
from vissl_tb.common.text import name_ranks, printable
from vissl_tb.config.options import Options
from vissl_tb.health.status import Vitals
from vissl_tb.log.format.notes import Alert
from vissl_tb.log.write.event_log import EventLog
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.protocol import State

LONGEST_DETAILS = 12_000
_MOST_NAMED = 256


@dataclass
class Report:
    """Of a `failure` or a `non_finite` metric, or an answer about the `stack` or the `system`."""

    kind: str
    step: int | None = None
    question: int = 0
    summary: str = ""
    details: str = ""
    numbers: dict[str, float] = field(default_factory=dict)


@dataclass
class RollCall:
    """One question to all ranks, which is over when they have answered or their time is up."""

    number: int
    expected: set[int]
    deadline: float
    answers: dict[int, Report] = field(default_factory=dict)


class Desk:
    """Rank 0's means of asking the ranks and of raising alerts."""

    def __init__(
        self,
        options: Options,
        vitals: Vitals,
        log: EventLog,
        ranks: Collector | None,
        rank: int,
        problems: Problems,
    ) -> None:
        self.options, self.vitals, self.log, self.rank, self.problems = options, vitals, log, rank, problems
        self.question = (0, "")
        self.on_question: Callable[[], None] = lambda: None
        self.quiet_sec = self.longest_gap_sec = self.stalled_sec = 0.0
        self.is_stalled = False
        self.answer_sec = 0.0 if ranks is None else min(ranks.answer_sec, max(1.0, options.timeout_sec / 2))
        self._ranks = ranks
        self._call: RollCall | None = None

    def ask(self, kind: str) -> RollCall:
        """It replaces any other question, so those of one kind share a roll call while it lasts."""
        if self._call is None or self.question[1] != kind or self.is_over(self._call):
            self.question = (self.question[0] + 1, kind)
            self._call = RollCall(
                self.question[0], self._open_ranks(), time.monotonic() + self.answer_sec + 0.3
            )
            if self._ranks is not None:
                self._ranks.question = self.question
            self.on_question()
        return self._call

    @property
    def is_asking(self) -> bool:
        return self._call is not None and not self.is_over(self._call)

    def take_answer(self, rank: int, report: Report) -> None:
        if self._call is not None and report.question == self._call.number:
            self._call.answers[rank] = report

    def silent(self, call: RollCall) -> set[int]:
        return (call.expected & self._open_ranks()) - call.answers.keys()

    def closed_ranks(self) -> set[int]:
        """Those that have left with no error."""
        return set(() if self._ranks is None else self._ranks.ranks_in(State.CLOSED)) - {self.rank}

    def is_over(self, call: RollCall) -> bool:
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
        self.problems.warn((kind, step, message), printable(message))
        self.log.put_note(Alert(kind, step, named, self._hosts(named), message, details[:LONGEST_DETAILS]))

    def _open_ranks(self) -> set[int]:
        return {self.rank, *(() if self._ranks is None else self._ranks.ranks_in(State.OPEN))}

    def _hosts(self, ranks: Iterable[int]) -> list[str]:
        known = {**({} if self._ranks is None else self._ranks.hosts), self.rank: socket.gethostname()}
        return list(dict.fromkeys(known[rank] for rank in ranks if rank in known))


class Watch:
    """Looks out for one kind of trouble, on rank 0 and off the training thread."""

    def __init__(self, desk: Desk) -> None:
        self.desk = desk

    def on_report(self, rank: int, report: Report) -> None:
        pass

    def on_tick(self) -> None:
        pass

    def is_busy(self) -> bool:
        """Whether closing should wait for it."""
        return False

    def on_close(self) -> None:
        pass
