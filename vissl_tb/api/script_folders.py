"""Decides where the events go for each folder that a script under `vissl-tb run` names.

A folder inside an earlier one, as `add_scalars` makes, is a sub-run of that one. With `--checkpoint-dir`,
every other folder gets a run in the job's log. `docs/unchanged-scripts.md` says which.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vissl_tb.cluster.jobs import detect_job, restart_of_this_job, scheduler_job
from vissl_tb.cluster.log_paths import log_directory
from vissl_tb.cluster.ranks import own_rank
from vissl_tb.common.file_names import is_event_file
from vissl_tb.common.text import path_component, printable
from vissl_tb.common.worker import wake_all_workers
from vissl_tb.config.options import Options
from vissl_tb.injection import CHECKPOINT_DIR_VARIABLE
from vissl_tb.log.format.notes import Process, StartNote
from vissl_tb.log.layout import FolderRecord, FolderRecords, event_files, safe_names
from vissl_tb.log.read.attempts import Liveness, LivenessChecker, is_alive, this_process
from vissl_tb.log.read.folder_matching import Candidate, continued_run, names_for
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import load_index
from vissl_tb.log.read.resume import NewSteps

_WAIT_FOR_CLAIMANT_SEC, _POLL_SEC = 2.0, 0.01


def load_candidate(log: Path, record: FolderRecord, own: StartNote) -> Candidate | None:
    run = log / record.run
    if not (run.is_dir() and event_files(run)):
        return None
    index = load_index(run)
    history = History.of(run, index.overview)
    if not history.attempts or not history.was_cut_short((last := history.attempts[-1]).process):
        return None
    # Another host's heartbeat outlasts its process, so it counts only within one start of the job.
    is_unseen = not last.ended and _is_unseen_sibling(last, own)
    if is_unseen and LivenessChecker().liveness(last, run / index.end.file) is Liveness.ALIVE:
        return None
    if _is_about_to_write(record.claimant, history.attempts, own):
        return None
    names = [name for name in index.overview.sub_runs if (run / name).is_dir() and not history.tags]
    sub_runs = {name: History.of(run / name, load_index(run / name).overview) for name in names}
    return Candidate(record, {"": history, **sub_runs})


def _is_about_to_write(claimant: StartNote | None, attempts: Sequence[StartNote], own: StartNote) -> bool:
    """Return whether another living process has claimed a run, and has no attempt in it yet."""
    if claimant is None or claimant.process in {it.process for it in (own, *attempts)}:
        return False
    return bool(is_alive(claimant)) or _is_unseen_sibling(claimant, own)


def _is_unseen_sibling(writer: StartNote, own: StartNote) -> bool:
    """Return whether a process belongs to this start of the job, and ran where we cannot look."""
    return (writer.job_id, writer.restart) == (own.job_id, own.restart) and is_alive(writer) is None


def _own_process() -> StartNote:
    return replace(this_process(), job_id=scheduler_job().id, restart=restart_of_this_job(), rank=own_rank())


class ScriptFolder:
    """One of the script's folders under `--checkpoint-dir`. It is the `Locator` of its event log."""

    def __init__(self, path: Path, log: Path) -> None:
        self.path, self.log = path, log
        self.continues: list[Path] = []  # the earlier folders of the run that it has taken over
        self._predecessors: set[Process] = set()  # that have written that run
        self._run: Path | None = None
        self._linked: list[Path] = []
        with suppress(OSError):  # the log's thread tries again, and reports it
            self._run = self._run_on_record()
        # Writers share an attempt by this. With a run in it, they also share a hook's.
        self.key = self._run or (log if not self._records() and not _folders else path)

    def locate(self, new: Mapping[str, NewSteps], *, is_final: bool) -> Path | None:
        while self._run is None:
            if (run := self._run_on_record()) is not None:
                self._run = run
                break
            if (found := self._run_of_a_sibling()) is None:
                found = continued_run(self.path, own_rank(), new, self._candidates(), is_final=is_final)
            if found is True:
                return None
            if found is False:
                self._run = self._new_run()
            else:
                self._take_over(found)
        self._await_claimant(self._run)
        return self._run

    def link(self, directory: Path, files: list[Path]) -> None:
        if self._linked == files or self.path.is_relative_to(self.log):
            return
        self._linked = files
        with suppress(OSError):  # some mounts have no links
            older = {Path(it.folder) for it in self._records() if self.log / it.run == directory} - {
                self.path
            }
            for run in {file.parent for file in files if file.is_file()} | {directory}:
                _set_links(self.path / run.relative_to(directory), event_files(run), self.log)
                for folder in older:
                    _set_links(folder / run.relative_to(directory), [], self.log)

    def _await_claimant(self, run: Path) -> None:
        """Let a rank that has claimed the same folder go first, or each would hide the other's new points."""
        deadline, own = time.monotonic() + _WAIT_FOR_CLAIMANT_SEC, _own_process()
        for record in (it for it in self._records() if it.generation and it.folder == str(self.path)):
            while time.monotonic() < deadline and _is_about_to_write(
                record.claimant, load_index(run).overview.attempts, own
            ):
                time.sleep(_POLL_SEC)

    def _records(self) -> list[FolderRecord]:
        with suppress(OSError):
            return _records_of(self.log).read()
        return []

    def _run_on_record(self) -> Path | None:
        if self.path.is_relative_to(self.log):  # the script has found the job's log by itself
            return self.path
        runs = {Path(record.folder): self.log / record.run for record in _records_of(self.log).read()}
        outer = next((it for it in (self.path, *self.path.parents) if it in runs), None)
        return None if outer is None else runs[outer] / _inner_name(self.path, outer)

    def _candidates(self) -> list[Candidate]:
        newest = {record.run: record for record in self._records()}
        for record in (it for it in newest.values() if (it.run, it.generation) not in _candidates):
            _candidates[record.run, record.generation] = load_candidate(self.log, record, _own_process())
        in_use = {folder._run for folder in list(_folders.values())}
        found = (
            _candidates[run, it.generation] for run, it in newest.items() if self.log / run not in in_use
        )
        # A script that has gone on with its second fold does not go on with any run of its first.
        resumed = {process for folder in list(_folders.values()) for process in folder._predecessors}
        free = [it for it in found if it is not None and (not resumed or resumed & it.processes)]
        # Of two trials side by side, either may show its points first.
        rivals = [folder.path for folder in list(_folders.values()) if folder._run is None]
        return [
            it
            for it in free
            if all(it.parts_shared_with(self.path) >= it.parts_shared_with(rival) for rival in rivals)
        ]

    def _run_of_a_sibling(self) -> Candidate | bool | None:
        """Return the run of `old/valid` for `new/valid`, if `new/train` has gone on with `old/train`.

        Return False if there was no `old/valid`, and None if no other folder tells what this one was called.
        """
        is_renamed = False
        pairs = [
            (other.path.parts, old.parts) for other in list(_folders.values()) for old in other.continues
        ]
        for new_parts, old_parts in (pair for pair in pairs if len(pair[0]) == len(pair[1])):
            renamed = zip(self.path.parts, new_parts, old_parts, strict=False)
            parts = [own.replace(new, old, 1) for own, new, old in renamed]
            old_path = Path(*parts, *self.path.parts[len(parts) :])
            if found := [it for it in self._candidates() if it.record.folder == str(old_path)]:
                return found[0]
            is_renamed |= old_path != self.path and self.path.parent.parts == new_parts[:-1]
        return False if is_renamed else None

    def _take_over(self, candidate: Candidate) -> None:
        old = candidate.record
        _candidates[old.run, old.generation] = None
        if _records_of(self.log).claim(
            FolderRecord(old.run, str(self.path), old.generation + 1, _own_process())
        ):
            self._run, self._predecessors = self.log / old.run, candidate.processes
            earlier = (it for it in self._records() if it.run == old.run and it.generation <= old.generation)
            self.continues = [Path(it.folder) for it in earlier]
            wake_all_workers()  # its siblings may be waiting

    def _new_run(self) -> Path:
        for name in self._names():
            if _records_of(self.log).claim(FolderRecord(name, str(self.path), 0, _own_process())):
                return self.log / name
            if (run := self._run_on_record()) is not None:  # another rank has the same folder
                return run
        raise AssertionError("the names never end")

    def _names(self) -> Iterator[str]:
        """Yield names for a new run. The job's first folder gets the job's own."""
        is_first = self.key == self.log or not _folders.keys() - {self.path}
        if is_first and not (self.log / _inner_name(self.path, self.path.parent)).is_dir():
            yield ""
        yield from names_for(self.path, self._records())


