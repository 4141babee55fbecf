"""The commands that people wait for: on many jobs, and as whole processes."""

import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from statistics import median

import psutil
import tbparse

import vissl_tb
from benchmarks.measuring import duration, megabytes, seconds_of
from benchmarks.writers import TAGS, timed
from vissl_tb.cli import main


def _job(folder, steps, rate=0.1):
    with vissl_tb.TensorboardHook(folder, job_id="job") as hook:
        hook.log_hparams({"lr": rate})
        hook.on_start(0, max_steps=steps)
        for step in range(steps):
            hook.log(step, dict.fromkeys(TAGS, rate + 1 / (step + 1)))
    return hook.log_dir


def _copies(logs, folder, count):
    """Copy with hard links, so that a thousand long logs need no room."""
    for number in range(count):
        shutil.copytree(logs[number % len(logs)], folder / str(number), copy_function=os.link)
    return folder


def _command(*arguments):
    with redirect_stdout(io.StringIO()):
        return seconds_of(partial(main, list(map(str, arguments)), standalone_mode=False))


def watch(scratch, count=5000, looks=200):
    from vissl_tb.watch.events import StateFile
    from vissl_tb.watch.watcher import Watcher

    jobs = _copies([_job(scratch / "one", 10)], scratch / "jobs", count)
    watcher = Watcher([jobs], StateFile(scratch / "state"), [], 120, print)
    first = seconds_of(watcher.look)
    later = median(seconds_of(watcher.look) for _ in range(5))
    yield (
        "`watch`: a look at 5,000 unchanged jobs",
        duration(later),
        f"the first: {duration(first)}",
        duration(later),
        "under 1 s",
    )
    few = _copies([jobs / "0"], scratch / "few", 50)
    watcher, sizes = Watcher([few], StateFile(scratch / "other"), [], 120, lambda line: None), []
    for look in range(3000):  # two days, with a job that comes and one that goes at each look
        (few / str(look)).rename(few / str(look + 50))
        watcher.look()
        sizes.append(psutil.Process().memory_info().rss)
    growth = f"+{megabytes(sizes[-1] - sizes[looks])}"
    yield (
        "`watch`: memory after 3,000 looks",
        megabytes(sizes[-1]),
        f"after {looks}: {megabytes(sizes[looks])}",
        growth,
        "flat",
    )


def sweep(scratch, count=1000):
    jobs = _copies([_job(scratch / str(rate), 5000, rate) for rate in (1, 2, 3)], scratch / "jobs", count)
    took = duration(_command("runs", jobs, f"--metric={TAGS[0]}:min", "--hparams", f"--sort={TAGS[0]}"))
    yield "A sweep's table of 1,000 runs of 100,000 points", took, "", took, "1.5 s"
    for work, options in (("`report` of those", []), ("The same, with `--group-by`", ["--group-by=lr"])):
        took = duration(_command("report", jobs, "-o", scratch / "report.html", *options))
        yield work, took, "", f"{took}, {(scratch / 'report.html').stat().st_size / 1e6:.1f} MB", "20 s, 5 MB"


def plot(scratch):
    words = [sys.executable, "-m", "vissl_tb", "plot", _job(scratch / "job", 100_000), f"--tag={TAGS[0]}"]
    run = partial(subprocess.run, words, capture_output=True, check=True)
    took = duration(median(seconds_of(run) for _ in range(3)))
    yield "`plot` of a run with 100,000 steps, as a process", took, "", took, "under 2 s"


def _fill(steps, writer):
    for step in range(steps):
        for tag in TAGS:
            writer.add_scalar(tag, step + 0.5, step)


def dataframe(scratch, steps=5000):
    for kind, name in (("writer", "our log"), ("torch", "torch's log")):
        log = timed(scratch, kind, partial(_fill, steps))[2]

        def theirs(log=log):
            return tbparse.SummaryReader(str(log), extra_columns={"wall_time", "dir_name"}).scalars

        assert len(vissl_tb.read_dataframe(log)) == len(theirs()) == steps * len(TAGS)
        own, other = (
            median(seconds_of(it) for _ in range(3)) for it in (partial(vissl_tb.read_dataframe, log), theirs)
        )
        work = f"`read_dataframe` of 100,000 points in {name}"
        yield work, duration(own), f"tbparse: {duration(other)}", f"{other / own:.3g}x", "10x"


