"""Finds runs, which are folders of event files, and loads each one's index and hyperparameters."""

import json
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from vissl_tb.common.file_names import (
    COPIED_EVENT_FILE,
    ENDING_MARK_NAME,
    LAUNCHED_NAME,
    LOGS_FOLDER,
    SUBMITIT_FOLDER,
    SUBMITTED_NAME,
    is_event_file,
)
from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.secrets import masked_value
from vissl_tb.common.text import what_there_is
from vissl_tb.log.format.notes import AlertNote, masked_alert
from vissl_tb.log.layout import (
    FolderRecords,
    Submission,
    event_files,
    find_logs,
    read_submission,
    repeated_logs,
)
from vissl_tb.log.read.attempts import (
    AttemptInfo,
    Liveness,
    LivenessChecker,
    TimeAccount,
    account_time,
    is_alive,
    numbers_of,
)
from vissl_tb.log.read.history import History
from vissl_tb.log.read.index import Index, load_index
from vissl_tb.log.read.overview import LogOverview
from vissl_tb.log.read.records import BEGINNING, INCOMPLETE, Damage, Position
from vissl_tb.log.read.timeline import Change, Timeline

_SEARCH_DEPTH = 5
_UNDER_LOG_ROOT = re.compile(r"-[0-9a-f]{10}$")  # see `log_directory`
Hparams = dict[str, bool | float | str]
_LIGHTNING_FILE = "hparams.yaml"
_LARGEST_YAML, _MOST_HPARAMS = 1 << 20, 10_000
_SETTINGS = re.compile(r"[\w.]+=[^,=]*(,[\w.]+=[^,=]*)*")
_MOST_LIVING = 16  # only this many of the latest attempts are asked whether they live


def changes_of(log: Path, timeline: Timeline, start: Position = BEGINNING) -> Iterator[Change]:
    """Yield a log's changes, and warn of what cannot be read."""
    for change in timeline.read(log, start):
        if type(change) is Damage:
            warn_of_damage(change)
        yield change
    if timeline.decoder.unreadable:
        logger.warning(
            "vissl_tb: skipped %d records in %s that are no events", timeline.decoder.unreadable, log
        )


def warn_of_damage(damage: Damage) -> None:
    """Warn of unreadable bytes, unless they are just the record that a living writer is appending."""
    if damage.fault == INCOMPLETE and _is_being_written(damage.path):
        return
    logger.warning(
        "vissl_tb: %s has %s at offset %d; %d bytes are unreadable",
        *(damage.path, damage.fault, damage.offset, damage.length),
    )


def _is_being_written(path: Path) -> bool:
    index = load_index(path.parent)
    last = index.overview.attempts[-1:]
    return index.end.file == path.name and any(not it.ended and is_alive(it) for it in last)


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
    return _without_repeats(found)


def logs_under(*folders: Path, belongs: Callable[[str], bool] = is_event_file) -> list[Path]:
    """List the logs under some folders. One with none, as a shell's `*` may give, only costs a warning."""
    found = {folder: find_logs(folder, belongs) for folder in folders}
    empty = ", ".join(str(it) for it, logs in found.items() if not logs and it.name != SUBMITIT_FOLDER)
    if not any(found.values()):
        raise InputError(f"there is no event file under {empty or folders[0]}")
    if empty:
        logger.warning("vissl_tb: skipping what has no event file: %s", empty)
    logs = list(dict.fromkeys(log for logs in found.values() for log in logs))
    return _without_repeats(logs) if len(folders) > 1 else logs


def _without_repeats(logs: list[Path]) -> list[Path]:
    """Leave out each log that only links into another one, which was found under another folder."""
    files = {log: event_files(log) for log in logs}
    linking = {
        log: [it.name for it in own] for log, own in files.items() if own and all(map(Path.is_symlink, own))
    }
    repeated = repeated_logs(linking, logs)
    return [log for log in logs if log not in repeated]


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


def hparams_of(log: Path, overview: LogOverview) -> Hparams:
    found = (
        _from_json(overview.hparams_json)
        or _from_yaml(log / _LIGHTNING_FILE)
        or _from_json(overview.args_json)
    )
    return {key: masked_value(key, value) for key, value in found.items()}


def parse_hparams(stored: str | None) -> Hparams:
    """Turn the JSON of a `HparamsNote` into hyperparameters."""
    return {key: masked_value(key, value) for key, value in _from_json(stored).items()}


def hparams_in_path(folder: Path) -> Hparams:
    """Return those that folders such as `lr=0.1,seed=0` state."""
    parts = [part for part in folder.parts if _SETTINGS.fullmatch(part)]
    pairs = [setting.split("=") for part in parts for setting in part.split(",")]
    return {key: masked_value(key, parse_value(text)) for key, text in pairs}


