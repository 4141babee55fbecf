"""Runs a config's entry point on this machine, for a command that waits until it has ended."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import submitit

from vissl_tb.cluster.environment import changed_environment
from vissl_tb.cluster.signals import ignoring_ctrl_c, treat_term_as_ctrl_c
from vissl_tb.cluster.task import EntryPoint
from vissl_tb.config import ConfigError
from vissl_tb.launching.follow import follow_local
from vissl_tb.launching.submit import launch


def entry_point(cfg: Any, file: str) -> EntryPoint:
    """Return the config's `ENTRYPOINT`. As with `python -m`, its module may be in the current folder."""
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
    """Run a job to its end, and return it together with why it failed, or None.

    `watch(job)` is called once, and returns a function that is called again and again while the job runs.
    """
    treat_term_as_ctrl_c()
    # Inherited by submitit's controller, which would answer Ctrl-C with a traceback.
    with ignoring_ctrl_c():
        with changed_environment({"SUBMITIT_LOG_LEVEL": os.environ.get("SUBMITIT_LOG_LEVEL", "CRITICAL")}):
            job = launch(function, cfg)
        on_poll = watch(job)

    return job, follow_local(job, on_poll, grace_sec)
