"""The protocol between the ranks, one turn at a time."""

# ruff: noqa: B023
import itertools
import random
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from vissl_tb.common.records import CompletionRule, RankScalars, Reduction
from vissl_tb.common.worker import FlushLevel
from vissl_tb.merge import collector
from vissl_tb.merge import exchange as exchange_module
from vissl_tb.merge.protocol import RankState

from support.exchanges import FlakyStore, Written, ask, ask_to_close, exchange, forget_tag_sets, turn


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(exchange_module, "_CUT_OFF_AFTER_SEC", 1000)
    return FlakyStore(dist.HashStore())


def step(each, number, weight=1.0, **values):
    if values:
        each.put(
            RankScalars(
                number,
                0.0,
                tuple(values),
                list(values.values()),
                (weight,),
                Reduction.MEAN,
                CompletionRule.STEP,
            )
        )
    each.stepped(number, number)


def pair(store):
    log = Written()
    return log, exchange(store, 0, 2, log), exchange(store, 1, 2)


def test_a_tag_set_is_spelt_out_once_and_again_if_rank_0_forgets_it(store):
    log, first, second = pair(store)
    for number in range(4):
        if number == 3:
            assert sum(b"some_tag" in packet for packet in store.sent) == 1
            forget_tag_sets(first)
        step(first, number, some_tag=0.0)
        step(second, number, some_tag=1.0)
        turn(first, second, times=6)
    assert log == {("some_tag", number): 0.5 for number in range(4)}


def test_messages_are_bounded(store, warned):
    log, first, second = pair(store)
    values = {f"{index:0>200}": 1.0 for index in range(50_000)}
    step(first, 0)
    step(second, 0, **values, **{"x" * (9 << 20): 1.0})
    turn(first, second, times=30)
    assert len(log) == len(values)
    assert 0 < max(map(len, store.sent)) < 1.3 * exchange_module.MESSAGE_BYTES
    assert len(warned()) == len(warned("too long")) == 1


def test_a_rank_that_met_a_dead_attempts_keys_joins_the_new_one(store):
    _, dead, _ = pair(store)
    turn(dead)
    log, first, second = pair(store)
    step(second, 0, loss=1.0)
    turn(second, times=3)
    step(first, 0, loss=0.0)
    turn(first, second, dead, times=5)
    assert log == {("loss", 0): 0.5}


def test_a_ranks_next_hook_waits_for_rank_0s_next_attempt(store):
    log, first, second = pair(store)
    step(second, 0, loss=1.0)
    closed = ask(second, FlushLevel.CLOSED)
    while not closed.is_done:
        turn(first, second)
    next_log, next_first, next_second = pair(store)
    step(next_second, 0, loss=100.0)
    step(first, 0, loss=0.0)
    step(first, 1)
    turn(first, next_second, times=5)
    step(next_first, 0, loss=0.0)
    turn(next_first, next_second, times=5)
    assert (log, next_log) == ({("loss", 0): 0.5}, {("loss", 0): 50.0})


@pytest.mark.parametrize("level", [FlushLevel.SYNCED, FlushLevel.CLOSED])
@pytest.mark.parametrize("late_from", range(8))
def test_a_request_covers_its_values_whenever_its_time_runs_out(store, monkeypatch, warned, level, late_from):
    """Rank 1 has no hook, and the clock jumps at each of its readings in turn."""
    readings = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 900 * (next(readings) >= late_from))
    monkeypatch.setattr(collector, "time", clock)
    first = exchange(store, 0, 2, log := Written())
    step(first, 0, loss=1.0)
    ticket = ask(first, level)
    while not ticket.is_done:
        turn(first)
    assert log == {("loss", 0): 1.0}
    assert len(warned()) == len(warned("started no hook")) == 1


@pytest.mark.parametrize("seed", range(40))
def test_whatever_is_written_is_the_whole_jobs_mean(store, seed):
    """Ranks are slow, late or dead, attempts restart on one store, and calls fail or interleave."""
    rng = random.Random(seed)
    for _ in range(3):
        world_size, log = rng.randint(2, 5), Written()
        ranks = [exchange(store, rank, world_size, log) for rank in range(world_size)]
        speeds = [rng.choice([1, 1, 8]) for _ in ranks]
        starts = [rng.choice([0, 0, 60]) for _ in ranks]
        victim, last_words = (
            rng.choice([None, rng.randrange(1, world_size)]),
            rng.choice([RankState.FAILED, None]),
        )
        plans = [
            [
                (
                    rng.choice([0, 1, 2, 3]),
                    {tag: float(rng.randrange(64)) for tag in rng.sample("abc", rng.randint(0, 3))},
                )
                for _ in range(30)
            ]
            for _ in ranks
        ]
        ends = [rng.randrange(30) if rank == victim else 30 for rank in range(world_size)]
        done, alive, tickets = [0] * world_size, set(range(world_size)), {}

        def interleave():
            store.between = bool
            if (
                rng.random() < 0.3
                and running == 0
                and (other := rng.choice(sorted(alive)))
                and tick >= starts[other]
            ):
                turn(ranks[other])
            store.between = interleave

        store.fails, store.between = lambda: rng.random() < 0.04, interleave
        for tick in range(3000):
            running = rng.choices(range(world_size), speeds)[0]
            each = ranks[running]
            if tick < starts[running] or running not in alive:
                continue
            if done[running] < ends[running] and rng.random() < 0.6:
                weight, values = plans[running][done[running]]
                step(each, done[running], weight, **values)
                done[running] += 1
            elif done[running] == ends[running] and running and running not in tickets:
                state = last_words if running == victim else RankState.CLOSED
                tickets[running] = state and ask_to_close(each, state)
            else:
                turn(each)
            alive -= {rank for rank, ticket in tickets.items() if ticket is None or ticket.is_done}
            if alive == {0} and done[0] == 30:
                break
        store.fails = store.between = bool
        turn(ranks[0], times=2)

        expected = {}
        for number in range(30):
            for tag in "abc":
                given = [(it[number][0], it[number][1][tag]) for it in plans if tag in it[number][1]]
                if total := sum(weight for weight, _ in given):
                    expected[tag, number] = sum(weight * value for weight, value in given) / total
        assert expected and log.items() <= expected.items()
        if victim is None or last_words:
            assert log == {place: value for place, value in expected.items() if place[1] < min(ends)}


def test_a_rank_that_outlives_a_restart_leaves_the_new_attempt_to_its_successor(store, monkeypatch):
    _, old_first, old_second = pair(store)
    for each in (old_first, old_second):
        step(each, 0, loss=9.0)
    turn(old_first, old_second, times=5)
    monkeypatch.setattr(collector, "_IMPORTED_AT", 0)  # as in another process
    log = Written()
    first, second = exchange(store, 0, 2, log, start_step=1), exchange(store, 1, 2)
    ask(old_second, FlushLevel.SYNCED)  # so that it looks at rank 0's status at once
    turn(first, old_second, times=5)
    step(first, 1, loss=0.0)
    step(second, 1, loss=1.0)
    turn(first, second, old_second, times=5)
    assert log == {("loss", 1): 0.5}
