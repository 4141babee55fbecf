"""The alert `stall`: no rank has shown a sign of life for a long time. It keeps each rank's stack."""

import time
from collections import defaultdict

from vissl_tb.common.text import duration
from vissl_tb.health.context import LONGEST_DETAILS, HealthCheck, HealthContext, RankQuery, RankReport

_AUTO_SEC, _AUTO_GAPS = 600.0, 5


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
        context, limit = self.context, self.context.options.stall_after_sec
        limit = max(_AUTO_SEC, _AUTO_GAPS * context.longest_gap_sec) if limit is None else limit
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
                context.is_stalled, self._counted_sec = True, max(0.0, context.quiet_sec - quiet)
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
    """Group the ranks by step and stack. The first group is the largest, or of equals the one that waits."""
    groups = defaultdict(list)
    for rank, report in sorted(answers.items()):
        groups[report.step, report.details].append(rank)

    def is_the_rest(group: tuple[RankReport, list[int]]) -> tuple[int, bool, int]:
        innermost = "".join(group[0].details.splitlines()[-2:])
        return len(group[1]), "torch/distributed" in innermost or "backward" in innermost, group[0].step or 0

    return sorted([(answers[ranks[0]], ranks) for ranks in groups.values()], key=is_the_rest, reverse=True)
