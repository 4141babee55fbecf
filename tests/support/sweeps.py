"""Makes the logs of a small sweep, with made-up curves and a clock that runs in hours."""

import contextlib
import math
import random
import socket
import sys
import time
from unittest import mock

import vissl_tb

from support.children import Child, die

STEPS = 600
HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$</svg>"


def attempt(folder, clock, rate, seed, start, end, ending):
    socket.gethostname = lambda: f"node{seed}"
    process = mock.Mock(create_time=lambda: clock[0] - 240)
    sys.argv = ["train.py", f"--lr={rate:g}", f"--seed={seed}"]
    clocks = mock.patch.multiple(time, time=lambda: clock[0], perf_counter=lambda: clock[0])
    with clocks, mock.patch("psutil.Process", lambda: process):
        hook = vissl_tb.TensorboardHook(folder, job_id="job", log_frequency=5, log_totals=True)
        with contextlib.suppress(MemoryError), hook:
            hook.log_hparams({"lr": rate, "seed": seed, "model": {"layers": 12}})
            hook.on_start(start, max_steps=STEPS)
            hook.flush()  # before the clock runs away
            for step in range(start, end):
                clock[0] += 12
                noise = random.Random(1000 * seed + step).gauss(0, 0.04)
                loss = 2 + 0.05 * seed + 0.3 * abs(math.log10(rate) + 3) + 3 / (1 + step * rate**0.5) + noise
                is_nan = ending == "diverged" and step > end - 40
                hook.on_step(step, {"train/loss": math.nan if is_nan else loss}, batch_size=8, tokens=4096)
                if step % 50 == 49:
                    hook.log(step, {"val/loss": loss + 0.1, "val/accuracy": 1.5 / loss})
                if step % 100 == 99:
                    hook.state_dict()
                    clock[0] += 90
            if ending == "killed":
                hook.flush()
                die()
            if ending == "failed":
                raise MemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def job(folder, rate=1e-3, seed=0, ending="finished", preempted=False):
    began, start = time.time() - 40_000, 0
    if preempted:
        Child(attempt, folder, [began], rate, seed, 0, 270, "killed").result(-9)
        began, start = began + 4500, 200
    end = STEPS if ending == "finished" else 430
    Child(attempt, folder, [began], rate, seed, start, end, ending).result(-9 * (ending == "killed"))


def sweep(folder):
    """Three rates by two seeds. One job has failed, one has diverged, and one was preempted."""
    for rate in (1e-4, 1e-3, 1e-2):
        for seed in (0, 1):
            ending = {(1e-2, 0): "diverged", (1e-4, 1): "failed"}.get((rate, seed), "finished")
            job(folder / f"lr{rate:g}-seed{seed}", rate, seed, ending, preempted=(rate, seed) == (1e-3, 0))


def hostile_job(folder):
    """A failed job with markup in a tag, a hyperparameter, an alert and a traceback."""
    with contextlib.suppress(ValueError), vissl_tb.TensorboardHook(folder, job_id="job") as hook:
        hook.on_start(0)
        hook.log_hparams({HOSTILE: HOSTILE})
        hook.log(0, {HOSTILE: 1.0})
        hook.alert(HOSTILE)
        raise ValueError(f"{HOSTILE}<script>alert(1)</script>")
