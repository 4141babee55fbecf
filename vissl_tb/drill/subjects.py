"""What a drill runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from vissl_tb.cluster.foreground import entry_point, run_locally
from vissl_tb.config import load_config
from vissl_tb.drill.interruption import Interrupted, Strike

_ON_A_LAPTOP = (
    "SLURM.USE_SLURM=false",
    "SLURM.LOG_FOLDER=.",
    "DISTRIBUTED.NUM_NODES=1",
    "HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD=true",
    "HOOKS.TENSORBOARD_SETUP.LOG_DIR=.",
    "HOOKS.TENSORBOARD_SETUP.JOB_RESOLVER=slurm",
)


class Subject(Protocol):
    folder_name: str  # what its user calls the checkpoint folder

    def attempt(self, folder: Path, strike: Strike | None) -> str | None:
        """Run once, and return why it failed."""


class ConfiguredJob:
    """A config's entry point, under submitit's local executor."""

    folder_name = "CHECKPOINT.DIR"

    def __init__(self, config: str, overrides: Sequence[str]) -> None:
        self._cfg = load_config(config, [*overrides, *_ON_A_LAPTOP])
        self._function = entry_point(self._cfg, config)

    def attempt(self, folder: Path, strike: Strike | None) -> str | None:
        cfg = self._cfg.clone()
        cfg.CHECKPOINT.DIR = str(folder)
        function = self._function if strike is None else Interrupted(self._function, strike)
        return run_locally(function, cfg, grace_sec=5)[1]
