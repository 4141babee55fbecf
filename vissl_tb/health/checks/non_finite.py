"""The alert `non_finite`: a metric has become NaN or infinite.

Each rank inspects its own metrics at every step, so the alert can name the rank and step where it began.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from vissl_tb.common.records import has_arrived
from vissl_tb.health.context import HealthCheck, HealthContext, RankReport
from vissl_tb.health.status import TrainingStatus
from vissl_tb.log.format.entries import DIVERGED_AFTER_POINTS, is_loss, overflows_routinely

_MOST_TAGS = 20
_PROMPT_SPELLS = 3  # of a loss
_PATIENCE = 2  # a rank's monitor first has to wake


@dataclass(slots=True)
class _Spell:
    """A tag's values in a row that are not finite."""

    first_step: int
    length: int = 0
    is_reported: bool = False


class SpellFinder:
    """Follows one rank's metrics, and reports when a tag stops being finite and when it recovers.

    A loss is reported at once. So is the first spell of another tag that has been finite, unless it
    overflows routinely. All other spells must last for a few points, so that a flickering tag stays quiet.
    """

    def __init__(self, status: TrainingStatus) -> None:
        self._unchecked = status.unchecked
        self._spells: dict[str, _Spell] = {}
        self._have_been_finite: set[str] = set()
        self._reported = Counter[str]()

    def new_reports(self) -> Iterator[RankReport]:
        unchecked = self._unchecked
        while unchecked and has_arrived(unchecked[0].values) and has_arrived(unchecked[0].weight):
            step, tags, values, weight = unchecked.popleft()
            if weight[0] > 0:
                yield from self._follow(step, dict(zip(tags, values, strict=True)))

    def _follow(self, step: int, metrics: dict[str, float]) -> Iterator[RankReport]:
        begun: dict[str, float] = {}
        ended: dict[str, float] = {}
        for tag, value in metrics.items():
            if math.isfinite(value):
                self._have_been_finite.add(tag)
                if tag in self._spells and self._spells.pop(tag).is_reported:
                    ended[tag] = value
                continue
            spell = self._spells.setdefault(tag, _Spell(step))
            spell.length += 1
            if not spell.is_reported and spell.length >= self._needed_length(tag) and len(begun) < _MOST_TAGS:
                spell.is_reported, begun[tag] = True, value
                self._reported[tag] += 1
        if ended:
            yield RankReport("finite", step, numbers=ended)
        if begun:
            yield RankReport("non_finite", min(self._spells[tag].first_step for tag in begun), numbers=begun)

    def _needed_length(self, tag: str) -> float:
        if is_loss(tag):
            return 1 if self._reported[tag] < _PROMPT_SPELLS else DIVERGED_AFTER_POINTS
        if tag not in self._have_been_finite:  # such as the score of a class with no samples
            return math.inf
        return DIVERGED_AFTER_POINTS if self._reported[tag] or overflows_routinely(tag) else 1


class NonFiniteCheck(HealthCheck):
    """Collects the ranks' reports for a moment, and then blames those with the earliest step."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._ranks_in_spell: defaultdict[str, set[int]] = defaultdict(set)  # by tag
        self._known: set[str] = set()  # tags whose present spell has had its alert
        self._reports: list[tuple[int, RankReport]] = []
        self._judge_at = math.inf

    def on_report(self, rank: int, report: RankReport) -> None:
        for tag in report.numbers if report.kind == "finite" else ():
            self._ranks_in_spell[tag].discard(rank)
            if not self._ranks_in_spell[tag]:
                self.on_close()
                self._known.discard(tag)
        for tag in report.numbers if report.kind == "non_finite" else ():
            self._ranks_in_spell[tag].add(rank)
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
