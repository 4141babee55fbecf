"""`AGGREGATE`, `LOG_TOTALS` and the last step."""

import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import vissl_tb

from support.children import die, on_ranks, until_killed
from support.logs import csv_curve, curves
from support.stand_in import Remote

OPTIONS = {"log_frequency": 10, "aggregate": ["mean", "min", "max"], "log_totals": True, "job_id": "job"}
STEPS = 46


def loss_of(step, rank=0):
    return 50.0 if step == 23 else 1 / (step + 1) + rank


def batch_of(step, rank=0):
    return 1 + (step + rank) % 3


def expected_curves(ranks=1):
    found, window, samples = {}, [], 0
    for step in range(STEPS):
        sizes = [batch_of(step, rank) for rank in range(ranks)]
        value = np.average([loss_of(step, rank) for rank in range(ranks)], weights=sizes)
        window.append((value, sum(sizes)))
        samples += sum(sizes)
        if step % 10 == 0 or step == STEPS - 1:
            values, weights = zip(*window, strict=True)
            point = {"loss": value, "loss/mean": np.average(values, weights=weights), "loss/min": min(values)}
            point |= {
                "loss/max": max(values),
                "Training/Samples_seen": samples,
                "Training/Tokens_seen": 100 * samples,
            }
            for tag, number in point.items():
                found.setdefault(tag, []).append((step, pytest.approx(number, rel=1e-6)))
            window = []
    return found


def train(folder, start, end=STEPS, saves=(), rank=0, state=None, **options):
    hook = vissl_tb.TensorboardHook(folder, **{**OPTIONS, **options})
    if state is not None:
        hook.load_state_dict(state)
    hook.on_start(start, max_steps=STEPS)
    for step in range(start, end):
        size = batch_of(step, rank)
        hook.on_step(step, {"loss": loss_of(step, rank)}, batch_size=size, tokens=100 * size)
        if step in saves:
            hook.state_dict()
    return hook


@pytest.mark.parametrize("seed", range(4))
def test_they_are_exact_across_kills_between_writes(tmp_path, seed):
    rng, start = random.Random(seed), 0
    for _ in range(3):
        saved = rng.randrange(start, start + 12)
        until_killed(lambda: (train(tmp_path, start, saved + rng.randint(1, 9), [saved], csv=True), die()))  # noqa: B023
        start = saved + 1
    train(tmp_path, start, csv=True).close()
    train(tmp_path / "unbroken", 0, csv=True).close()
    log = tmp_path / "tb_logs" / "job"
    assert curves(log) == curves(tmp_path / "unbroken/tb_logs/job") == expected_curves()
    assert csv_curve(log, "loss/mean") == expected_curves()["loss/mean"]


@pytest.mark.slow
def test_they_are_exact_when_only_one_of_the_ranks_saves(tmp_path):
    def attempt(rank, start, end):
        hook = train(tmp_path, start, end, [24] * (rank == 1), rank)
        dist.barrier()
        hook.close() if end == STEPS else die()

    on_ranks(2, lambda rank: attempt(rank, 0, 33), [None] * 2)
    on_ranks(2, lambda rank: attempt(rank, 25, STEPS))
    assert curves(tmp_path / "tb_logs" / "job") == expected_curves(ranks=2)


def test_a_branch_and_a_resubmitted_job_go_on_from_the_sums(tmp_path, warned):
    hook = train(tmp_path, 0, 25)
    state = hook.state_dict()
    hook.__exit__(None, KeyboardInterrupt(), None)
    train(tmp_path, 25, 44).close()
    for _ in range(2):
        train(tmp_path, 25, branch="other").close()
        assert curves(tmp_path / "tb_logs/job/other") == expected_curves()
    train(tmp_path, 25, state=state, job_id="later").close()
    assert curves(tmp_path / "tb_logs/later") == {tag: curve[3:] for tag, curve in expected_curves().items()}
    assert not warned("totals")


def test_what_cannot_be_known_is_not_written(tmp_path, warned):
    train(tmp_path, 0, 25, aggregate=[], log_totals=False).close()
    train(tmp_path, 25).close()
    found = curves(tmp_path / "tb_logs" / "job")
    assert found["loss/max"] == expected_curves()["loss/max"][4:] and "Training/Samples_seen" not in found
    assert len(warned("no totals are written")) == len(warned("no AGGREGATE tags")) == 1


def test_a_nan_and_a_rare_metric_between_writes_show(started, log_dir):
    with started(log_frequency=4, aggregate="min, max") as hook:
        for step in range(5):
            hook.on_step(
                step, {"value": math.nan if step == 2 else 1.0, **({"rare": 7.0} if step == 1 else {})}
            )
    found = curves(log_dir)
    assert (
        found["rare/max"] == [(4, 7)] and math.isnan(found["value/min"][1][1]) and "value/mean" not in found
    )


def test_values_on_a_gpu_cost_no_wait(stream, started, log_dir):
    with started(log_frequency=2, aggregate=["mean"], log_totals=True) as hook:
        stream.is_held = True
        for step in range(3):
            hook.on_step(
                step, {"loss": Remote(torch.tensor(step + 0.0))}, batch_size=Remote(torch.tensor(4.0))
            )
        assert not stream.waiters
        stream.is_held = False
        stream.run()
    found = curves(log_dir)
    assert (found["loss/mean"], found["Training/Samples_seen"]) == ([(0, 0), (2, 1.5)], [(0, 4), (2, 12)])


def test_the_last_step_has_the_built_in_tags_too(started, log_dir):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    with started(optimizer=optimizer, max_steps=14, log_frequency=10) as hook:
        for step in range(14):
            hook.on_step(step, {"loss": 1.0})
    found = vissl_tb.read_scalars(log_dir)
    for tag in ("loss", "Training/Learning_rate", "Speed/ETA_hours"):
        assert [step for step, _ in found[tag]] == [0, 10, 13]


def test_the_last_step_has_its_statistics_and_totals_with_no_max_steps(started, log_dir):
    for steps in (range(14), range(14, 22)):
        with started(steps[0], log_frequency=10, aggregate=["max"], log_totals=True) as hook:
            for step in steps:
                hook.on_step(step, {"loss": 9.0 if step == 12 else 1.0}, batch_size=2)
    found = curves(log_dir)
    assert found["loss/max"] == [(0, 1), (10, 1), (13, 9), (20, 9), (21, 1)]
    assert found["Training/Samples_seen"] == [(step, 2 * step + 2) for step, _ in found["loss"]]


def test_a_bad_statistic_is_refused():
    with pytest.raises(ValueError, match="aggregate must be a list from mean, min, max"):
        vissl_tb.TensorboardHook(".", aggregate=["median"])
