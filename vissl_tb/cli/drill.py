"""`vissl-tb drill`"""

import random
import shutil
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from vissl_tb.analysis.comparison import Difference, differences, job_curves
from vissl_tb.analysis.curves import Curves, find_logs
from vissl_tb.cli.common import entry_point, ignore_option, rtol_option, run_locally
from vissl_tb.config import load_config
from vissl_tb.drill.interruption import Interrupted
from vissl_tb.log.storage.index import load_index
from vissl_tb.testing import fake_job

_JOB_ID = "1000"
_ON_A_LAPTOP = (
    "SLURM.USE_SLURM=false",
    "SLURM.LOG_FOLDER=.",
    "DISTRIBUTED.NUM_NODES=1",
    "HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD=true",
    "HOOKS.TENSORBOARD_SETUP.LOG_DIR=.",
    "HOOKS.TENSORBOARD_SETUP.JOB_RESOLVER=slurm",
)


@click.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--kills", type=click.IntRange(min=1), default=2, show_default=True)
@click.option(
    "--signal",
    "signal_name",
    type=click.Choice(["KILL", "TERM"], case_sensitive=False),
    default="KILL",
    help="KILL (the default), or the TERM that a preemption begins with.",
)
@click.option("--seed", default=0, show_default=True, help="Chooses the steps at which to kill.")
@rtol_option
@ignore_option
def drill(
    config: str,
    overrides: tuple[str, ...],
    kills: int,
    signal_name: str,
    seed: int,
    rtol: float,
    ignore: tuple[str, ...],
) -> None:
    """Prove that the config's ENTRYPOINT resumes exactly: run it unbroken and with kills, and compare."""
    cfg = load_config(config, [*overrides, *_ON_A_LAPTOP])
    function = entry_point(cfg, config)
    scratch = Path(tempfile.mkdtemp(prefix="vissl-tb-drill-"))
    unbroken, resumed = scratch / "unbroken", scratch / "resumed"
    try:
        click.echo("Running unbroken")
        if failure := _attempt(function, cfg, unbroken, 0):
            raise click.ClickException(f"the unbroken run failed: {failure}")
        reference = _curves(unbroken, ignore)
        if not reference:
            raise click.ClickException("the job logged nothing under CHECKPOINT.DIR that could be compared")
        steps = _kill_steps(reference, kills, seed)
        killed = _run_with_kills(function, cfg, resumed, steps, signal.Signals[f"SIG{signal_name.upper()}"])
        resumes = _resume_steps(resumed)
        if found := differences(reference, _curves(resumed, ignore), rtol):
            raise click.ClickException(
                f"the job does not resume exactly.\nFirst difference: "
                f"{found[0].describe('the unbroken run', 'the resumed run')}\n"
                f"Likely cause: {_likely_cause(found[0], resumes)}"
            )
        if not resumes:
            raise click.ClickException(
                "every attempt started from the beginning, so nothing was resumed. Save a checkpoint "
                f"under CHECKPOINT.DIR before step {steps[killed - 1]}, and pass its step to on_start."
            )
    except BaseException:
        click.echo(f"The runs are kept in {scratch}", err=True)
        raise
    shutil.rmtree(scratch, ignore_errors=True)
    points = sum(map(len, reference.values()))
    within = f", within rtol={rtol:g}" if rtol else ""
    click.echo(
        f"The job resumes exactly{within}: {len(reference)} tags and {points} points, over {killed} kills."
    )


def _attempt(function: Callable[[Any], Any], cfg: Any, folder: Path, restart_count: int) -> str | None:
    cfg = cfg.clone()
    cfg.CHECKPOINT.DIR = str(folder)
    folder.mkdir(exist_ok=True)
    with fake_job("slurm", _JOB_ID, restart_count=restart_count):
        return run_locally(function, cfg, grace_sec=5)[1]


def _curves(folder: Path, ignore: tuple[str, ...]) -> Curves:
    """Of every log in the checkpoint folder. The usual one's tags need no prefix."""
    found = job_curves(folder, ignore)
    return {name.removeprefix(f"tb_logs/{_JOB_ID}: "): curve for name, curve in found.items()}


def _kill_steps(reference: Curves, kills: int, seed: int) -> list[int]:
    """One in each of `kills` equal parts of the last two thirds of the run, short of its last point."""
    steps = [step for step, _ in max(reference.values(), key=len)]
    first, last = steps[len(steps) // 3], steps[max(0, len(steps) - 2)]
    generator = random.Random(seed)
    return [first + int((part + generator.random()) * (last - first) / kills) for part in range(kills)]


def _run_with_kills(
    function: Callable[[Any], Any], cfg: Any, folder: Path, steps: list[int], number: int
) -> int:
    """Returns how many kills there were."""
    for killed, step in enumerate(steps):
        click.echo(f"Running attempt {killed + 1}, with {signal.Signals(number).name} at step {step}")
        marker = folder.with_name(f"kill-{killed + 1}")
        failure = _attempt(Interrupted(function, step, number, marker), cfg, folder, killed)
        if failure is None:
            if not killed:
                raise click.ClickException("the job ended before it could be killed")
            click.echo(f"The job ended before it could be killed again, after {killed} of {len(steps)} kills")
            return killed
        if not marker.exists():
            raise click.ClickException(f"attempt {killed + 1} failed by itself: {failure}")
    click.echo(f"Running attempt {len(steps) + 1}, to the end")
    if failure := _attempt(function, cfg, folder, len(steps)):
        raise click.ClickException(f"attempt {len(steps) + 1} failed by itself: {failure}")
    return len(steps)


def _resume_steps(folder: Path) -> list[int]:
    """Where later attempts began, if that was after where the first did."""
    steps: set[int] = set()
    for log in find_logs(folder):
        attempts = load_index(log).ledger.attempts
        starts = [at.first_step if at.start_step is None else at.start_step for at in attempts]
        known = [start for start in starts if start is not None]
        steps.update(start for start in known if start > known[0])
    return sorted(steps)


def _likely_cause(difference: Difference, resumes: list[int]) -> str:
    if difference.second is None:
        return (
            "the point was not on disk when a checkpoint was saved, or start_step is too high. Log before "
            "saving, and call the hook's state_dict() or flush() when saving."
        )
    if difference.first is None:
        return "a resumed attempt logs at other steps; restore the step counter from the checkpoint."
    earlier = [step for step in resumes if step <= difference.step]
    if not earlier:
        return (
            "the job is not deterministic, as this is before any resume. Seed every generator, and use "
            "--ignore for timings or --rtol for rounding."
        )
    return (
        f"it follows the resume at step {earlier[-1]}, which points to optimizer, sampler or RNG state "
        "(or a scheduler's or a running mean's) that was not saved and restored. If the difference is "
        "only rounding, as with DDP on more than 2 ranks, use --rtol."
    )
