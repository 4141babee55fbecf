"""Finds the logs and the jobs under a folder."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from vissl_tb.common.reporting import InputError
from vissl_tb.log.layout import event_files, find_logs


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
    jobs = sorted(set(jobs_of(logs_under(folder)).values()))
    if len(jobs) > 1:
        raise InputError(f"{folder} holds {len(jobs)} jobs; name one of them, such as {jobs[0]}")
    return jobs[0]


def size_of(logs: Iterable[Path]) -> int:
    return sum(path.stat().st_size for log in logs for path in event_files(log))


def matches(tag: str, patterns: Sequence[str]) -> bool:
    """Return whether a tag equals one of these shell-style patterns, or matches it."""
    return any(tag == pattern or fnmatchcase(tag, pattern) for pattern in patterns)
