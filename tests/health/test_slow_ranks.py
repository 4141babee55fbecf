"""When the alert `slow` is raised, on a clock that the test turns."""

from types import SimpleNamespace

import numpy as np
import pytest

from vissl_tb.health import slow_ranks
from vissl_tb.merge.reductions import RankValues

# For each of 3 ranks: the section's milliseconds, the step's, and whether it ran in the interval before.
SLOW = [[20, 200, 1], [100, 200, 1], [20, 200, 1]]
HEALTHY = [[20, 120, 1]] * 3
CHECKPOINT = [[20, 9000, 1], [100, 9000, 1], [20, 9000, 1]]
AFTER_A_GAP = [[20, 200, 0], [100, 200, 0], [20, 200, 0]]


@pytest.mark.parametrize(
    ("seconds", "alerts"),
    [
        ([SLOW] * 20 + [HEALTHY] * 20 + [SLOW] * 20, 0),
        ([SLOW] * 200, 1),
        (([SLOW] * 50 + [CHECKPOINT]) * 4, 1),
        (([SLOW] * 50 + [AFTER_A_GAP]) * 4, 1),
        (([SLOW] * 50 + [HEALTHY] * 50) * 2, 2),
    ],
    ids=["brief", "steady", "checkpoints", "gaps", "twice"],
)
def test_it_is_raised_once_for_each_slow_spell(monkeypatch, seconds, alerts):
    raised, clock = [], SimpleNamespace(monotonic=lambda: step)
    monkeypatch.setattr(slow_ranks, "time", clock)
    context = SimpleNamespace(name=str, alert=lambda kind, step, ranks, message: raised.append((kind, ranks)))
    check = slow_ranks.SlowRankCheck(context)
    for step, values in enumerate(seconds):
        check.on_section(
            RankValues(step, 0.0, ("Speed/data_ms",), np.arange(3), np.ones(3), np.array(values))
        )
    assert raised == [("slow", [1])] * alerts
