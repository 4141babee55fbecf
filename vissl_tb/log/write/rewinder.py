"""Stands between an attempt's points and its run, and makes the rewinds that only those points can show."""

from collections.abc import Callable, Mapping
from typing import Protocol

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.read.history import History
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.write.addition import Addition
from vissl_tb.log.write.aside import AsideRun
from vissl_tb.log.write.first_points import FirstPointRule
from vissl_tb.log.write.inference import RewindInference, Verdict


class _Run(Protocol):
    overview: LogOverview
    reporter: WarningReporter

    def append(self, addition: Addition) -> None: ...

    def rewind_tags(
        self, by_tag: Mapping[str, int], start_step: int | None = None, *, archives: bool = False
    ) -> None: ...

    def tags_of_siblings(self) -> set[str] | None: ...


class Rewinder:
    """Sends each addition to the run or to `aside`, and rewinds its tags first if they need it.

    With `may_rewind`, the attempt has named its start and the run is rewound to there already. Without it,
    the start is inferred. Only the event log's thread uses this.
    """

    def __init__(
        self, run: _Run, history: History, aside: AsideRun, may_rewind: Callable[[str, int], bool] | None
    ) -> None:
        self._run = run
        self._history = history
        self._aside = aside
        self._inference = None if may_rewind else RewindInference(history, run.overview.progress_tag)
        self._rule = FirstPointRule(history, may_rewind) if may_rewind else None

    def passes(self, tags: tuple[str, ...]) -> bool:
        """Return whether points of these tags can go straight to the run."""
        return self._rule is not None and self._rule.settled.issuperset(tags)

    def add(self, addition: Addition) -> None:
        if self._rule is not None:
            self._place(addition, self._rule)
            return
        assert self._inference is not None
        waiting, harmless = self._inference.hold(addition, self._run.overview)
        if waiting is not None:
            self._aside.add(waiting)
        if harmless is not None:
            self._run.append(harmless)
        self.poll()

    def poll(self, *, is_closing: bool = False) -> None:
        """Act on the verdict if there is one by now. Another folder's points may have brought it."""
        if self._inference is None or self._rule is not None:
            return
        if verdict := self._inference.decide(is_closing=is_closing):
            self._apply(verdict, self._inference)
        elif not self._inference.held:
            self._aside.keep()
        elif is_closing and not all(held.is_written for held in self._inference.held):
            self._tell_of_aside("this process did not resume the training, so its points at earlier steps")

    def close(self) -> None:
        if self._inference is not None:
            self._inference.close()

    def _apply(self, verdict: Verdict, inference: RewindInference) -> None:
        sibling_tags = self._run.tags_of_siblings() if self._history.stats else None
        starts_over = verdict.has_started_over and not sibling_tags
        rewinds = verdict.rewinds
        if sibling_tags is not None:  # a sibling lives, though it may have logged nothing yet
            # A tag that we have not logged may be a sibling's. If that sibling's file sorts before ours,
            # our rewind would also hide the points that it has yet to write.
            own_tags = {tag for held in inference.held for tag in held.addition.points.tags} - sibling_tags
            rewinds = {tag: step for tag, step in rewinds.items() if tag in own_tags}
        self._run.rewind_tags(rewinds, verdict.start_step, archives=starts_over)
        self._rule = FirstPointRule(
            self._history,
            lambda tag, highest: True,
            has_started_over=starts_over,
            gap_steps=verdict.gap_steps,
        )
        self._rule.settled.update(sibling_tags or ())
        self._aside.withdraw()
        held, inference.held = inference.held, []
        for addition, is_written in held:
            # Points that were written already must come again if the rewind has superseded them.
            again, intact = addition.split(rewinds) if is_written else (addition, None)
            if again is not None:
                self._place(again, self._rule)
            if intact is not None:
                self._rule.settled.update(intact.points.tags)

    def _place(self, addition: Addition, rule: FirstPointRule) -> None:
        placement = rule.place(addition.points, self._run.overview)
        if placement.rewinds:
            self._run.rewind_tags(placement.rewinds)
        aside, kept = addition.split(placement.aside)
        if aside is not None:
            self._aside.add(aside)
            tag, step = min(placement.aside), addition.points.step
            self._tell_of_aside(
                f"{tag!r} went back to step {step}, which would hide its curve, so such points"
            )
        if kept is not None:
            self._run.append(kept)

    def _tell_of_aside(self, which_points: str) -> None:
        message = f"{which_points} are in the run {self._aside.directory}. Nothing is lost."
        self._run.reporter.warn("aside", message)