def parse_value(text: str) -> bool | float | str:
    """Read a value as a person has typed it."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError):
        return _plain(float(text)) if re.search(r"\d", text) else text  # `nan` and `inf` are words
    return text


def _from_json(stored: str | None) -> Hparams:
    with suppress(AttributeError, RecursionError, ValueError):
        return {key: _plain(value) for key, value in json.loads(stored or "{}").items()}
    return {}


def _from_yaml(path: Path) -> Hparams:
    if path.is_symlink() or not path.is_file():
        return {}
    import yaml  # slow to import, and seldom needed

    class Loader(yaml.SafeLoader):
        """Reads Python's objects as the names of their types, and so runs no code."""

    def as_list(loader: Loader, node: Any) -> Any:
        return loader.construct_sequence(node)

    Loader.add_constructor("tag:yaml.org,2002:python/tuple", as_list)
    Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda _, name, node: name.rpartition(":")[2])
    nodes: list[tuple[str, Any]] = []
    with suppress(OSError, RecursionError, ValueError, yaml.YAMLError):
        is_small = path.stat().st_size <= _LARGEST_YAML
        if is_small and isinstance(tree := yaml.load(path.read_bytes(), Loader), Mapping):
            nodes = list(islice(_nodes(tree, ""), _MOST_HPARAMS + 1))
        if is_small and len(nodes) <= _MOST_HPARAMS:
            return {name: _plain(value) for name, value in nodes if not isinstance(value, Mapping)}
    logger.warning("vissl_tb: skipping %s, which is too large or is no plain YAML", path)
    return {}


