"""Tells whether training still moves, raises `stall`, and logs the time in stalls and checkpoints."""

import sys
import time
import traceback
from collections import defaultdict
from dataclasses import replace
from types import FrameType

from vissl_tb.common.text import duration
from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport
from vissl_tb.log.format.notes import TimeSpentNote

_PLACES_OF_WORK = 4  # a thread that is seen in this many is not waiting in a loop
_EVERY_SEC = 10.0
_MOST_SECTIONS = 12


class ActivityTracker:
    """Measures for how long the training thread has shown no sign of life.

    A sign of life is a call to the hook, or a Python stack that keeps changing, as it does in an evaluation.
    """

    def __init__(self, thread_id: int) -> None:
        self.longest_gap_sec = 0.0
        self._thread_id = thread_id
        self._call_count = -1
        self._seen_at = time.monotonic()
        self._places: set[int] = set()

    @property
    def quiet_sec(self) -> float:
        return time.monotonic() - self._seen_at

    def sample(self, call_count: int) -> bool:
        """Take one sample, and return whether the thread has made a call since the last one."""
        has_called = call_count != self._call_count
        if not has_called:
            frames = () if (top := self._frame()) is None else traceback.walk_stack(top)
            self._places.add(hash(tuple((id(frame.f_code), line) for frame, line in frames)))
            if len(self._places) < _PLACES_OF_WORK:
                return False
        self.longest_gap_sec = max(self.longest_gap_sec, self.quiet_sec)
        self._call_count, self._seen_at = call_count, time.monotonic()
        self._places.clear()
        return has_called

    def skip_pause(self) -> None:
        """Forget the time since the last sign of life, because the whole process was frozen."""
        self._seen_at = time.monotonic()

    def stack(self) -> str:
        """Format the training thread's stack. It has no source lines, as their mount may be what hangs."""
        frames = [] if (top := self._frame()) is None else list(traceback.walk_stack(top))[:40]
        lines = [
            f'  File "{it.f_code.co_filename}", line {line}, in {it.f_code.co_name}' for it, line in frames
        ]
        return "\n".join(reversed(lines))

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread_id)


class StallCheck(HealthCheck):
    """Queries all ranks once rank 0 has been quiet for too long.

    The job is stalled only if all are quiet, because ranks may well wait while one of them evaluates.
    """

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._query: RankQuery | None = None
        self._ask_after = 0.0
        self._counted_sec = 0.0  # of the present stall

    def on_tick(self) -> None:
        context, limit = self.context, self.context.stall_limit_sec
        if context.is_stalled and context.quiet_sec >= self._counted_sec:
            context.stalled_sec += context.quiet_sec - self._counted_sec
            self._counted_sec = context.quiet_sec
        elif not limit or context.quiet_sec < limit:
            context.is_stalled, self._query, self._counted_sec = False, None, 0.0
        elif self._query is None:
            if time.monotonic() > self._ask_after and not context.is_asking:
                self._query = context.ask("stack")
        elif context.is_over(self._query):
            query, self._query = self._query, None
            quiet = min((it.numbers["quiet_sec"] for it in query.answers.values()), default=0.0)
            self._ask_after = time.monotonic() + limit - quiet
            if quiet >= limit:
                context.is_stalled, self._counted_sec = True, context.quiet_sec
                context.stalled_sec += min(quiet, context.quiet_sec)
                self._alert(query, quiet)

    def _alert(self, query: RankQuery, quiet_sec: float) -> None:
        context, silent = self.context, self.context.silent(query)
        groups = grouped(query.answers)
        odd = [rank for _, ranks in groups[1:] for rank in ranks]
        causes = []
        if odd:
            causes.append(f"{context.name(odd)} stopped elsewhere than the rest")
        if silent:
            causes.append(f"{context.name(silent)} went silent")
        cause = ", and ".join(causes) or "all ranks are at one place"
        message = f"no sign of life for {duration(quiet_sec)}: {cause}"
        room = LONGEST_DETAILS // min(len(groups), 6) - 200
        stacks = [
            f"{context.name(ranks)}, after step {report.step}:\n{report.details[-room:]}"
            for report, ranks in groups[::-1]
        ]
        context.alert("stall", context.status.step, [*odd, *silent], message, "\n".join(stacks))


def grouped(answers: dict[int, RankReport]) -> list[tuple[RankReport, list[int]]]:
    """Group the ranks by step and stack. The first group is the one that waits, or else the largest."""
    groups = defaultdict(list)
    for rank, report in sorted(answers.items()):
        groups[report.step, report.details].append(rank)

    def is_the_rest(group: tuple[RankReport, list[int]]) -> tuple[bool, int, int]:
        return is_in_a_collective(group[0]), len(group[1]), group[0].step or 0

    return sorted([(answers[ranks[0]], ranks) for ranks in groups.values()], key=is_the_rest, reverse=True)


def is_in_a_collective(answer: RankReport) -> bool:
    """Return whether a rank's stack shows that it waits for the others."""
    innermost = "".join(answer.details.splitlines()[-2:])
    return "torch/distributed" in innermost or "backward" in innermost


class TimeRecorder(HealthCheck):
    """Writes a `TimeSpentNote` when its figures have changed: at most every 10 s, or when a stall begins."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._noted, self._noted_at = TimeSpentNote(), -_EVERY_SEC

    def on_tick(self) -> None:
        if (
            self.context.is_stalled != self._noted.is_stalled
            or time.monotonic() - self._noted_at > _EVERY_SEC
        ):
            self._note(is_stalled=self.context.is_stalled)

    def on_close(self) -> None:
        self._note(is_stalled=False)

    def _note(self, *, is_stalled: bool) -> None:
        status = self.context.status
        spent = TimeSpentNote(status.checkpoint_sec, self.context.stalled_sec, is_stalled=is_stalled)
        spent = replace(spent, step_size=max(1, status.step_size), uses_gpu=status.gpu_uuid is not None)
        longest = sorted(status.section_sec().items(), key=lambda item: -item[1])[:_MOST_SECTIONS]
        spent.section_sec = {name: round(seconds, 3) for name, seconds in longest}
        if spent != self._noted:
            self._noted, self._noted_at = spent, time.monotonic()
            self.context.log.put_note(spent)
