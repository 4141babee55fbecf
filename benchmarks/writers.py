"""Side by side with torch's `SummaryWriter` and tensorboardX. Each time runs through `close()`."""

import io
import itertools
import os
import random
import subprocess
import sys
import time
from contextlib import redirect_stderr
from functools import partial
from statistics import median

import tensorboardX
import torch
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from benchmarks.measuring import duration, seconds_of

from support.children import Child
from support.logs import accumulator, curves

TAGS = [f"Training/metric_{index}" for index in range(20)]
PEERS = {"torch": SummaryWriter, "tensorboardX": tensorboardX.SummaryWriter}

_folders = itertools.count()


def timed(scratch, kind, work):
    """Seconds in `work` and in all, and the log. `kind` is a peer, `hook` or `writer`."""
    folder = scratch / str(next(_folders))
    started = time.perf_counter()
    if kind in PEERS:
        logger = PEERS[kind](str(folder), max_queue=1000)
    elif kind == "writer":
        logger = vissl_tb.open_writer(folder, start_step=0, job_id="job")
    else:
        logger = vissl_tb.TensorboardHook(folder, job_id="job", log_frequency=1)
        logger.on_start(0)
    on_this_thread = seconds_of(lambda: work(logger))
    logger.close()
    return (
        on_this_thread,
        time.perf_counter() - started,
        folder if kind in PEERS else folder / "tb_logs" / "job",
    )


