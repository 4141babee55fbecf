"""Decides where the events go for each folder that a script under `vissl-tb run` names.

A folder inside an earlier one, as `add_scalars` makes, is a sub-run of that one. With `--checkpoint-dir`,
the first folder becomes the job's log, and each further one a sub-run that is named after its last part.
"""

import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from vissl_tb.cluster.jobs import detect_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.common.text import path_component, printable
from vissl_tb.config.options import Options
from vissl_tb.injection import CHECKPOINT_DIR_VARIABLE
from vissl_tb.log.layout import safe_names


class Destination(NamedTuple):
    """A log, and the folder inside it if it is a sub-run."""

    log: Path
    sub_run: str = ""


_destinations: dict[Path, Destination] = {}


def destination_of(folder: Path) -> Destination:
    """Return where to write the events of this absolute folder. The answer never changes in a process."""
    if folder not in _destinations:
        destination = _inside_known_folder(folder) or _in_checkpoint_dir(folder) or Destination(folder)
        if not _destinations:
            print(printable(f"vissl_tb: logging to {destination.log}"), file=sys.stderr)
        _destinations[folder] = destination
    return _destinations[folder]


def is_redirecting() -> bool:
    return bool(os.environ.get(CHECKPOINT_DIR_VARIABLE))


def _inside_known_folder(folder: Path) -> Destination | None:
    for parent in folder.parents:
        if parent in _destinations:
            log, sub_run = _destinations[parent]
            name = str(sub_run / folder.relative_to(parent))
            return Destination(log, name if safe_names([name]) else path_component(name))
    return None


def _in_checkpoint_dir(folder: Path) -> Destination | None:
    if not is_redirecting():
        return None
    log = log_directory(Options(checkpoint_dir=os.environ[CHECKPOINT_DIR_VARIABLE]), detect_job().id)
    if folder.is_relative_to(log):  # the script has found the job's log by itself
        return Destination(log, "" if folder == log else str(folder.relative_to(log)))
    name = folder.name if safe_names([folder.name]) else path_component(folder.name or "root")
    # A resumed script may open its folders in another order, so one that was a sub-run stays one.
    if Destination(log) not in _destinations.values() and not os.path.isdir(log / name):
        return Destination(log)
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(it for it in (Destination(log, name) for name in names) if it not in _destinations.values())
