"""Copies a project's source files, so that each attempt of a job runs the code that was there at `launch`.

All else in the project is linked, so code that looks beside itself still finds its data.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from vissl_tb.common.file_names import (
    LAST_CHECKPOINT_NAME,
    LOGS_FOLDER,
    SNAPSHOT_DIFF_NAME,
    SUBMITIT_FOLDER,
    is_event_file,
)
from vissl_tb.common.processes import commit_of, git
from vissl_tb.common.reporting import InputError

SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"),
    *(".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin"),
)
MOST_FILES, MOST_BYTES = 20_000, 100 << 20
_CONFIG_FOLDER = re.compile(r"(^|[/_-])(configs?|conf|cfg)(/|$)")
_LARGEST_JSON_CONFIG = 1 << 20
# A folder is taken for data once this many of its entries have shown no source file. One folder inside
# it counts for a tenth of that at most, so that code beside a data set is found.
_ENTRIES_OF_DATA = 5000
_NEVER_SOURCE = {LOGS_FOLDER, SUBMITIT_FOLDER, "node_modules", "site-packages", "wandb"}
_MARKS_OF_NO_SOURCE = {LOGS_FOLDER, LAST_CHECKPOINT_NAME, "pyvenv.cfg", "conda-meta"}


class Snapshot(NamedTuple):
    project: Path
    folder: Path
    commit: str
    has_changes: bool


def project_of(code: Path | None) -> Path:
    """Return the folder to copy, given the one from which the job's code is imported, if that is known."""
    here = Path.cwd()
    start = here if code is None or "site-packages" in code.parts else code.resolve()
    top = git(start, "rev-parse", "--show-toplevel").removesuffix(b"\n")
    if top and not git(start, "check-ignore", "."):
        return Path(os.fsdecode(top))
    return here if start.is_relative_to(here) else start


def take_snapshot(project: Path, store: Path) -> Snapshot:
    """Copy the project into a folder of `store`, unless the same code is there already."""
    is_repository = (project / ".git").exists()
    ignored = _git_files(project, "--ignored", "--directory") if is_repository else []
    scan = _Scan(project, {*(os.path.normpath(name) for name in ignored), os.path.relpath(store, project)})
    contents = {name: (project / name).read_bytes() for name in sorted(scan.sources)}
    commit = commit_of(project) if is_repository else ""
    digest = hashlib.sha256(os.fsencode(f"{project}\0{commit}"))
    for name, content in contents.items():
        digest.update(os.fsencode(f"\0{name}\0{len(content)}\0") + content)
    folder = store.resolve() / digest.hexdigest()[:16]
    if not folder.is_dir():
        store.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=store))  # only its owner can read it
        try:
            for name, content in contents.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
                shutil.copymode(project / name, draft / name)
            (draft / SNAPSHOT_DIFF_NAME).write_bytes(_diff(project, contents) if commit else b"")
            with suppress(OSError):  # another launch was faster; any other trouble shows below
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    for name in scan.others:
        with suppress(FileExistsError):
            (folder / name).symlink_to(project / name)
    return Snapshot(project, folder, commit, (folder / SNAPSHOT_DIFF_NAME).stat().st_size > 0)


