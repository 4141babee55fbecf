"""Runs a job once unbroken and once with kills, compares the two runs' curves, and explains a difference."""

import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil

from vissl_tb.analysis.comparison import MAY_DIFFER, Difference, compare
from vissl_tb.analysis.curves import read_scalars
from vissl_tb.analysis.experiments import experiments_under
from vissl_tb.analysis.runs import matches
from vissl_tb.analysis.segments import Segment
from vissl_tb.cluster.environment import changed_environment
from vissl_tb.common.file_names import ARCHIVE_PREFIX, ASIDE_PREFIX, LOGS_FOLDER
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import counted
from vissl_tb.config import load_config
from vissl_tb.drill.injected_signal import InjectedSignal
from vissl_tb.injection import swap_variables
from vissl_tb.launching.follow import follow_local, start_locally
from vissl_tb.launching.submit import JobSpec, entry_point
from vissl_tb.log.layout import find_logs
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.tags import dense_tags
from vissl_tb.testing import fake_job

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
_JOB_ID = "1000"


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


def resume_steps(folder: Path) -> list[int]:
    """Return the steps at which attempts resumed, leaving out those that started from the beginning."""
    steps: set[int] = set()
    for log in find_logs(folder):
        attempts = load_index(log).overview.attempts
        starts = [attempt.began_at_step for attempt in attempts]
        known = [start for start in starts if start is not None]
        steps.update(start for start in known if start > known[0])
    return sorted(steps)


def likely_cause(difference: Difference, unbroken: Path, resumed: Path) -> str:
    """Return the likely cause of a difference between the logs in two folders, and what to change."""
    log, tag = resumed / difference.run, difference.tag.removeprefix(f"{difference.run}: ")
    resumes = resume_steps(resumed)
    if not resumes and any(log.glob(f"{ARCHIVE_PREFIX}*")):
        return (
            "the script's step counter starts again in each attempt, which looks like a fresh start. Save "
            "the step in the checkpoint, and go on from it."
        )
    if any(tag in load_index(aside).overview.latest for aside in log.glob(f"{ASIDE_PREFIX}*")):
        return (
            f"the step of {tag!r} went far back after a resume, so its new points were set aside. Save that "
            "counter in the checkpoint, or log the tag at the training step."
        )
    if not (unbroken / difference.run).is_dir() or not log.is_dir():
        return (
            "this folder's name changes from run to run. Give it a fixed name, or use --ignore for its tags."
        )
    overview = load_index(unbroken / difference.run).overview
    is_dense = tag in dense_tags(overview.summaries)
    if difference.second is None:
        return _why_missing(is_hook="Job/restarts" in overview.latest)
    if difference.first is None and is_dense:
        return "a resumed attempt logs at other steps; restore the step counter from the checkpoint."
    if difference.first is None:
        return (
            "this tag's steps depend on state that was not restored, or it was logged just after a "
            "checkpoint, where it cannot be told from a point that counts. Restore the random state, and log "
            "the loss at every step."
        )
    is_on_clock = tag in overview.summaries and overview.summaries[tag].is_on_clock
    return _why_other_value(difference, resumes, is_on_main_axis=is_dense or is_on_clock)


def _why_missing(*, is_hook: bool) -> str:
    if is_hook:
        return (
            "the point was not on disk when a checkpoint was saved, or start_step is too high. Log before "
            "saving, and call the hook's state_dict() or flush() when saving."
        )
    return (
        "the script saves a step before it logs that step, as when it validates after saving. A kill in "
        "between loses the point for good, because the resumed run never logs it. Log first, and then save. "
        "Or else the script resumes one step too late."
    )


def _why_other_value(difference: Difference, resumes: list[int], *, is_on_main_axis: bool) -> str:
    earlier = [step for step in resumes if step <= difference.step]
    if is_on_main_axis and not earlier:
        return (
            "the job is not deterministic, as this is before any resume. Seed every generator, and use "
            "--ignore for timings or --rtol for rounding."
        )
    resume = f"the resume at step {earlier[-1]}" if earlier else "a resume"
    return (
        f"it follows {resume}, which points to optimizer, sampler or RNG state "
        "(or a scheduler's or a running mean's) that was not saved and restored. If the difference is "
        "only rounding, as with DDP on more than 2 ranks, use --rtol."
    )


class DrillFailure(Exception):
    """The job was not shown to resume exactly."""


