"""Random sequences of log, checkpoint, kill and resume, against a dict."""

import os
import random
import time

import pytest

import vissl_tb

from support.children import Child, die, until_killed
from support.internals import start_a_sync
from support.logs import csv_curve, curves, event_files

TAGS = {"every": 1, "third": 3, "rare/tag": 17}


def values_at(attempt, step):
    return {
        tag: float(1000 * attempt + step) for tag, period in TAGS.items() if (step + attempt) % period == 0
    }


def run_attempt(folder, attempt, start, stop, checkpoints, pause):
    hook = vissl_tb.TensorboardHook(folder, csv=True)
    hook.on_start(start)
    for step in range(start, stop):
        hook.log(step, values_at(attempt, step))
        if step + 1 in checkpoints:
            hook.state_dict()
    if pause is not None:
        start_a_sync(hook)
        time.sleep(pause)
        die()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_the_log_equals_the_model(tmp_path, log_dir, seed):
    rng = random.Random(seed)
    model, saved, start = {}, [0], 0
    for attempt in range(8):
        stop = start + rng.randrange(60)
        checkpoints = [step for step in range(start + 1, stop + 1) if rng.random() < 0.06]
        until_killed(run_attempt, tmp_path, attempt, start, stop, checkpoints, rng.random() ** 3 * 0.01)
        model.update({step: values_at(attempt, step) for step in range(start, stop)})
        saved = [step for step in saved if step <= start] + checkpoints
        start = saved[-1] if rng.random() < 0.7 or not checkpoints else rng.choice(saved)
        model = {step: values for step, values in model.items() if step < start}
        if event_files(log_dir) and rng.random() < 0.25:
            with event_files(log_dir)[-1].open("ab") as file:
                file.write(rng.choice([bytes(50), rng.randbytes(rng.randrange(1, 40))]))
        if rng.random() < 0.25 and (log_dir / "vissl_tb.index").exists():
            os.remove(log_dir / "vissl_tb.index")
    Child(run_attempt, tmp_path, 8, start, start + 20, [], None).result()
    model.update({step: values_at(8, step) for step in range(start, start + 20)})

    expected = {tag: [(step, it[tag]) for step, it in sorted(model.items()) if tag in it] for tag in TAGS}
    assert all(expected.values())
    assert curves(log_dir) == expected
    assert {tag: vissl_tb.read_scalars(log_dir)[tag] for tag in TAGS} == expected
    assert {tag: csv_curve(log_dir, tag) for tag in TAGS} == expected


def live_once(folder, number, steps, start, ending, options):
    hook = vissl_tb.TensorboardHook(folder, csv="ordered" not in options, **options)
    hook.on_start(start)
    for step in steps:
        hook.log(step, {"loss": -1}, reduce=None)  # which the repeat replaces
        hook.log(step, {"loss": 1000 * number + step}, reduce=None)
    hook.flush()
    if ending is not None:
        time.sleep(ending)
        start_a_sync(hook)
        time.sleep(ending / 10)
        die()
    hook.close()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_branches_reruns_repeats_and_any_order_equal_the_model(tmp_path, log_dir, seed):
    rng, runs, finished, must_be_kept = random.Random(seed), {"": {}}, set(), []

    def live(number, name, start, is_killed):
        options = {"": {}, "scores": {"run_name": name, "ordered": False}}.get(name, {"branch": name})
        curve = runs.setdefault(name, {step: it for step, it in runs[""].items() if name != "scores"})
        if start is not None and name in finished and max(curve, default=-1) > start:
            must_be_kept.append((name, sorted(curve.items())))
        steps = rng.sample(range(50), 4) if start is None else range(start, start + rng.randint(1, 20))
        for step in [step for step in curve if start is not None and step >= start]:
            del curve[step]
        curve.update({step: 1000 * number + step for step in steps})
        ending = rng.random() ** 3 * 0.02 if is_killed else None
        Child(live_once, tmp_path, number, steps, start, ending, options).result(-9 * is_killed)
        finished.discard(name) if is_killed else finished.add(name)

    for number in range(12):
        # The parent comes first, since a copy that a kill has put off takes it as it is by then.
        name = rng.choice(["", "scores"] if number < 5 else ["a", "b", "scores"]) if number else ""
        end = max(runs.get(name, runs[""]), default=0)
        start = None if name == "scores" else rng.choice([0, rng.randint(0, end + 1), end + 1])
        live(number, name, start, is_killed=rng.random() < 0.6)
    for name in [name for name in ("", "a", "b") if name in runs][::-1]:
        live(12, name, max(runs[name]) + 1, is_killed=False)

    for name, curve in must_be_kept:
        assert curve in [vissl_tb.read_scalars(it).get("loss") for it in (log_dir / name).glob("earlier-*")]
    assert not list(log_dir.rglob("aside-*"))
    for name, curve in runs.items():
        assert curve and vissl_tb.read_scalars(log_dir / name)["loss"] == sorted(curve.items())
        found = curves(log_dir / name)["loss"]
        assert (
            [point for point in found if point[1] >= 0] == sorted(curve.items()) == list(dict(found).items())
        )
        if name in ("", "a", "b"):
            assert dict(csv_curve(log_dir / name, "loss")) == curve
