import math

import numpy as np
import pytest

from vissl_tb.common.records import CompletionRule, RankProgress, Reduction
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.merge.merger import Merger
from vissl_tb.merge.protocol import Message, MessageBatch, MetricEntry, RankState, RankUpdate

from support.exchanges import Written


class Job:
    def __init__(self, world_size):
        self.written = Written()
        self.merger = Merger(world_size, self.written, WarningReporter())

    def give(
        self, rank, step, rule=CompletionRule.LOG, reduction=Reduction.MEAN, state=RankState.OPEN, **values
    ):
        entries = [MetricEntry(step, step, rule, reduction, tuple(values), 2 + len(values))] if values else []
        reach = (
            RankProgress(step)
            if rule is CompletionRule.LOG
            else RankProgress(step, step, step - (rule is CompletionRule.LATE))
        )
        numbers = np.array([[0.0, 1.0, *values.values()]])
        self.merger.receive(
            MessageBatch(np.array([rank]), Message(RankUpdate(reach, state), entries), numbers)
        )
        self.merger.write_complete()
        return self.written


def test_a_tag_waits_for_a_rank_that_may_still_give_it():
    job = Job(2)
    assert job.give(0, 3, a=1, b=1) == {}
    assert job.give(1, 3, a=3) == {("a", 3): 2}
    wait = job.merger.flush_blockers(np.array([0]), RankProgress(3))
    assert (wait.ranks.tolist(), wait.tags) == ([False, True], {"b"})
    assert job.give(1, 4) == {("a", 3): 2, ("b", 3): 1}


def test_on_step_ends_a_step_but_not_for_probes_that_report_late():
    job = Job(2)
    job.give(0, 0, CompletionRule.STEP, loss=1)
    job.give(0, 0, CompletionRule.LATE, time=1)
    assert job.give(1, 0, CompletionRule.LATE) == {("loss", 0): 1}
    assert job.give(1, 0, CompletionRule.LATE, time=3) == {("loss", 0): 1, ("time", 0): 2}


@pytest.mark.parametrize(("state", "written"), [(RankState.CLOSED, {("a", 1): 1}), (RankState.FAILED, {})])
def test_a_rank_that_failed_still_owes_its_values(state, written):
    job = Job(2)
    job.give(1, 0, state=state)
    assert job.give(0, 1, a=1) == written


@pytest.mark.parametrize("reduction", [Reduction.MEAN, Reduction.SUM, Reduction.MIN, Reduction.MAX])
def test_a_nan_on_any_rank_shows(reduction):
    job = Job(3)
    for rank in range(3):
        job.give(rank, 0, reduction=reduction, a=math.nan if rank == 1 else 1)
    assert math.isnan(job.written["a", 0])


def test_the_result_depends_neither_on_the_order_of_arrival_nor_on_a_tags_company():
    values = (np.random.default_rng(0).normal(size=40) * 10.0 ** np.arange(-20, 20)).tolist()
    alone, together = Job(40), Job(40)
    for rank in range(40):
        alone.give(rank, 0, reduction=Reduction.SUM, a=values[rank])
        together.give(39 - rank, 0, reduction=Reduction.SUM, a=values[39 - rank], b=0)
    assert alone.written["a", 0] == together.written["a", 0] == list(np.cumsum(values))[-1]


def test_ranks_that_disagree_or_repeat_themselves(warned):
    job = Job(2)
    job.give(0, 0, a=1, b=1)
    job.give(0, 0, b=5)
    job.give(1, 0, reduction=Reduction.SUM, a=1)
    assert job.give(1, 0, b=3) == {("b", 0): 3}
    assert warned("reduce 'a' in different ways")


def test_a_rank_that_turns_up_late_is_told_which_steps_lack_it(warned):
    job = Job(2)
    job.give(0, 4, a=0)
    job.merger.leave_out_unheard()
    job.give(0, 5, a=0)
    for step in (4, 5, 6):
        job.give(1, step, a=2)
    assert job.give(0, 6, a=0) == {("a", 4): 0, ("a", 5): 0, ("a", 6): 1}
    assert warned("rank 1 started a hook late, so steps 4 to 5")
