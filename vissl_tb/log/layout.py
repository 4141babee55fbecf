"""Finds the event files of a log, and the logs under a folder. `common/file_names.py` has their names."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from vissl_tb.common.file_names import (
    CSV_FOLDER,
    CSV_POSITION_NAME,
    event_file_name,
    is_event_file,
)
from vissl_tb.common.reporting import logger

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
    found = {Path(folder): list(filter(belongs, names)) for folder, names in _walk(root)}
    logs = [folder for folder, names in found.items() if names]
    linking = [log for log in logs if all((log / name).is_symlink() for name in found[log])]
    real = {log.resolve() for log in logs} if linking else set()
    repeated = {
        log
        for log in linking
        if all((log / it).resolve().parent in real - {log.resolve()} for it in found[log])
    }
    return sorted(set(logs) - repeated)


def _walk(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder with its files. Links are followed, as by TensorBoard, but only to new folders."""
    roots, walked = [os.fspath(root)], list[str]()
    for top in roots:
        real = os.path.realpath(top)
        if Path(os.path.dirname(top)).resolve().is_relative_to(real) and walked:
            logger.warning("vissl_tb: skipping %s, a link that leads in a circle", top)
        elif not any(Path(real).is_relative_to(it) for it in walked if real.startswith(it)):
            walked.append(real)
            for folder, inner, names in os.walk(top):
                if CSV_POSITION_NAME in names and CSV_FOLDER in inner:
                    inner.remove(CSV_FOLDER)
                roots += filter(os.path.islink, (os.path.join(folder, name) for name in sorted(inner)))
                yield folder, names


def safe_names(sub_runs: list[str]) -> list[str]:
    """Keep the names that stay inside the log's folder. Names that were read from a log may be anything."""
    return [name for name in sub_runs if all(map(_IS_SAFE.fullmatch, name.split("/")))]
