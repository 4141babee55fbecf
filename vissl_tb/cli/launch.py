"""The command `vissl-tb launch`, which runs a config's entry point on SLURM or on this machine."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from vissl_tb.common.reporting import InputError
from vissl_tb.config import load_config
from vissl_tb.config.checking import options_of
from vissl_tb.config.options import Options
from vissl_tb.launching import submit as launcher
from vissl_tb.launching.follow import follow_slurm
from vissl_tb.launching.foreground import entry_point, run_locally


@click.command()
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--wait", is_flag=True, help="Follow a SLURM job to its end, through any requeues.")
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
def launch(config: str, overrides: tuple[str, ...], wait: bool, dry_run: bool) -> None:
    """Run the config's ENTRYPOINT on SLURM, or on this machine.

    \b
    Examples:
      vissl-tb launch train.yaml LOG_FREQUENCY=1
      vissl-tb launch train.yaml SLURM.USE_SLURM=true SLURM.PARTITION=low --wait
    """
    cfg = load_config(config, overrides)
    function = entry_point(cfg, config)
    options = options_of(cfg)
    if dry_run:
        if not cfg.SLURM.USE_SLURM:
            click.echo(
                "SLURM.USE_SLURM is false, so a launch would run here. With it, the script is:", err=True
            )
        click.echo(launcher.batch_script(cfg))
        return
    if cfg.SLURM.USE_SLURM:
        try:
            job = launcher.launch(function, cfg)
        except (FailedJobError, FailedSubmissionError) as error:
            raise click.ClickException(f"sbatch refused the job: {error}") from None
        _announce(job, options, to_slurm=True)
        click.echo(_describe_time_limit(cfg.SLURM))
        failure = _follow(job) if wait else None
    else:

        def watch(job: "submitit.Job[Any]") -> Callable[[], None]:
            _announce(job, options, to_slurm=False)
            return _output_streamer(job)

        job, failure = run_locally(function, cfg, watch)
    if failure is not None:
        raise click.ClickException(f"job {job.job_id} failed: {failure}")
    if wait or not cfg.SLURM.USE_SLURM:
        click.echo(f"Job {job.job_id} completed")


def _describe_time_limit(slurm: Any) -> str:
    if limit := slurm.ADDITIONAL_PARAMETERS.get("time"):
        return f"Time limit: {limit}, from SLURM.ADDITIONAL_PARAMETERS"
    hours, minutes = divmod(launcher.time_limit_minutes(slurm), 60)
    return f"Time limit: {hours} h {minutes} min, the sum of SLURM.TIME_HOURS and SLURM.TIME_MINUTES"


def _announce(job: "submitit.Job[Any]", options: Options, *, to_slurm: bool) -> None:
    """Print the job's id, and where its output and its log will be."""
    click.echo(f"Submitted job {job.job_id}")
    click.echo(f"Output: {job.paths.stdout}")
    if not options.enabled:
        click.echo("Log directory: none, as HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD is false")
        return
    with suppress(InputError):  # the job will report it
        followed = " (unless it follows a checkpoint)" if options.follow_checkpoint else ""
        click.echo(f"Log directory: {launcher.log_directory_of(job, options, to_slurm=to_slurm)}{followed}")


def _output_streamer(job: "submitit.Job[Any]") -> Callable[[], None]:
    """Return a function that prints what rank 0 has written since the last call."""
    offsets = {(job.paths.stdout, sys.stdout): 0, (job.paths.stderr, sys.stderr): 0}

    def stream() -> None:
        for (path, target), offset in offsets.items():
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                target.buffer.write(file.read())
                target.flush()
                offsets[path, target] = file.tell()

    return stream


def _follow(job: "submitit.Job[Any]") -> str | None:
    """Show a SLURM job's output and state until it ends, and return why it failed, or None."""
    stream, shown = _output_streamer(job), ""

    def show(state: str) -> None:
        nonlocal shown
        stream()
        if state != shown:
            click.echo(f"Job {job.job_id} is {state}", err=True)
        shown = state

    try:
        return follow_slurm(job, show)
    except KeyboardInterrupt:
        click.echo(f"The job goes on. To end it: scancel {job.job_id}", err=True)
        raise
