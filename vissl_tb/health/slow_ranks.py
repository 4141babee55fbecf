"""The alert `slow`: one rank keeps taking much longer than the others in a `hook.section`."""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vissl_tb.health.context import HealthContext
from vissl_tb.merge.reductions import RankValues, lower_median

SLOW_FOR_SEC = 30.0
_WINDOWS = 6  # that time is cut into windows, and a rank must be slow in each, so that no one spike decides
_RATIO, _FRACTION_OF_STEP = 1.5, 0.1


@dataclass
class _Section:
    """The times of one section in the current window, and for how long each rank has been slow in it."""

    ranks: NDArray[np.intp]
    sums: NDArray[np.float64]  # in this window, for each rank: the section's time, and the step's
    began: float
    count: int = 0
    slow_sec: dict[int, float] = field(default_factory=dict)


class SlowRankCheck:
    """Compares the ranks' section times. The merger calls it, so it runs on the exchange's thread."""

    def __init__(self, context: HealthContext) -> None:
        self._context = context
        self._sections: dict[str, _Section] = {}
        self._blamed: dict[str, dict[int, float]] = {}  # by section and rank: how long it has been well since

    def on_section(self, given: RankValues) -> None:
        name = given.tags[0].removeprefix("Speed/").removesuffix("_ms")
        section, is_regular = self._sections.get(name), given.values[:, 2].all()
        if section is None or not is_regular or not np.array_equal(section.ranks, given.ranks):
            self._sections[name] = _Section(given.ranks, np.zeros((len(given.ranks), 2)), time.monotonic())
            return
        section.sums += given.values[:, :2]
        section.count += 1
        if (seconds := time.monotonic() - section.began) >= SLOW_FOR_SEC / _WINDOWS:
            self._judge(name, section, seconds, given.step)
            section.sums[:], section.count, section.began = 0, 0, time.monotonic()

    def _judge(self, name: str, section: _Section, seconds: float, step: int) -> None:
        """End a window of `seconds`, and raise the alert for ranks that have been slow for long enough."""
        own, steps = (section.sums / section.count).T
        typical = lower_median(own)
        is_slow = (own > _RATIO * typical) & (own - typical > _FRACTION_OF_STEP * lower_median(steps))
        before = section.slow_sec
        # One long window, as around an evaluation, must not be the whole proof.
        counted = min(seconds, SLOW_FOR_SEC / 3)
        section.slow_sec = {rank: before.get(rank, 0.0) + counted for rank in section.ranks[is_slow].tolist()}
        proven = [rank for rank, total in section.slow_sec.items() if total >= SLOW_FOR_SEC]
        # Recovery takes as long to prove, or each checkpoint's long step would end the spell.
        well_sec = {
            rank: 0.0 if rank in section.slow_sec else total + counted
            for rank, total in self._blamed.get(name, {}).items()
        }
        blamed = {rank: total for rank, total in well_sec.items() if total < SLOW_FOR_SEC}
        self._blamed[name] = blamed | dict.fromkeys(proven, 0.0)
        if any(rank not in blamed for rank in proven):
            took = f"up to {own[is_slow].max():.3g} ms, where the median rank takes {typical:.3g} ms"
            self._context.alert(
                "slow", step, proven, f"{name!r} is slow on {self._context.name(proven)}: {took}"
            )