@dataclass
class Drill:
    """One drill of a `target`. `say` is given a line of progress before each attempt."""

    target: DrillTarget
    say: Callable[[str], None]
    kills: int
    signal_number: signal.Signals
    seed: int
    rtol: float
    ignore: Sequence[str]
    scratch: Path = field(default_factory=lambda: Path(tempfile.mkdtemp(prefix="vissl-tb-drill-")))

    def run(self) -> str:
        """Return the verdict if the job resumes exactly.

        Otherwise raise `DrillFailure`, and keep `scratch`.
        """
        unbroken, resumed = self.scratch / "unbroken", self.scratch / "resumed"
        self.say("Running unbroken")
        if failure := self._attempt(unbroken, 0):
            raise DrillFailure(f"the unbroken run failed: {failure}")
        tag, steps = self._kill_steps(unbroken)
        killed = self._run_with_kills(resumed, tag, steps)
        resumes = resume_steps(resumed)
        found = compare(_counted_runs(unbroken), _counted_runs(resumed), ignore=self.ignore, rtol=self.rtol)
        if found.differences:
            # Other tags may count epochs.
            first = min(found.differences, key=lambda it: it.tag != f"{it.run}: {tag}")
            described = first.describe("the unbroken run", "the resumed run").removeprefix(
                f"{LOGS_FOLDER}/{_JOB_ID}: "
            )
            raise DrillFailure(
                f"the job does not resume exactly.\nFirst difference: "
                f"{described}\nLikely cause: {likely_cause(first, unbroken, resumed)}"
            )
        if not resumes:
            raise DrillFailure(
                "every attempt started from the beginning, so nothing was resumed. Save a checkpoint under "
                f"{self.target.folder_name} before step {steps[killed - 1]}, and go on from its step when "
                "there is one. With a hook, pass that step to on_start."
            )
        shutil.rmtree(self.scratch, ignore_errors=True)
        within = f", within rtol={self.rtol:g}" if self.rtol else ""
        compared = f"{counted(found.tags, 'tag')} and {counted(found.points, 'point')}"
        return f"The job resumes exactly{within}: {compared}, over {killed} kills."

    def _attempt(
        self, folder: Path, restart_count: int, injected: InjectedSignal | None = None
    ) -> str | None:
        folder.mkdir(exist_ok=True)
        variables = {} if injected is None else injected.as_environment()
        with fake_job("slurm", _JOB_ID, restart_count=restart_count), changed_environment(variables):
            return self.target.attempt(folder)

    def _kill_steps(self, unbroken: Path) -> tuple[str, list[int]]:
        """Pick a tag, and its steps to kill at: one in each of `kills` parts of the run's last two thirds."""
        curves = [
            (tag, curve)
            for log in find_logs(unbroken)
            for tag, curve in read_scalars(log).items()
            if not matches(tag, (*MAY_DIFFER, *self.ignore))
        ]
        if not curves:
            raise DrillFailure(
                f"the job logged nothing under {self.target.folder_name} that could be compared"
            )
        if all(
            attempt.foreign for log in find_logs(unbroken) for attempt in load_index(log).overview.attempts
        ):
            raise DrillFailure(
                "the job's writer was out of reach, so a drill cannot kill it. Use torch's or tensorboardX's "
                "SummaryWriter, do not replace PYTHONPATH, and start Python without -I, -E or -S."
            )
        tag, longest = max(curves, key=lambda named: len(named[1]))
        steps = [step for step, _ in longest]
        first, last = steps[len(steps) // 3], steps[max(0, len(steps) - 2)]
        stride, generator = (last - first) / self.kills, random.Random(self.seed)
        return tag, [first + int((part + generator.random()) * stride) for part in range(self.kills)]

    def _run_with_kills(self, folder: Path, tag: str, steps: list[int]) -> int:
        """Run the job with a kill at each of these steps and then to its end. Return the number of kills."""
        for killed, step in enumerate(steps):
            self.say(f"Running attempt {killed + 1}, with {self.signal_number.name} at step {step}")
            marker = str(folder.with_name(f"kill-{killed + 1}"))
            injected = InjectedSignal(step, self.signal_number, str(folder.resolve()), marker, tag)
            failure = self._attempt(folder, killed, injected)
            if failure is None:
                if not killed:
                    raise DrillFailure("the job ended before it could be killed")
                self.say(
                    f"The job ended before it could be killed again, after {killed} of {len(steps)} kills"
                )
                return killed
            if not Path(injected.marker).exists():
                raise DrillFailure(f"attempt {killed + 1} failed by itself: {failure}")
        self.say(f"Running attempt {len(steps) + 1}, to the end")
        if failure := self._attempt(folder, len(steps)):
            raise DrillFailure(f"attempt {len(steps) + 1} failed by itself: {failure}")
        return len(steps)


def _counted_runs(folder: Path) -> dict[str, list[Segment]]:
    """Return the runs by their paths.

    Points that were set aside hide nothing, so they are no fault by themselves.
    """
    runs = (
        run for it in experiments_under(folder, asks_slurm=False) for job in it.all_jobs for run in job.runs
    )
    return {str(run.log.relative_to(folder)): [Segment(run)] for run in runs if run.is_counted}
