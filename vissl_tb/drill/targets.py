"""The two kinds of job that a drill can run: a config's entry point, or any command."""

import os
import re
import subprocess
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil

from vissl_tb.common.reporting import InputError
from vissl_tb.config import load_config
from vissl_tb.injection import swap_variables
from vissl_tb.launching.follow import follow_local, start_locally
from vissl_tb.launching.submit import JobSpec, entry_point

_ON_A_LAPTOP = (
    "SLURM.USE_SLURM=false",
    "SLURM.LOG_FOLDER=.",
    "DISTRIBUTED.NUM_NODES=1",
    "HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD=true",
    "HOOKS.TENSORBOARD_SETUP.LOG_DIR=.",
    "HOOKS.TENSORBOARD_SETUP.JOB_RESOLVER=slurm",
)
_SLURM_RANK_VARIABLES = re.compile(r"SLURM_(PROCID|LOCALID|NODEID|NTASKS|STEP_NUM_TASKS)")
_TOKEN_VARIABLE = "VISSL_TB_DRILL_TOKEN"


class DrillTarget(Protocol):
    """A job that can be run again and again in one folder."""

    folder_name: str  # what its user calls the checkpoint folder

    def attempt(self, folder: Path) -> str | None:
        """Run the job once, and return why it failed, or None."""


class ConfiguredJob:
    """A config's entry point, which runs under submitit's local executor."""

    folder_name = "CHECKPOINT.DIR"

    def __init__(self, config: str, overrides: Sequence[str]) -> None:
        if config.endswith((".py", ".sh")):
            raise InputError(
                f"{config} is no config; to drill a script, write `drill -- python {config} {{dir}}`"
            )
        self._cfg = load_config(config, [*overrides, *_ON_A_LAPTOP])
        self._function = entry_point(self._cfg, config)

    def attempt(self, folder: Path) -> str | None:
        cfg = self._cfg.clone()
        cfg.CHECKPOINT.DIR = str(folder)
        return follow_local(start_locally(JobSpec(cfg, self._function)), grace_sec=5)


class Command:
    """A command line with `{dir}` in it. It runs as under `vissl-tb run --checkpoint-dir {dir}`.

    However an attempt ends, none of its processes is left.
    """

    folder_name = "{dir}"

    def __init__(self, words: Sequence[str]) -> None:
        if not any(self.folder_name in word for word in words):
            raise InputError("the command must have {dir} in place of its folder for checkpoints and logs")
        self._words = words

    def attempt(self, folder: Path) -> str | None:
        words = [word.replace(self.folder_name, str(folder)) for word in self._words]
        # The command starts its own ranks, and a launcher would believe the fake job's.
        env = {name: it for name, it in os.environ.items() if not _SLURM_RANK_VARIABLES.fullmatch(name)}
        env.update(swap_variables(folder))
        env[_TOKEN_VARIABLE] = token = uuid.uuid4().hex
        output = folder.with_name(f"{folder.name}.txt")
        with output.open("ab") as file:
            process = subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        try:
            code = process.wait()
        finally:
            process.kill()
            _end_processes_with(token)
        if not code:
            return None
        with output.open("rb") as file:
            file.seek(max(0, output.stat().st_size - 3000))
            last_lines = file.read().decode(errors="replace").splitlines()[-15:]
        return "\n".join([f"it exited with {code}; its output is in {output}", *last_lines])


def _end_processes_with(token: str) -> None:
    """Kill the processes that have our token in their environment.

    A process group would not find them all, since launchers give their workers sessions of their own.
    """
    for _ in range(5):  # one may be starting another
        ours = [
            it
            for it in psutil.process_iter(["environ"])
            if (it.info["environ"] or {}).get(_TOKEN_VARIABLE) == token
        ]
        if not ours:
            return
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.2)
