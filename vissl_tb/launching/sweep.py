"""Turns a `launch` command into jobs, and decides from their logs and the scheduler which to submit."""

import fcntl
import itertools
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from vissl_tb.analysis.experiments import jobs_in
from vissl_tb.analysis.jobs import Job, ask_scheduler
from vissl_tb.cluster.slurm import NO_ANSWER, is_final
from vissl_tb.common.file_names import SUBMITIT_FOLDER
from vissl_tb.common.files import state_folder
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.secrets import masked_value, without_credentials
from vissl_tb.common.text import folder_name, nearest, short_hash
from vissl_tb.config import load_config, read_config
from vissl_tb.config.options import absolute
from vissl_tb.config.schema import KEYS, ROOT, dotted, key_paths
from vissl_tb.launching.submit import JobSpec, entry_point, learn_secrets

MOST_JOBS = 1000  # SLURM's default limit for an array
_LONGEST_FOLDER_BYTES = 200
_NO_HYPERPARAMETER = ("SLURM.", "HOOKS.", "CHECKPOINT.DIR", "LOG_FREQUENCY")  # unless it is swept
_RANGE = re.compile(r"range\((-?\d{1,18}(?:, *-?\d{1,18}){0,2})\)")
_PIECE = re.compile(r"""(?<![^,\[{( ])(?:'[^']*'|"[^"]*")(?![^,\]}) ])|\\,|.""", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{\{([A-Za-z_][\w.]*)\}\}|(?<!\$)\{([A-Za-z_][\w.]*)\}")


def jobs_to_launch(
    file: str, overrides: Sequence[str], command: Sequence[str], *, multirun: bool
) -> list[JobSpec]:
    """Return a job for each combination of the overrides' values. All bad input is refused here."""
    choices: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{file}: override {override!r}: must have the form KEY=VALUE")
        choices[key.strip().removeprefix(f"{ROOT}.")] = split_values(key, text) if multirun else [text]
    if (count := math.prod(map(len, choices.values()))) > MOST_JOBS:
        raise InputError(f"that makes {count:,} jobs, and a sweep may have {MOST_JOBS:,}; launch it in parts")
    swept = [key for key, values in choices.items() if len(values) > 1]
    hyperparameters = [
        key for key in sorted(choices) if key in swept or not key.startswith(_NO_HYPERPARAMETER)
    ]
    combinations = [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]
    configs = [load_config(file, map("=".join, it.items())) for it in combinations]
    hparams = [{key: _unquoted(it[key]) for key in hyperparameters} for it in combinations]
    if multirun:
        template = read_config(file, map("=".join, combinations[0].items()))["CHECKPOINT"]["DIR"]
        _give_folders(configs, hparams, template)
    if command:
        _check_command(command, swept, configs[0])
    return [
        JobSpec(
            cfg,
            None if command else entry_point(cfg, file),
            _filled_in(command, cfg, own),
            own,
            is_in_sweep=multirun,
        )
        for cfg, own in zip(configs, hparams, strict=True)
    ]


def split_values(key: str, text: str) -> list[str]:
    """Split `1,2`, `[1,2],[3]`, `'a,b',c`, `choice(a,b)` or `range(3)` into values, as Hydra does."""
    if numbers := _RANGE.fullmatch(text):
        with suppress(ValueError):  # a step of 0
            if found := range(*map(int, numbers[1].split(",")))[: MOST_JOBS + 1]:
                return list(map(str, found))
        raise InputError(f"{key}={text} has no value")
    values, depth = [""], 0
    for piece in _PIECE.findall(text[7:-1] if re.fullmatch(r"choice\(.*\)", text) else text):
        depth += (piece in "[{(") - (piece in ")}]")
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += "," if piece == "\\," else piece
    if not all(value.strip() for value in values):
        raise InputError(
            f"{key}={text} has an empty value; write '' if that is meant, and no space after a comma"
        )
    return [value.strip() for value in values]


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch("'.*'|\".*\"", text) else text


def _give_folders(configs: Sequence[Any], hparams: Sequence[Mapping[str, str]], template: str) -> None:
    """Give each job of a sweep a checkpoint folder of its own, and all of them one folder for submitit."""
    folders = [absolute(cfg.CHECKPOINT.DIR) for cfg in configs]
    # One job alone must get the folder that it would get in a larger sweep.
    is_named = any(f"${{{key}}}" in template for key in hparams[0])
    have_their_own = len(set(folders)) == len(folders) and (is_named or len(folders) > 1)
    root = os.path.commonpath(map(os.path.dirname, folders) if have_their_own else folders)
    for cfg, own in zip(configs, hparams, strict=True):
        learn_secrets(cfg)
        if own and not have_their_own:
            cfg.CHECKPOINT.DIR = os.path.join(cfg.CHECKPOINT.DIR, _folder_for(own))
        if own and cfg.SLURM.LOG_FOLDER == ".":
            cfg.SLURM.LOG_FOLDER = os.path.join(root, SUBMITIT_FOLDER)
    folder, count = Counter(absolute(cfg.CHECKPOINT.DIR) for cfg in configs).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} jobs would share the folder {folder}; is a value repeated?")


