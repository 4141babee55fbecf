"""Random sequences of log, checkpoint, kill and resume, against a dict."""

import os
import random
import time

import pytest

import vissl_tb

from support.children import Child, die, until_killed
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
        hook._attempt.log.ask(2, 10)  # sets the writer off, so that the kill lands in the middle of its work
        time.sleep(pause)
        die()


@pytest.mark.parametrize("seed", range(12))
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