class Destination(NamedTuple):
    """What an attempt is known by, the sub-run in it, and what finds its run under `--checkpoint-dir`."""

    log: Path
    sub_run: str = ""
    script_folder: ScriptFolder | None = None


_destinations: dict[Path, Destination] = {}
_folders: dict[Path, ScriptFolder] = {}
_candidates: dict[tuple[str, int], Candidate | None] = {}  # by run and generation
_records_of = cache(FolderRecords)


def destination_of(path: Path) -> Destination:
    """Return where to write the events of this absolute folder. The answer never changes in a process."""
    if path not in _destinations:
        outer = next((parent for parent in path.parents if parent in _destinations), None)
        if outer is not None:
            known = _destinations[outer]
            destination = known._replace(sub_run=os.path.join(known.sub_run, _inner_name(path, outer)))
        elif is_redirecting():
            destination = Destination((folder := script_folder(path)).key, "", folder)
        else:
            destination = Destination(path)
            _announce(path)
        _destinations.setdefault(path, destination)
    return _destinations[path]


def script_folder(path: Path) -> ScriptFolder:
    if path not in _folders:
        log = log_directory(Options(checkpoint_dir=os.environ[CHECKPOINT_DIR_VARIABLE]), detect_job().id)
        _announce(log)
        _folders.setdefault(path, ScriptFolder(path, log))
    return _folders[path]


def is_redirecting() -> bool:
    return bool(os.environ.get(CHECKPOINT_DIR_VARIABLE))


def _announce(log: Path) -> None:
    if not (_destinations or _folders):
        print(printable(f"vissl_tb: logging to {log}"), file=sys.stderr)


def _inner_name(path: Path, outer: Path) -> str:
    name = str(path.relative_to(outer))
    return name if path == outer or safe_names([name]) else path_component(name)


def _set_links(folder: Path, files: list[Path], log: Path) -> None:
    """Make a folder link to these event files of the log, and to no other. A script may be reading them."""
    targets = {file.resolve() for file in files}
    for path in folder.iterdir() if folder.is_dir() else ():
        is_ours = (
            is_event_file(path.name) and path.is_symlink() and path.resolve().is_relative_to(log.resolve())
        )
        if is_ours and path.resolve() not in targets:
            path.unlink(missing_ok=True)
    for target in targets:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / target.name).symlink_to(os.path.relpath(target, folder.resolve()))
