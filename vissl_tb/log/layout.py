"""A log's event files: their order and their names."""

import os
import re
import socket
import time
from pathlib import Path

from vissl_tb.common.text import path_component, short_hash

# A file that `unordered.py` has written: what it follows, its revision, and a hash of what it shows.
SORTED_VIEW = re.compile(r"(.*)\.sorted-\d{9}-(\d{4})-(\w{10})")


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith(".profile-empty")


def event_files(directory: Path) -> list[Path]:
    """In the order in which TensorBoard reads them."""
    with os.scandir(directory) as found:
        names = sorted(entry.name for entry in found if is_event_file(entry.name) and entry.is_file())
    return [directory / name for name in names]


def next_event_file(directory: Path, after: str = "", suffix: str = "") -> Path:
    """A new name that sorts after all others, even if this host's clock is behind or a listing is stale."""
    name = f"events.out.tfevents.{int(time.time()):010d}.{path_component(socket.gethostname())[:64]}{suffix}"
    newest = max([after, *(path.name for path in event_files(directory))])
    if name <= newest:
        numbered = re.fullmatch(r"(.*)\.next(\d{6})", newest)
        name = f"{numbered[1]}.next{int(numbered[2]) + 1:06d}" if numbered else f"{newest}.next000001"
    return directory / name


def find_logs(root: Path) -> list[Path]:
    """Every folder at or under `root` that has event files."""
    return sorted(Path(folder) for folder, _, names in os.walk(root) if any(map(is_event_file, names)))


def safe_names(sub_runs: list[str]) -> list[str]:
    """Names that come from a log may be anything."""
    return [name for name in sub_runs if re.fullmatch(r"(?!\.)[\w.%=+~-]{1,255}", name, re.ASCII)]


def format_1_fence(event_file: Path) -> Path:
    """The empty file at which a writer of format 1 stops."""
    return event_file.with_name(f".superseded-{short_hash(event_file.name)}")
