"""Scripts as lists of logged points, for the tests of inferred rewinds.

A point is (tag, step) or (folder, tag, step). Its value is its step plus a tenth of the attempt's number, so
a stale point cannot pass for a fresh one.
"""

import os
import time

import numpy as np

import vissl_tb

from support.children import Child, die


def loop(start, end, extra=lambda step: [], every=1):
    """Log `loss` and `lr` at the steps after `start`, each followed by that step's `extra` points."""
    return [
        point
        for step in range(start + 1, end + 1)
        for point in [("loss", step), ("lr", step)] * (step % every == 0) + extra(step)
    ]


def at(steps, tag):
    return lambda step: [(tag, step)] * (step in steps)


def each_tenth(*name):
    """Log on an axis of epochs, which have ten steps."""
    return lambda step: [(*name, step // 10)] * (step % 10 == 0)


def value_of(step, attempt):
    return float(np.float32(step + attempt / 10))


def play(folder, attempt, points, ending="close", **options):
    """Log the points with one writer for each folder."""
    named = [point if len(point) == 3 else ("", *point) for point in points]
    folders = options.pop("folders", None) or dict.fromkeys(name for name, _, _ in named)
    writers = {name: vissl_tb.SummaryWriter(folder / name, **options) for name in folders}
    for name, tag, step in named:
        writers[name].add_scalar(tag, value_of(step, attempt), step)
    if ending == "kill":
        time.sleep(0.05)
        for writer in writers.values():
            writer.flush()
        die()
    for writer in writers.values():
        writer.close()
    return os.getpid()


def play_attempts(folder, attempts, **options):
    """Run each attempt in a process of its own. All but the last are killed."""
    for number, points in enumerate(attempts):
        is_last = number == len(attempts) - 1
        work = lambda: play(folder, number, points, "close" if is_last else "kill", **options)  # noqa: B023, E731
        Child(work).result(0 if is_last else -9)


def expected_curves(surviving, folder=""):
    """Return the curves of each attempt's surviving points."""
    found = {}
    for attempt, points in enumerate(surviving):
        for name, tag, step in (point if len(point) == 3 else ("", *point) for point in points):
            if name == folder:
                found.setdefault(tag, []).append((step, value_of(step, attempt)))
    assert found
    return found
