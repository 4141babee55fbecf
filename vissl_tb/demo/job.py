"""Runs the demo as a job on this machine, and interrupts it once."""

import importlib.util
import itertools
import signal
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from vissl_tb.cluster.environment import changed_environment
from vissl_tb.cluster.task import EntryPoint
from vissl_tb.common.reporting import InputError
from vissl_tb.config import load_config
from vissl_tb.drill.injected_signal import InjectedSignal
from vissl_tb.launching.follow import follow_local, start_locally
from vissl_tb.launching.submit import JobSpec
from vissl_tb.log.layout import find_logs
from vissl_tb.log.read.index import load_index


class DemoJob:
    """A run of the demo in a new folder under `runs/`. It gets a time-limit warning at step `warned_at`."""

    def __init__(self) -> None:
        if importlib.util.find_spec("sklearn") is None:
            raise InputError("the demo needs scikit-learn: install vissl-tb with its `demo` extra")
        self.folder = _new_folder()
        config = str(files("vissl_tb.demo") / "demo_local.yaml")
        self.cfg = load_config(config, [f"CHECKPOINT.DIR={self.folder}"])
        self.warned_at: int = self.cfg.DEMO.STEPS // 2 + self.cfg.DEMO.CHECKPOINT_EVERY // 3

    def run(self, on_progress: Callable[[int, str], None]) -> str | None:
        """Run the job, and return why it failed, or None. `on_progress` gets the steps done and a state."""

        def report() -> None:
            with suppress(OSError, IndexError):
                overview = load_index(find_logs(self.folder)[0]).overview
                stopped = overview.attempts[-1].ended == "signalled"
                on_progress(
                    (overview.end or 0) + 1, "Requeued" if stopped else f"Attempt {len(overview.attempts)}"
                )

        folder = self.folder.resolve()
        injected = InjectedSignal(self.warned_at, signal.SIGUSR2, str(folder), str(folder / "interrupted"))
        with changed_environment(injected.as_environment()):
            return follow_local(start_locally(JobSpec(self.cfg, EntryPoint(self.cfg.ENTRYPOINT))), report)


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            Path("runs", f"demo-{number}").mkdir()
            break
    return Path("runs", f"demo-{number}")