def _rust_seconds(log):
    """Return how long TensorBoard's Rust server says that its first load has taken."""
    import tensorboard_data_server

    command = [tensorboard_data_server.server_binary(), f"--logdir={log}", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(
        [*command, "--reload=once", "--verbose"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = next(line for line in server.stderr if "Finished load cycle" in line)
        finally:
            server.kill()
    number, unit = re.search(r"\(([\d.]+)(m?s)\)", line).groups()
    return float(number) / (1000 if unit == "ms" else 1)


def rust(scratch, steps=50_000):
    log = timed(scratch, "torch", partial(_fill, steps))[2]
    assert len(vissl_tb.read_scalars(log)[TAGS[0]]) == steps
    ours = median(seconds_of(partial(vissl_tb.read_scalars, log)) for _ in range(5))
    theirs = median(_rust_seconds(log) for _ in range(5))
    work = "`read_scalars` of 1 M points in torch's log"
    yield (
        work,
        duration(ours),
        f"the Rust server's load: {duration(theirs)}",
        f"{theirs / ours:.3g}x",
        "ahead",
    )


def start_up(scratch, turns=21):
    _job(scratch / "job", 10)
    # As after `pip install`, the modules are compiled once.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "cache")}
    commands = [[sys.executable, "-m", "vissl_tb", "runs", scratch / "job"], [sys.executable, "-c", ""]]
    rounds = [
        [seconds_of(partial(subprocess.run, it, env=env, capture_output=True, check=True)) for it in commands]
        for _ in range(turns)
    ]
    ours, bare = (median(times) for times in zip(*rounds, strict=True))
    yield (
        "`vissl-tb runs` on one job, as a process",
        duration(ours),
        f"bare Python: {duration(bare)}",
        f"+{ours - bare:.3f} s",
        "+0.15 s",
    )


def stitch(scratch):
    log, took = _job(scratch / "one", 10), {}
    for count in (300, 3000):
        took[count] = _command(
            "compact", _copies([log], scratch / str(count), count), scratch / f"{count}-copy", "--stitch"
        )
    yield (
        "`compact --stitch` of 3,000 jobs",
        duration(took[3000]),
        f"300: {duration(took[300])}",
        f"{took[3000] / took[300]:.3g}x the time",
        "linear: 10x",
    )


def launch(scratch):
    from support.projects import commit_all, make_project, write
    from support.slurm import Slurm, missing_programs

    if missing_programs():
        return
    make_project(scratch)
    write(scratch, {f"package/{number // 50}/{number}.py": f"X = {number}\n" * 500 for number in range(2000)})
    commit_all(scratch)
    words = [sys.executable, "-m", "vissl_tb", "launch", "job.yaml", "--multirun", "SEED=range(100)"]
    words += ["SLURM.USE_SLURM=true", "SLURM.ADDITIONAL_PARAMETERS.hold=true"]
    slurm = Slurm()
    slurm.env["XDG_STATE_HOME"] = str(scratch / ".state")
    try:
        slurm.start()
        first, again = (duration(seconds_of(partial(slurm.run, *words, cwd=scratch))) for _ in range(2))
        assert len(slurm.run("squeue", "-hr").stdout.splitlines()) == 100
    finally:
        slurm.stop()
    assert len(list(scratch.glob(".state/vissl_tb/code/*"))) == 1
    yield "`launch` of 100 jobs from 2,000 files, on SLURM", first, f"again: {again}", first, "under 5 s"


def readers(scratch, steps=25_000):
    """Time the commands against `read_dataframe`, which does little beside decoding."""
    ours, torchs = (timed(scratch, kind, partial(_fill, steps))[2] for kind in ("writer", "torch"))
    many = _copies([timed(scratch, "torch", partial(_fill, 500))[2]], scratch / "many", 100)
    for name, log in (("our log", ours), ("torch's log", torchs), ("100 short logs of torch's", many)):
        vissl_tb.read_dataframe(log)
        frame = median(seconds_of(partial(vissl_tb.read_dataframe, log)) for _ in range(3))
        for words, target in ((["runs"], "1x"), (["export", "-o", scratch / "table.csv"], "3x")):
            took = median(_command(words[0], log, *words[1:]) for _ in range(3))
            against = f"`read_dataframe`: {duration(frame)}"
            yield f"`{words[0]}` of {name}", duration(took), against, f"{took / frame:.2g}x the time", target
