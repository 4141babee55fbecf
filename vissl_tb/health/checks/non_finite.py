"""The alert `non_finite`: a metric has become NaN or infinite.

Each rank inspects its own metrics at every step, so the alert can name the rank and step where it began.
"""

import math
import time
from collections.abc import Iterator

from vissl_tb.common.records import has_arrived
from vissl_tb.health.context import HealthCheck, HealthContext, RankReport
from vissl_tb.health.status import TrainingStatus

_MOST_TAGS = 20
_PATIENCE = 2  # a rank's monitor first has to wake


def new_reports(status: TrainingStatus, reported: set[str]) -> Iterator[RankReport]:
    """Yield a report for this rank's metrics that are not finite, leaving out the tags in `reported`."""
    while (
        status.unchecked
        and has_arrived(status.unchecked[0].values)
        and has_arrived(status.unchecked[0].weight)
    ):
        step, tags, values, weight = status.unchecked.popleft()
        found = {
            tag: it
            for tag, it in zip(tags, values, strict=True)
            if not math.isfinite(it) and tag not in reported
        }
        if found and weight[0] > 0:
            reported.update(found)
            yield RankReport("non_finite", step, numbers=dict(list(found.items())[:_MOST_TAGS]))


class NonFiniteCheck(HealthCheck):
    """Collects the ranks' reports for a moment, and then blames those with the earliest step."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._known: set[str] = set()
        self._reports: list[tuple[int, RankReport]] = []
        self._judge_at = math.inf

    def on_report(self, rank: int, report: RankReport) -> None:
        if report.kind == "non_finite" and not self._known.issuperset(report.numbers):
            self._reports.append((rank, report))
            # Wait for the other ranks' reports, one of which may have an earlier step.
            self._judge_at = min(self._judge_at, time.monotonic() + self.context.answer_sec * _PATIENCE)

    def on_tick(self) -> None:
        if time.monotonic() >= self._judge_at:
            self.on_close()

    def on_close(self) -> None:
        reports, self._reports, self._judge_at = self._reports, [], math.inf
        if reports:
            self._known.update(tag for _, report in reports for tag in report.numbers)
            step = min(report.step or 0 for _, report in reports)
            first = {rank: report for rank, report in reports if report.step == step}
            values = {tag: value for report in first.values() for tag, value in report.numbers.items()}
            listed = ", ".join(f"{tag!r} is {value}" for tag, value in list(values.items())[:3])
            self.context.alert(
                "non_finite", step, first, f"{listed} at step {step}, from {self.context.name(first)}"
            )