def _nodes(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the sections too, since aliases can make countless ones with no leaf."""
    for key, value in tree.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _nodes(value, f"{prefix}{key}/")


_repr = reprlib.Repr()
_repr.maxlist = _repr.maxdict = 32
_repr.maxlevel = 2


def _plain(value: Any) -> bool | float | str:
    """Return a whole number as an int, since TensorBoard stores a batch size of 32 as 32.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return value if isinstance(value, bool | int | float | str) else _repr.repr(value)


class Role(str, Enum):
    """What a run is to its job. The values are public."""

    MAIN = "main"
    SUB_RUN = "sub_run"
    NAMED = "named"  # another process writes it, such as an evaluator
    HPARAMS = "hparams"  # `add_hparams` has made it
    BRANCH = "branch"
    ARCHIVE = "archive"
    ASIDE = "aside"


@dataclass(eq=False)
class Run:
    """The facts about one folder. `experiments.py` gives it its `role`."""

    name: str
    log: Path
    overview: LogOverview
    is_copy: bool = False  # made by `compact` or as an archive
    is_damaged: bool = False
    role: Role = Role.MAIN
    liveness: Liveness = Liveness.DEAD
    living: list[AttemptInfo] = field(default_factory=list)  # the attempts whose process is alive
    submission: Submission | None = None  # only while the job has not opened its log

    @cached_property
    def launch(self) -> Submission | None:
        """Return what `launch` has recorded of the job, if that has started it."""
        return self.submission or read_submission(self.log, LAUNCHED_NAME)

    @cached_property
    def outcome(self) -> str:
        """Return "success", "signalled" or "error" once a launched job's ranks have told how it ended."""
        if self.launch is None or not self.launch.result:
            return ""
        with suppress(OSError, ValueError):
            mark = Path(self.launch.result).with_name(ENDING_MARK_NAME.format(self.launch.job_id))
            # If rank 0 was killed, the others fail just because it is gone.
            if (self.deciding is None or self.deciding.ended) and mark.stat().st_mtime > self._last_start:
                return "signalled" if mark.is_file() and mark.read_bytes() == b"signalled" else "error"
        with suppress(OSError, ValueError):
            if os.path.isfile(self.launch.result):
                with open(self.launch.result, "rb") as file:  # a pickle, which is not ours to load
                    is_current = os.fstat(file.fileno()).st_mtime > self._last_start
                    return "" if not is_current else "success" if b"success" in file.read(32) else "error"
        return ""

    @property
    def _last_start(self) -> float:
        return self.deciding.started if self.deciding and self.submission is None else 0.0

    @property
    def is_counted(self) -> bool:
        return self.role not in (Role.ARCHIVE, Role.ASIDE)

    @cached_property
    def deciding(self) -> AttemptInfo | None:
        """Return the attempt whose end is the run's: the last that trained or meant to, and no evaluation."""
        attempts, training = self.overview.attempts, self.overview.training
        for attempt in reversed(attempts):
            if training is None or (attempt.process == training.process and attempt.means_to_train):
                return attempt
            # One that was killed before its first step may have been an evaluation of a finished run.
            has_failed_early = attempt.was_cut_short and (attempt.cause or not training.closed_cleanly)
            if attempt is training or has_failed_early:
                return attempt
        return None

    @cached_property
    def sub_runs(self) -> set[str]:
        """Return the paths of the sub-runs that the log has on record."""
        return {*self.overview.sub_runs, *(record.run for record in FolderRecords(self.log).read())}

    @cached_property
    def history(self) -> History:
        return History.of(self.log, self.overview)

    @cached_property
    def time_account(self) -> TimeAccount:
        account = account_time(self.overview.attempts)
        return account._replace(steps_redone=None, goodput=None) if self.is_copy else account

    @cached_property
    def hparams(self) -> Hparams:
        return hparams_of(self.log, self.overview)

    @property
    def parent(self) -> tuple[str, int | None] | None:
        """For a branch, return the name of the run that it branched off, and the step."""
        first = next((attempt for attempt in self.overview.attempts[:1] if attempt.parent), None)
        return None if first is None else (os.path.normpath(Path(self.name, first.parent)), first.start_step)

    @property
    def is_unordered(self) -> bool:
        return self.overview.has_copied_history and all(attempt.foreign for attempt in self.overview.attempts)

    @property
    def last_step(self) -> int | None:
        # Other writers resume without a rewind, so the log's end may be a step that they abandoned.
        attempts = self.overview.attempts
        is_foreign = attempts and attempts[-1].foreign and not self.is_unordered
        step = attempts[-1].last_step if is_foreign else self.overview.end
        return None if step == -1 else step

    @property
    def max_steps(self) -> int | None:
        return None if self.overview.training is None else self.overview.training.max_steps

    @property
    def progress(self) -> str:
        """Return the last step as text, such as `41/150`. A job that has done them all shows `150/150`."""
        training = self.overview.training
        step = "-" if self.last_step is None else str(self.last_step)
        if training is None or training.max_steps is None:
            return step
        total = training.max_steps - 1 if training.counts_from_one else training.max_steps
        return f"{total if training.has_reached_max_steps(self.overview.end) else step}/{total}"

    def number_of(self, attempt: AttemptInfo) -> int:
        attempts = self.overview.attempts
        return next(
            numbers[-1] for numbers, it in zip(numbers_of(attempts), attempts, strict=True) if it is attempt
        )

    def alerts_of(self, attempt: AttemptInfo, kind: str) -> list[AlertNote]:
        number = self.number_of(attempt)
        return [alert for alert in self.overview.alerts if (alert.attempt, alert.kind) == (number, kind)]


def load_run(log: Path, name: str, checker: LivenessChecker, indexes: dict[Path, Index] | None = None) -> Run:
    """Read one folder. `indexes` has those of the last look, and gets the new one."""
    damages: list[Damage] = []
    index = load_index(log, damages.append, (indexes or {}).get(log))
    for damage in damages:
        warn_of_damage(damage)
    if indexes is not None:
        indexes[log] = index
    index.overview.alerts = list(map(masked_alert, index.overview.alerts))
    run = Run(name, log, index.overview, is_copy=index.end.file == COPIED_EVENT_FILE)
    # A kill often leaves half a record at the end, which loses nothing.
    run.is_damaged = index.overview.readable_tag_count is not None or any(
        it.fault != INCOMPLETE for it in damages
    )
    for attempt in _open_attempts(run.overview.attempts, run.deciding) if not run.is_copy else ():
        liveness = checker.liveness(attempt, log / index.end.file)
        if liveness is not Liveness.DEAD:
            run.living.append(attempt)
            run.liveness = liveness if run.liveness is not Liveness.ALIVE else run.liveness
    submission = None if run.living else read_submission(log)
    if submission and all(it.started < submission.submitted_at for it in index.overview.attempts):
        run.submission = submission
    return run


def _open_attempts(attempts: Sequence[AttemptInfo], deciding: AttemptInfo | None) -> list[AttemptInfo]:
    """Return those to ask whether they live: the deciding one, its siblings, and the very last."""
    if deciding is None:
        return []
    start = deciding.job_id, deciding.restart
    siblings = [
        it for it in attempts[-_MOST_LIVING:] if (it.job_id, it.restart) == start and it.rank != deciding.rank
    ]
    chosen = {id(it): it for it in (deciding, *siblings, attempts[-1])}
    return [attempt for attempt in chosen.values() if not (attempt.ended or attempt.foreign)]
