"""What several commands share."""

import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import submitit

from vissl_tb.analysis.curves import find_logs
from vissl_tb.cluster.environment import changed_environment
from vissl_tb.cluster.following import follow_local
from vissl_tb.cluster.launcher import launch
from vissl_tb.cluster.task import EntryPoint
from vissl_tb.config import ConfigError

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

rtol_option = click.option(
    "--rtol",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Relative tolerance. By default values must be equal.",
)
ignore_option = click.option(
    "--ignore", multiple=True, metavar="PATTERN", help="More tags that may differ, as in 'eval/*runtime'."
)


class BadInput(click.ClickException):
    exit_code = 2


def entry_point(cfg: Any, file: str) -> EntryPoint:
    """As with `python -m`, modules are also looked for in the current folder."""
    if not cfg.ENTRYPOINT:
        raise ConfigError(f"{file}: ENTRYPOINT is not set; it names the function to run, as in train:main")
    sys.path.insert(0, os.getcwd())
    module = cfg.ENTRYPOINT.partition(":")[0]
    try:
        found = importlib.util.find_spec(module) is not None
    except ImportError:
        found = False
    if not found and not (cfg.SLURM.USE_SLURM and cfg.SLURM.SETUP):  # SETUP may extend the path
        raise ConfigError(f"{file}: ENTRYPOINT names the module {module}, which cannot be found from here")
    return EntryPoint(cfg.ENTRYPOINT)


def run_locally(
    function: Callable[[Any], Any],
    cfg: Any,
    watch: Callable[["submitit.Job[Any]"], Callable[[], None]] = lambda job: lambda: None,
    grace_sec: float = 10,
) -> tuple["submitit.Job[Any]", str | None]:
    """The job, and why it failed. `watch(job)` gives a function that is called while it runs."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)
    # Inherited by submitit's controller, which would answer Ctrl-C with a traceback.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with changed_environment({"SUBMITIT_LOG_LEVEL": os.environ.get("SUBMITIT_LOG_LEVEL", "CRITICAL")}):
            job = launch(function, cfg)
        on_poll = watch(job)
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
    return job, follow_local(job, on_poll, grace_sec)


def logs_under(folder: Path) -> list[Path]:
    logs = find_logs(folder)
    if not logs:
        raise BadInput(f"there is no event file under {folder}")
    return logs


def job_of(log: Path, logs: list[Path]) -> Path:
    """The outermost of `logs` that holds `log`, which is then one of its sub-runs."""
    known = set(logs)
    return next(folder for folder in (*reversed(log.parents), log) if folder in known)