def _folder_for(hparams: Mapping[str, str]) -> str:
    name = ",".join(f"{folder_name(key)}={_value_in_folder(key, text)}" for key, text in hparams.items())
    start = os.fsencode(name)[:_LONGEST_FOLDER_BYTES].decode(errors="ignore")
    return name if start == name else f"{start}+{short_hash(name)}"


def _value_in_folder(key: str, text: str) -> str:
    """Return a value as part of a folder's name. Two that are masked alike must not share checkpoints."""
    shown, identifying = masked_value(key, text), without_credentials(key, text)
    name = folder_name(shown).replace(",", "%2C")
    return name if shown == identifying else f"{name}+{short_hash(identifying)}"


def _check_command(command: Sequence[str], swept: Sequence[str], cfg: Any) -> None:
    if "{" not in command[0] and not (shutil.which(command[0]) or (cfg.SLURM.USE_SLURM and cfg.SLURM.SETUP)):
        hint = f"; write `-- python {command[0]}`" if command[0].endswith(".py") else ""
        raise InputError(f"cannot run {command[0]!r}: there is no such program{hint}")
    for key in set(swept) - set(map(dotted, KEYS)):
        if not any(f"{{{key}}}" in word for word in command):
            raise InputError(f"the command has no {{{key}}}, so its jobs would not differ in {key}")


def _filled_in(command: Sequence[str], cfg: Any, typed: Mapping[str, str]) -> list[str]:
    """Replace `{dir}` and each `{KEY}`. Other braces, as in `{epoch}` or JSON, are the script's own."""
    known = {dotted(path): path for path in key_paths(cfg)} if command else {}

    def value_of(match: "re.Match[str]") -> str:
        if (key := match[2]) is None:
            return f"{{{match[1]}}}"
        if key == "dir":
            return absolute(cfg.CHECKPOINT.DIR)
        if key not in known and key.isupper():
            raise InputError(
                f"the command has {match[0]}, but there is no such key; did you mean {nearest(key, known)}?"
            )
        return typed.get(key, str(reduce(getitem, known[key], cfg))) if key in known else match[0]

    return [_PLACEHOLDER.sub(value_of, word) for word in command]


@contextmanager
def one_launch_at_a_time() -> Iterator[None]:
    """Keep this user's other launches waiting, so that none misses a job that this one submits."""
    with ExitStack() as held:
        try:
            state_folder().mkdir(0o700, parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(open(state_folder() / "launch.lock", "w")), fcntl.LOCK_EX)
        except OSError as error:  # as on a read-only home, or a Lustre with no locks
            logger.warning(
                "vissl_tb: cannot lock %s (%s), so run one launch at a time", state_folder(), error
            )
        yield


class Decision(NamedTuple):
    submits: bool
    reason: str
    is_in_doubt: bool = False


def decide(specs: Sequence[JobSpec], *, multirun: bool, force: bool) -> list[Decision]:
    """Say which jobs to submit, and why. A sweep's job is told which ended one it `follows`."""
    earlier = [[job for job in jobs_in(spec.record_directory) if job.main.launch] for spec in specs]
    ask_scheduler([job for jobs in earlier for job in jobs], about_all=True)
    decisions = []
    for spec, jobs in zip(specs, earlier, strict=True):
        decision = _wait_for_unended(spec, jobs, multirun=multirun)
        if decision is None and multirun and jobs:
            spec.follows, decision = jobs[-1].name, _go_on_from(spec, jobs[-1])
        decisions.append(Decision(True, "forced") if force else decision or Decision(True, "new"))
    return decisions


def _wait_for_unended(spec: JobSpec, jobs: Sequence[Job], *, multirun: bool) -> Decision | None:
    """Refuse a job if its twin may be queued or running. In a sweep, any job of its folder counts."""
    for job, launch in ((job, job.main.launch) for job in reversed(jobs) if job.main.launch):
        is_twin = launch.identity == spec.identity
        record = job.slurm[-1] if job.slurm and launch.scheduler else None
        if not (is_twin or multirun) or (job.state == "finished" and not job.living):
            continue
        which = f"job {launch.job_id}" + ("" if is_twin else ", with another config,")
        if record is not None and record.state == NO_ANSWER:
            return Decision(False, f"SLURM does not say whether {which} is still there", True)
        if job.living or job.state in ("queued", "blocked", "running"):
            return Decision(False, f"{which} is {job.state}")
        if record is not None and not is_final(job.slurm):
            return Decision(False, f"{which} is still in SLURM's queue")
    return None


def _go_on_from(spec: JobSpec, job: Job) -> Decision:
    """Decide whether a sweep's job that has ended is submitted again."""
    launch = job.main.launch
    assert launch is not None
    if launch.identity != spec.identity:
        return Decision(True, f"the config has changed since job {launch.job_id}")
    # The same config would diverge again.
    return Decision(job.state not in ("finished", "diverged"), f"job {launch.job_id} is {job.state}")
