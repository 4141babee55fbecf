"""Finds the logs and the jobs under a folder."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from vissl_tb.common.file_names import LOGS_FOLDER, SUBMITTED_NAME, is_event_file
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import what_there_is
from vissl_tb.log.layout import event_files, find_logs

_SEARCH_DEPTH = 5
_UNDER_LOG_ROOT = re.compile(r"-[0-9a-f]{10}$")  # see `log_directory`


def belongs_to_a_job(file_name: str) -> bool:
    return is_event_file(file_name) or file_name == SUBMITTED_NAME


def common_folder(folders: Sequence[Path]) -> Path:
    """Return the folder that runs are named from: the only one, or the deepest that holds them all."""
    return folders[0] if len(folders) == 1 else Path(os.path.commonpath([it.absolute() for it in folders]))


def run_name(log: Path, base: Path) -> str:
    name = os.path.relpath(log, base)
    return log.resolve().name if name == os.curdir else name


def logs_nearby(under: Path) -> list[Path]:
    """List the logs a few levels below a folder. Those in `tb_logs` are found at any depth below that."""
    found = []
    for path, folders, names in os.walk(under):
        if is_logs_folder(Path(path)) or any(map(belongs_to_a_job, names)):
            found += find_logs(Path(path), belongs_to_a_job)
            folders.clear()
        is_deep = len(Path(path).relative_to(under).parts) >= _SEARCH_DEPTH
        folders[:] = [] if is_deep else [it for it in folders if not it.startswith(".")]
    return found


def logs_under(folder: Path, belongs: Callable[[str], bool] = is_event_file) -> list[Path]:
    logs = find_logs(folder, belongs)
    if not logs:
        raise InputError(f"there is no event file under {folder}")
    return logs


def is_logs_folder(folder: Path) -> bool:
    """Return whether a folder holds the jobs of one checkpoint folder, which are named by their ids."""
    return folder.name == LOGS_FOLDER or bool(_UNDER_LOG_ROOT.search(folder.name))


def size_of(logs: Iterable[Path]) -> int:
    return sum(path.stat().st_size for log in logs for path in event_files(log))


def matches(tag: str, patterns: Sequence[str]) -> bool:
    """Return whether a tag equals one of these shell-style patterns, or matches it."""
    return any(tag == pattern or fnmatchcase(tag, pattern) for pattern in patterns)


def check_patterns(patterns: Iterable[str], tags: Collection[str]) -> None:
    """Raise if a pattern matches none of the tags, and suggest the nearest one."""
    for pattern in patterns:
        if not any(matches(tag, [pattern]) for tag in tags):
            raise InputError(f"no scalar tag matches {pattern!r}{what_there_is(pattern, tags)}")
