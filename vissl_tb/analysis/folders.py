"""Finds the logs and the jobs under a folder."""

import os
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from vissl_tb.common.file_names import LOGS_FOLDER, SUBMITTED_NAME, is_event_file
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import nearest, path_component
from vissl_tb.log.layout import event_files, find_logs

_SEARCH_DEPTH = 5


def job_folders_under(folder: Path) -> list[Path]:
    """List the logs under a folder, and the folders of jobs that were submitted but have no log yet."""
    found = find_logs(folder, belongs_to_a_job)
    if not found:
        raise InputError(f"there is no event file under {folder}")
    return found


def belongs_to_a_job(file_name: str) -> bool:
    return is_event_file(file_name) or file_name == SUBMITTED_NAME


def common_folder(folders: Sequence[Path]) -> Path:
    """Return the folder that runs are named from: the only one, or the deepest that holds them all."""
    return folders[0] if len(folders) == 1 else Path(os.path.commonpath([it.absolute() for it in folders]))


def run_name(log: Path, base: Path) -> str:
    name = os.path.relpath(log, base)
    return log.resolve().name if name == os.curdir else name


def find_job_by_id(job_id: str, under: Path) -> Path:
    """Find `tb_logs/<job id>` a few levels below a folder, and raise unless there is exactly one."""
    found, name = [], path_component(job_id)
    for path, folders, _ in os.walk(under):
        if os.path.basename(path) == LOGS_FOLDER:
            found += [Path(path, name)] if name in folders else []
            folders.clear()
        is_deep = len(Path(path).relative_to(under).parts) >= _SEARCH_DEPTH
        folders[:] = [] if is_deep else [it for it in folders if not it.startswith(".")]
    if len(found) > 1:
        raise InputError(f"there are {len(found)} jobs with the id {job_id}; name one, such as {min(found)}")
    if not found:
        raise InputError(f"{job_id} is no folder, and no job below the current folder has that id")
    return found[0]


def logs_under(folder: Path) -> list[Path]:
    logs = find_logs(folder)
    if not logs:
        raise InputError(f"there is no event file under {folder}")
    return logs


def jobs_of(logs: Iterable[Path]) -> dict[Path, Path]:
    """Map each log to its job's log, which is the outermost one that holds it. That may be itself."""
    known = dict.fromkeys(logs)
    return {log: next(it for it in (*reversed(log.parents), log) if it in known) for log in known}


def only_job(folder: Path) -> Path:
    """Return the log of the one job under a folder, and raise if there are several."""
    jobs = sorted(set(jobs_of(job_folders_under(folder)).values()))
    if len(jobs) > 1:
        raise InputError(f"{folder} holds {len(jobs)} jobs; name one of them, such as {jobs[0]}")
    return jobs[0]


def size_of(logs: Iterable[Path]) -> int:
    return sum(path.stat().st_size for log in logs for path in event_files(log))


def matches(tag: str, patterns: Sequence[str]) -> bool:
    """Return whether a tag equals one of these shell-style patterns, or matches it."""
    return any(tag == pattern or fnmatchcase(tag, pattern) for pattern in patterns)


def check_patterns(patterns: Iterable[str], tags: Collection[str]) -> None:
    """Raise if a pattern matches none of the tags, and suggest the nearest one."""
    for pattern in patterns:
        if not any(matches(tag, [pattern]) for tag in tags):
            hint = f"; did you mean {nearest(pattern, tags)!r}?" if tags else ""
            raise InputError(f"no scalar tag matches {pattern!r}{hint}")