def race(scratch, entrants, content, turns=3):
    """Each entrant's median times. They take turns, and their logs must have the same `content`."""

    def turn(kind, work):  # ours are so short that one pause of the machine would decide
        tries = [timed(scratch, kind, work) for _ in range(1 if kind in PEERS else 5)]
        return sorted(tries, key=lambda it: it[1])[len(tries) // 2]

    rounds = [{name: turn(*entrant) for name, entrant in entrants.items()} for _ in range(turns)]
    first, *others = (content(log) for _, _, log in rounds[0].values())
    assert first and all(other == first for other in others)
    return {name: [median(it[name][column] for it in rounds) for column in (0, 1)] for name in entrants}


def row(work, times, ours, target, per=1, column=1):
    peer = min(PEERS, key=lambda name: times[name][column])
    own, theirs = times[ours][column] / per, times[peer][column] / per
    return work, duration(own), f"{peer}: {duration(theirs)}", f"{theirs / own:.3g}x", target


def scalars(scratch, steps=5000):
    def one_by_one(writer):
        for step, metrics in enumerate(values):
            for tag, value in metrics.items():
                writer.add_scalar(tag, value, step)

    def by_step(hook):
        for step, metrics in enumerate(values):
            hook.log(step, metrics)

    entrants = {**{name: (name, one_by_one) for name in PEERS}, "hook": ("hook", by_step)}
    values = [{tag: random.random() for tag in TAGS} for _ in range(steps)]
    times = race(scratch, {**entrants, "writer": ("writer", one_by_one)}, curves)
    yield row("20 floats through `hook.log`, per step", times, "hook", "110x", steps)
    yield row("The same, on the training thread", times, "hook", "200x", steps, column=0)
    yield row("`writer.add_scalar`, per call", times, "writer", "50x", 20 * steps)
    values = [{tag: torch.rand(()) for tag in TAGS} for _ in range(steps)]
    yield row("20 one-element CPU tensors, per step", race(scratch, entrants, curves), "hook", "25x", steps)


def _under_run(scratch, steps):
    """Race torch's writer before and after the swap, which cannot be undone and so needs its own process."""

    def one_by_one(writer):
        for step in range(steps):
            for tag in TAGS:
                writer.add_scalar(tag, step + 0.5, step)

    from vissl_tb.patches import patch  # not at the top, since `--against` revisions lack it

    torch.set_num_threads(1)
    stock = [timed(scratch, "torch", one_by_one) for _ in range(3)]
    patch(torch.utils.tensorboard.writer)
    with redirect_stderr(io.StringIO()):
        ours = [timed(scratch, "torch", one_by_one) for _ in range(3)]
    assert curves(ours[0][2]) == curves(stock[0][2]) != {}
    return [median(took for _, took, _ in turns) / (len(TAGS) * steps) for turns in (ours, stock)]


def under_run(scratch, steps=5000, starts=40):
    from vissl_tb.injection import swap_variables

    ours, stock = Child(_under_run, scratch, steps).result()
    work = "torch's `add_scalar` under `vissl-tb run`, per call"
    yield work, duration(ours), f"torch: {duration(stock)}", f"{stock / ours:.3g}x", "10x"
    # As after `pip install`, the modules are compiled once.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "cache")}
    plain, swapped = [], []
    for _ in range(starts):
        for times, variables in ((plain, {}), (swapped, swap_variables(None))):
            start = partial(subprocess.run, [sys.executable, "-c", ""], env={**env, **variables})
            times.append(seconds_of(start))
    ours, stock = median(swapped), median(plain)
    work = "Starting Python under `vissl-tb run`"
    yield work, duration(ours), f"without: {duration(stock)}", f"{1e3 * (ours - stock):+.2f} ms", "under 5 ms"


def histograms(scratch):
    # As in a ResNet-50: a third of the tensors hold nearly all of the values.
    sizes = [512] * 108 + [(index % 7 + 1) * 120_000 for index in range(52)]
    tensors = [torch.randn(size) * 0.02 for size in [*sizes, 25_000_000 - sum(sizes)]]

    def work(writer):
        for index, tensor in enumerate(tensors):
            writer.add_histogram(f"layer_{index}", tensor, 0)

    def content(log):
        found = accumulator(log)
        first = {tag: found.Histograms(tag)[0].histogram_value for tag in found.Tags()["histograms"]}
        return {tag: (it.min, it.max, sum(it.bucket)) for tag, it in first.items()}

    times = race(scratch, {name: (name, work) for name in (*PEERS, "writer")}, content, turns=15)
    yield row("Histograms of 25 M float32 in 161 tensors", times, "writer", "12x")


def training_loop(scratch, pairs=1000, steps=4):
    """Short blocks with and without logging take turns, so that drift in the machine cancels.

    All of the writer thread's CPU time is added to the logged steps, as if none of it overlapped them.
    """
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    # The hook watches only one of them, so that this cost counts too.
    watched, unwatched = (torch.optim.SGD(model.parameters(), lr=0.0) for _ in range(2))
    metrics = dict.fromkeys(TAGS, 0.5)

    def train(first_step, hook):
        optimizer = watched if hook else unwatched
        started = time.perf_counter()
        for step in range(first_step, first_step + steps):
            optimizer.zero_grad()
            metrics[TAGS[0]] = loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            if hook:
                hook.on_step(step, metrics, batch_size=32)
        return (time.perf_counter() - started) / steps

    def other_threads():
        return time.process_time() - time.thread_time()

    samples, batch_size, rounds = torch.randn(20_000, 256), 256.0, []
    before = other_threads()
    with vissl_tb.TensorboardHook(scratch, log_frequency=1) as hook:
        hook.on_start(0, optimizer=watched, max_steps=pairs * steps)
        for pair in range(pairs):
            inputs = samples[: int(batch_size)]
            rounds.append(
                {it: train(pair * steps, it) for it in ((None, hook) if pair % 2 else (hook, None))}
            )
            batch_size *= (0.01 / rounds[-1][None]) ** 0.05  # keeps a step at 10 ms
    behind = (other_threads() - before) / (pairs * steps)
    assert len(curves(hook.log_dir)[TAGS[0]]) == pairs * steps
    bare, added = median(took[None] for took in rounds), median(took[hook] - took[None] for took in rounds)
    ours = f"+{duration(added)}, and {duration(behind)} in the background"
    work = "A training step with 20 scalars"
    yield work, ours, f"no logging: {duration(bare)}", f"{(added + behind) / bare:+.2%}", "+1.0%"


def on_step(scratch, steps=1500):
    """Time the call alone: after a real step, which empties the CPU's caches, and in a tight loop."""
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(512, 256)
    metrics, cold = dict.fromkeys(TAGS, 0.5), []

    def tight(first):
        for step in range(first, first + 1000):
            hook.on_step(step, metrics, batch_size=32)

    with vissl_tb.TensorboardHook(scratch, log_frequency=1) as hook:
        hook.on_start(0, optimizer=optimizer, max_steps=10**6)
        for step in range(steps):
            metrics[TAGS[0]] = loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            started = time.perf_counter()
            hook.on_step(step, metrics, batch_size=32)
            cold.append(time.perf_counter() - started)
        warm = (
            median(seconds_of(partial(tight, first)) for first in range(steps, steps + 31_000, 1000)) / 1000
        )
    for work, took in (("`on_step` after a real step", median(cold)), ("`on_step` in a tight loop", warm)):
        yield work, duration(took), "", duration(took), ""


def _writer_for_each_point(scratch, count):
    def times_in(folder):
        def log_one(step):
            writer = SummaryWriter(str(scratch / folder))
            writer.add_scalar("loss", 0.5, step)
            writer.close()

        return [seconds_of(partial(log_one, step)) for step in range(count)]

    from vissl_tb.patches import patch

    stock = times_in("stock")
    patch(torch.utils.tensorboard.writer)
    with redirect_stderr(io.StringIO()):
        ours = times_in("ours")
    assert len(vissl_tb.read_scalars(scratch / "ours")["loss"]) == count
    return median(ours[-count // 10 :]), median(ours[: count // 10]), median(stock)


def writer_for_each_point(scratch, count=1000):
    last, first, stock = Child(_writer_for_each_point, scratch, count).result()
    work, result = "A writer for each of 1,000 points, under `run`", f"{last / stock:.2g}x the time"
    yield (
        work,
        duration(last),
        f"torch: {duration(stock)}; at first: {duration(first)}",
        result,
        "3x, and flat",
    )


def section(scratch, count=100_000):
    def work():
        for _ in range(count):
            with hook.section("data"):
                pass

    with vissl_tb.TensorboardHook(scratch) as hook:
        hook.on_start(0)
        took = duration(median(seconds_of(work) for _ in range(5)) / count)
    yield "A section", took, "", took, "under 3 µs"
