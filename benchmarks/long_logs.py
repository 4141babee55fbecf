"""What must not grow with the length of a run, and reading back."""

import io
import shutil
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from statistics import median

from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from benchmarks.measuring import duration, megabytes, resident_sizes, seconds_of
from benchmarks.writers import TAGS, timed
from vissl_tb.cli import main

from support.children import Child, die, until_killed
from support.logs import accumulator, curves, event_files

METRICS = dict.fromkeys(TAGS, 0.5)


def _grow_and_die(folder, size):
    hook = vissl_tb.TensorboardHook(folder, job_id="job")
    hook.on_start(0)
    step = 0
    while not step or event_files(hook.log_dir)[0].stat().st_size < size:
        for step in range(step, step + 1000):  # noqa: B020
            hook.log(step, METRICS)
        step += 1
        hook.writer.flush()
    (folder / "steps").write_text(str(step))
    die()


def _infer(folder):
    def work():
        writer = vissl_tb.SummaryWriter(folder / "tb_logs" / "job")
        for own_step, tag in product((step, step + 1), TAGS):
            writer.add_scalar(tag, 1.5, own_step)
        writer.flush()

    step = int((folder / "steps").read_text()) - 200
    return seconds_of(work)


def _resume(folder):
    def work():
        hook.on_start(step)
        hook.log(step, METRICS)
        hook.flush()

    step = int((folder / "steps").read_text()) - 100
    hook = vissl_tb.TensorboardHook(folder, job_id="job")
    seconds = seconds_of(work)
    for step in range(step + 1, step + 100):  # noqa: B020
        hook.log(step, METRICS)
    hook.__exit__(None, MemoryError(), None)  # so that the next resume has a cause too
    return seconds


def resume(scratch):
    """The first resume after a SIGKILL, up to the first synced point."""
    took = {}
    for size in (10**7, 10**9):
        until_killed(_grow_and_die, scratch / str(size), size)
        took[size] = Child(_resume, scratch / str(size)).result()
        assert len(event_files(scratch / str(size) / "tb_logs" / "job")) == 1
    large, small = duration(took[10**9]), duration(took[10**7])
    yield "Resuming a 1 GB log", large, f"10 MB: {small}", large, "under 100 ms"
    large, small = (duration(Child(_infer, scratch / str(size)).result()) for size in (10**9, 10**7))
    yield "The same, with the step inferred", large, f"10 MB: {small}", large, "under 100 ms"


def _log_10_million(folder):
    with vissl_tb.TensorboardHook(folder, job_id="job") as hook, resident_sizes() as sizes:
        hook.on_start(0)
        for step in range(500_000):
            hook.log(step, dict.fromkeys(TAGS, step + 0.5))
    assert len(vissl_tb.read_scalars(hook.log_dir)[TAGS[0]]) == 500_000
    return max(sizes[: len(sizes) // 10]) - sizes[0], max(sizes) - sizes[0]


def memory(scratch):
    early, whole = Child(_log_10_million, scratch).result()
    result = f"+{megabytes(whole - early)}"
    yield (
        "Peak memory over 10 M scalars",
        megabytes(whole),
        f"the first tenth: {megabytes(early)}",
        result,
        "flat",
    )


def read(scratch, steps=5000):
    def fill(logger):
        for step in range(steps):
            for tag in TAGS:
                logger.add_scalar(tag, step + 0.5, step)

    for kind, name in (("writer", "our log"), ("torch", "torch's log")):
        log = timed(scratch, kind, fill)[2]
        assert vissl_tb.read_scalars(log) == curves(log) != {}
        ours, theirs = (
            median(seconds_of(lambda: reader(log)) for _ in range(5))  # noqa: B023
            for reader in (vissl_tb.read_scalars, accumulator)
        )
        work = f"`read_scalars` of 100,000 points in {name}"
        yield work, duration(ours), f"`EventAccumulator`: {duration(theirs)}", f"{theirs / ours:.3g}x", "15x"


def attempts(scratch, count=500, steps=200):
    for name, length in (("many", steps), ("one", count * steps)):
        with vissl_tb.TensorboardHook(scratch, job_id=name) as hook:
            for step in range(count * steps):
                if step % length == 0:
                    hook.on_start(step)
                hook.log(step, METRICS)
    logs = [scratch / "tb_logs" / name for name in ("many", "one")]
    many, one = (min(seconds_of(partial(vissl_tb.read_scalars, log)) for _ in range(3)) for log in logs)
    assert vissl_tb.read_scalars(logs[0])[TAGS[0]] == [(step, 0.5) for step in range(count * steps)]
    work = "`read_scalars` of 2 M points in 500 attempts"
    yield work, duration(many), f"in one: {duration(one)}", f"{many / one:.3g}x the time", "1.5x"


def compact(scratch, steps=2500):
    """A zigzag log of torch's: the second attempt redoes a fifth of the first."""
    for start in (0, steps * 4 // 5):
        with SummaryWriter(scratch / "old", max_queue=1000) as writer:
            for step, tag in product(range(start, start + steps), TAGS):
                writer.add_scalar(tag, step + 0.5, step)
    copy = partial(main, standalone_mode=False)
    with redirect_stdout(None):
        ours = median(
            seconds_of(partial(copy, ["compact", f"{scratch}/old", f"{scratch}/{it}"])) for it in range(5)
        )
    theirs = median(seconds_of(partial(accumulator, scratch / "old")) for _ in range(3))
    assert curves(scratch / "0") == vissl_tb.read_scalars(scratch / "old") != {}
    work = "`compact` of 100,000 points in torch's log"
    yield work, duration(ours), f"`EventAccumulator`: {duration(theirs)}", f"{theirs / ours:.3g}x", "5x"


def runs(scratch):
    with vissl_tb.TensorboardHook(scratch / "one", job_id="job") as hook:
        for start in (0, 50):
            hook.on_start(start)
            for step in range(start, start + 100):
                hook.on_step(step, METRICS)
    took = {}
    for count in (500, 5000):
        for job in range(count):
            shutil.copytree(hook.log_dir, scratch / str(count) / str(job))
        with redirect_stdout(io.StringIO()):
            took[count] = seconds_of(
                partial(main, ["runs", str(scratch / str(count))], standalone_mode=False)
            )
    ratio = f"{took[5000] / took[500]:.3g}x the time"
    yield "`runs` of 5,000 jobs", duration(took[5000]), f"500: {duration(took[500])}", ratio, "linear: 10x"
