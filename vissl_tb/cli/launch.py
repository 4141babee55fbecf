"""The command `vissl-tb launch`, which runs a config's job or a sweep, on SLURM or on this machine."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import click
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.text import printable
from vissl_tb.launching.follow import follow_local, follow_slurm, start_locally
from vissl_tb.launching.submit import (
    JobSpec,
    batch_script,
    executor_for,
    snapshots_for,
    submit,
    time_limit_minutes,
)
from vissl_tb.launching.sweep import Decision, decide, jobs_to_launch, one_launch_at_a_time


class _TakesACommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if args[end:] == ["--"]:
            raise click.UsageError("a command must follow --", ctx)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = args[end + 1 :]
        return rest


@click.command(cls=_TakesACommand)
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]... [-- COMMAND...]")
@click.option("-m", "--multirun", is_flag=True, help="Run each combination of values, as in LR=0.1,0.3.")
@click.option("--force", is_flag=True, help="Submit even a job that is finished, queued or running.")
@click.option("--wait", is_flag=True, help="Follow SLURM jobs to their end, through any requeues.")
@click.option("--dry-run", is_flag=True, help="Submit nothing. Print the batch script, or a sweep's plan.")
def launch(
    config: str,
    overrides: tuple[str, ...],
    command: list[str],
    multirun: bool,
    force: bool,
    wait: bool,
    dry_run: bool,
) -> None:
    """Run the config's ENTRYPOINT or a COMMAND, on SLURM or on this machine.

    Give a sweep's command again to submit only the jobs that are missing, have failed or have changed.
    In a COMMAND, {dir} is the job's checkpoint folder, and {KEY} is that config value.

    \b
    Examples:
      vissl-tb launch train.yaml SLURM.USE_SLURM=true SLURM.PARTITION=low --wait
      vissl-tb launch train.yaml --multirun LR=1e-3,3e-3 SEED=0,1
      vissl-tb launch train.yaml --multirun LR=0.1,0.3 -- python train.py --lr {LR} --out {dir}
    """
    with _each_warning_once():
        specs = jobs_to_launch(config, overrides, command, multirun=multirun)
        if dry_run and not multirun:
            if not specs[0].settings["USE_SLURM"]:
                click.echo(
                    "SLURM.USE_SLURM is false, so a launch would run here. With it, the script is:", err=True
                )
            click.echo(batch_script(specs[0].cfg))
            return
        launching = _Launch(specs, multirun=multirun, force=force)
        if dry_run:
            for spec, decision in zip(specs, decide(specs, multirun=True, force=force), strict=True):
                _tell(spec, "would submit" if decision.submits else "would leave", decision)
            return
        launching.submit_to_slurm(wait=wait)
        launching.run_here()
    if launching.failures:
        raise click.ClickException("\n".join(launching.failures))


class _Launch:
    """Starts the jobs of one command, says what it does, and collects their `failures`."""

    def __init__(self, specs: Sequence[JobSpec], *, multirun: bool, force: bool) -> None:
        self._executors = {spec: executor_for(spec.settings) for spec in specs}  # this refuses a bad one
        self._multirun, self._force = multirun, force
        self._snapshots = cache(lambda: snapshots_for(specs))  # all at once, before the first job starts
        self.failures: list[str] = []

    def submit_to_slurm(self, *, wait: bool) -> None:
        arrays, submitted = defaultdict(list), []
        with one_launch_at_a_time():
            chosen = self._choose([spec for spec in self._executors if spec.settings["USE_SLURM"]])
            for spec in chosen:  # the tasks of an array have the same resources and code
                executor = self._executors[spec]
                arrays[executor.folder, repr(executor.parameters), self._snapshots().get(spec)].append(spec)
            for (_, _, snapshot), specs in arrays.items():
                executor = self._executors[specs[0]]
                try:
                    jobs = submit(specs, executor, snapshot)
                except (FailedJobError, FailedSubmissionError) as error:
                    again = " The same command submits what is missing." * self._multirun
                    raise click.ClickException(f"sbatch refused the job: {error}{again}") from None
                for spec, job in zip(specs, jobs, strict=True):
                    self._announce(spec, job, chosen[spec])
                    submitted.append((job, getattr(executor, "cluster", "")))
                click.echo(_describe_time_limit(specs[0].cfg["SLURM"]))
        for job, cluster in submitted if wait else ():
            self._note_end(job, _follow(job, cluster))

    def run_here(self) -> None:
        for spec in (it for it in self._executors if not it.settings["USE_SLURM"]):
            with one_launch_at_a_time():  # decided only now, as another command may have run it meanwhile
                if not (chosen := self._choose([spec])):
                    continue
                job = start_locally(spec, self._snapshots().get(spec))
            self._announce(spec, job, chosen[spec])
            self._note_end(job, follow_local(job, _output_streamer(job)))

    def _choose(self, specs: Sequence[JobSpec]) -> dict[JobSpec, Decision]:
        decisions = dict(zip(specs, decide(specs, multirun=self._multirun, force=self._force), strict=True))
        for spec, decision in decisions.items():
            if not (decision.submits or self._multirun):
                raise InputError(f"{decision.reason}. That job has the same config; --force submits another.")
            if not decision.submits:
                _tell(spec, "left", decision)
            if decision.is_in_doubt:
                self.failures = ["SLURM did not answer for some jobs. Give the same command again later."]
        return {spec: decision for spec, decision in decisions.items() if decision.submits}

    def _announce(self, spec: JobSpec, job: "submitit.Job[Any]", decision: Decision) -> None:
        """Print the job's id, and for a single job where its output and its log will be."""
        if self._multirun:
            _tell(spec, f"submitted as job {job.job_id}", decision)
            return
        click.echo(f"Submitted job {job.job_id}")
        click.echo(f"Output: {job.paths.stdout}")
        if not spec.options.enabled:
            click.echo("Log directory: none, as HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD is false")
            return
        followed = " (unless it follows a checkpoint)" if spec.options.follow_checkpoint else ""
        click.echo(f"Log directory: {spec.record_directory(job.job_id)}{followed}")

    def _note_end(self, job: "submitit.Job[Any]", failure: str | None) -> None:
        if failure is None:
            click.echo(f"Job {job.job_id} completed")
        else:
            self.failures.append(f"job {job.job_id} failed: {failure}")


def _tell(spec: JobSpec, action: str, decision: Decision) -> None:
    folder = os.path.relpath(spec.options.checkpoint_dir)
    folder = spec.options.checkpoint_dir if folder.startswith("..") else folder
    click.echo(printable(f"{folder}: {action} ({decision.reason})"))


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Drop repeats, since each job of a sweep has the same config file."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _describe_time_limit(slurm: Any) -> str:
    if limit := slurm.ADDITIONAL_PARAMETERS.get("time"):
        return f"Time limit: {limit}, from SLURM.ADDITIONAL_PARAMETERS"
    hours, minutes = divmod(time_limit_minutes(slurm), 60)
    return f"Time limit: {hours} h {minutes} min, the sum of SLURM.TIME_HOURS and SLURM.TIME_MINUTES"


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


def _follow(job: "submitit.Job[Any]", cluster: str) -> str | None:
    """Show a SLURM job's output and state until it ends, and return why it failed, or None."""
    stream, shown = _output_streamer(job), ""

    def show(state: str) -> None:
        nonlocal shown
        stream()
        if state != shown:
            click.echo(f"Job {job.job_id} is {state}", err=True)
        shown = state

    try:
        return follow_slurm(job, cluster, show)
    except KeyboardInterrupt:
        click.echo(f"The job goes on. To end it: scancel {job.job_id}", err=True)
        raise
