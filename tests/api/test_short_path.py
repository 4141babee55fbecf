"""The short path of `on_step` and `log` writes what the general one does, and stays short."""

import itertools
import json
import math
import random
import sys

import pytest
import torch

import vissl_tb
from vissl_tb.api.short_path import ShortPath
from vissl_tb.probes import speed


def play(folder, seed, *, has_short_path):
    """Make random calls, mostly alike. Return the curves, the saved states and what was refused."""
    rng, model = random.Random(seed), torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], lr=0.1)
    options = {"log_frequency": rng.choice([1, 3]), "log_norms_every_n_iters": rng.choice([0, 7])}
    odd_values = [3, math.nan, torch.tensor(2.0), {"nested": 1.0}, "text", torch.ones(2)]
    tags, amounts, step, seen = ["a", "b"], {}, -1, []

    def rarely(usual, *others):
        return rng.choice(others) if play.clock > 5 and rng.random() < 0.08 else usual

    with vissl_tb.TensorboardHook(folder, log_system_every_sec=0, **options) as hook:
        hook.on_start(0, model=model, optimizer=optimizer, max_steps=rng.choice([None, 50]))
        hook._short_path = hook._short_path if has_short_path else None
        for _ in range(80):
            step += rarely(1, 0, 5) if step >= 0 else 1
            tags = rarely(tags, ["a", "b"], ["b", "a"], ["c"], ["a", "Training/Learning_rate"], [])
            amounts = rarely(amounts, {}, {"batch_size": 4}, {"batch_size": 2.5}, {"tokens": 9})
            optimizer.zero_grad()
            model(torch.ones(1)).square().backward()
            rarely(None, hook.on_backward, hook.on_backward) and hook.on_backward(step)
            rarely(True, False) and optimizer.step()
            optimizer.param_groups[0]["lr"] = rarely(rng.random() / 10, torch.tensor(0.01))
            play.clock += 1
            try:
                hook.on_step(step, {tag: rarely(rng.random(), *odd_values) for tag in tags}, **amounts)
                for _ in range(rng.randrange(3)):
                    metrics = {rarely("val", "other"): rarely(rng.random(), *odd_values)}
                    hook.log(step, metrics, weight=rarely(1.0, 3), reduce=rarely("mean", "sum"))
            except (TypeError, ValueError) as error:
                seen.append(str(error))
            if rarely(False, True):
                seen.append(json.loads(hook.state_dict()["state"]))
    curves = vissl_tb.read_scalars(hook.log_dir)
    return {tag: repr(curve) for tag, curve in curves.items() if not tag.startswith("Job/")}, seen


@pytest.mark.parametrize("seed", range(40))
def test_both_paths_write_the_same_log(tmp_path, monkeypatch, seed):
    taken, short_step = itertools.count(), ShortPath.on_step
    monkeypatch.setattr(ShortPath, "on_step", lambda *call: short_step(*call) and next(taken) >= 0)
    monkeypatch.setattr(
        speed.time, "perf_counter", lambda: float(play.clock)
    )  # so that `Speed/` is equal too
    results = []
    for has_short_path in (True, False):
        play.clock = 0
        results.append(play(tmp_path / str(has_short_path), seed, has_short_path=has_short_path))
    assert next(taken) > 0 and "Speed/Batch_processing_time_ms" in results[0][0]
    assert results[0] == results[1]


def calls_in(work):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build also asks whether a GPU is in use")
def test_the_common_calls_make_few_python_calls(tmp_path):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    metrics = {f"tag {number}": 0.5 for number in range(19)} | {"loss": torch.tensor(1.0)}
    with vissl_tb.TensorboardHook(tmp_path, log_frequency=1) as hook:
        hook.on_start(0, optimizer=optimizer, max_steps=10)
        for step in range(3):
            optimizer.step()
            stepping = calls_in(lambda step=step: hook.on_step(step, metrics, batch_size=8))
        for step in range(3, 6):
            logging = calls_in(lambda step=step: hook.log(step, {"val": 0.5}))
    assert "on_step" in stepping and len(stepping) <= 10, stepping
    assert "log" in logging and len(logging) <= 8, logging