class _Scan:
    """Finds the project's `sources`, with their sizes, and the `others` beside them, all by relative path."""

    def __init__(self, project: Path, skipped: Collection[str]) -> None:
        self._project, self._skipped, self._size = project, skipped, 0
        self.sources: dict[str, int] = {}
        self.others: list[str] = []
        self._visit("")

    def _visit(self, folder: str) -> int:
        """Scan a folder, and return how many entries that took."""
        sources_before, others, folders, seen = len(self.sources), [], [], 0
        with suppress(PermissionError), os.scandir(self._project / folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
            names, seen = {entry.name for entry in entries}, len(entries)
            is_output = names & _MARKS_OF_NO_SOURCE or any(map(is_event_file, names))
            has_code = any(name.endswith(".py") for name in names)
            if folder and is_output and not has_code:
                return seen
            for entry in (it for it in entries if it.name not in ("__pycache__", SNAPSHOT_DIFF_NAME)):
                name = os.path.join(folder, entry.name)
                if name in self._skipped or entry.name.startswith(".") or entry.name in _NEVER_SOURCE:
                    others.append(name)
                elif entry.is_dir(follow_symlinks=False):
                    folders.append(name)
                elif _is_source(entry, folder, is_beside_code=has_code or not folder):
                    self._add(name, entry.stat().st_size)
                else:
                    others.append(name)
        for name in folders:
            count = len(self.sources)
            if folder and count == sources_before and seen > _ENTRIES_OF_DATA:
                return seen
            seen += min(self._visit(name), _ENTRIES_OF_DATA // 10)
            others += [name] if len(self.sources) == count else []
        if len(self.sources) > sources_before or not folder:
            self.others += others
        return seen

    def _add(self, name: str, size: int) -> None:
        self.sources[name], self._size = size, self._size + size
        if len(self.sources) > MOST_FILES:
            self._refuse(f"{MOST_FILES:,} source files", dict.fromkeys(self.sources, 1), depth=1)
        if self._size > MOST_BYTES:
            self._refuse(f"{MOST_BYTES >> 20} MB of source files", self.sources, depth=2)

    def _refuse(self, limit: str, amounts: Mapping[str, int], depth: int) -> NoReturn:
        """Raise an error that names the largest files or folders at a depth below the project."""
        totals = Counter[str]()
        for name, amount in amounts.items():
            totals[os.path.join(*Path(name).parts[:depth])] += amount
        raise InputError(
            f"{self._project} has more than {limit}, which is too much for a snapshot. Most is in "
            f"{', '.join(part for part, _ in totals.most_common(3))}. Move that away, let git ignore it, "
            "or set SLURM.SNAPSHOT=false."
        )


def _is_source(entry: os.DirEntry[str], folder: str, *, is_beside_code: bool) -> bool:
    """Return whether to copy a file. JSON also holds data and results, so it must look like a config."""
    if entry.name.endswith(".json"):
        is_config = _CONFIG_FOLDER.search(folder) or (is_beside_code and "config" in entry.name)
        return bool(is_config) and entry.is_file() and entry.stat().st_size <= _LARGEST_JSON_CONFIG
    return entry.name.endswith(SOURCE_SUFFIXES) and entry.is_file()


def _git_files(project: Path, *options: str) -> list[str]:
    """List files that git does not track."""
    listed = git(project, "ls-files", "-z", "--others", "--exclude-standard", *options)
    return [os.fsdecode(name) for name in listed.split(b"\0") if name]


def _diff(project: Path, sources: Collection[str]) -> bytes:
    """Return a patch that turns the commit's source files into the project's, untracked ones included."""
    patterns = ["--", *(f"*{suffix}" for suffix in SOURCE_SUFFIXES)]
    patterns += [f":(literal){name}" for name in sources if not name.endswith(SOURCE_SUFFIXES)]
    untracked = [os.fsencode(name) for name in _git_files(project, *patterns) if name in sources]
    with tempfile.TemporaryDirectory() as folder:
        index = os.path.join(folder, "index")  # a copy, so the user's stays as it is
        with suppress(OSError):
            shutil.copy2(
                project / os.fsdecode(git(project, "rev-parse", "--git-path", "index").strip()), index
            )
        adding = [
            "--literal-pathspecs",
            "add",
            "--intent-to-add",
            "--pathspec-from-file=-",
            "--pathspec-file-nul",
        ]
        git(project, *adding, given=b"\0".join(untracked), GIT_INDEX_FILE=index)
        return git(project, "diff-index", "--patch", "HEAD", *patterns, GIT_INDEX_FILE=index)
