"""The alert `stall`: no rank has shown a sign of life for a long time. It keeps each rank's stack."""

import time
from collections import defaultdict

from vissl_tb.common.text import duration
from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport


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
