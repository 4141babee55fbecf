"""Finds the event files of a log, and the logs under a folder. `common/file_names.py` has their names."""

import os
import re
import socket
import time
from collections.abc import Callable
from pathlib import Path

from vissl_tb.common.file_names import event_file_name, format_1_fence_name, is_event_file

_IS_SAFE = re.compile(r"(?!\.)[^\0]{1,255}")


def event_files(directory: Path) -> list[Path]:
    """List a log's event files in the order in which TensorBoard reads them."""
    with os.scandir(directory) as found:
        names = sorted(entry.name for entry in found if is_event_file(entry.name) and entry.is_file())
    return [directory / name for name in names]


def next_event_file(directory: Path, after: str = "", suffix: str = "") -> Path:
    """Return a path for a new event file that sorts last. `after` names one that a stale listing may lack."""
    newest = max([after, *(path.name for path in event_files(directory))])
    return directory / event_file_name(time.time(), socket.gethostname(), suffix, newest)


def find_logs(root: Path, belongs: Callable[[str], bool] = is_event_file) -> list[Path]:
    """List every folder at or under `root` that has event files, but for those that only link to another."""
    found = {Path(folder): list(filter(belongs, names)) for folder, _, names in os.walk(root)}
    logs = [folder for folder, names in found.items() if names]
    linking = [log for log in logs if all((log / name).is_symlink() for name in found[log])]
    real = {log.resolve() for log in logs} if linking else set()
    repeated = {
        log
        for log in linking
        if all((log / it).resolve().parent in real - {log.resolve()} for it in found[log])
    }
    return sorted(set(logs) - repeated)


def safe_names(sub_runs: list[str]) -> list[str]:
    """Keep the names that stay inside the log's folder. Names that were read from a log may be anything."""
    return [name for name in sub_runs if all(map(_IS_SAFE.fullmatch, name.split("/")))]


def format_1_fence(event_file: Path) -> Path:
    """Return the path of the empty file at which a writer of format 1 stops."""
    return event_file.with_name(format_1_fence_name(event_file.name))
