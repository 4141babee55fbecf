"""Finds the run that a script's new folder goes on with, or a name for a new one.

`vissl-tb run --checkpoint-dir` asks it within a job, and the readers ask it across the jobs of an experiment.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from vissl_tb.common.text import path_component
from vissl_tb.log.format.notes import Process
from vissl_tb.log.layout import FolderRecord, safe_names
from vissl_tb.log.read.history import History
from vissl_tb.log.read.resume import PATIENCE_POINTS, AtPoints, NewSteps, plan_resume

_WORD = re.compile(r"\d+|[^\W\d_]+")


class Candidate(NamedTuple):
    """A run that a new folder may go on with. `histories` has it under "", and its sub-runs."""

    record: FolderRecord
    histories: dict[str, History]

    @property
    def was_closed(self) -> bool:
        return self.histories[""].attempts[-1].closed_cleanly

    @property
    def was_cut_short(self) -> bool:
        history = self.histories[""]
        return history.was_cut_short(history.attempts[-1].process)

    @property
    def processes(self) -> set[Process]:
        return {attempt.process for attempt in self.histories[""].attempts}

    def parts_shared_with(self, folder: Path) -> int:
        return sum(
            one == other for one, other in zip(Path(self.record.folder).parts, folder.parts, strict=False)
        )


def continued_run(
    folder: Path, rank: int, new: Mapping[str, NewSteps], candidates: list[Candidate], *, is_final: bool
) -> Candidate | bool:
    """Return the run that these points go on with, False if there is none, or True if more are needed."""
    has_patience = not is_final and all(
        len(it) < PATIENCE_POINTS for run in new.values() for it in run.values()
    )
    # Folds and trials that take turns begin at the same step, as a run that starts over does.
    may_start_over = not any(candidate.was_closed for candidate in candidates)
    for candidate in sorted(candidates, key=lambda it: distance(it, folder, rank)):
        for history, steps in _shared_parts(candidate, new):
            has_patience = False
            if candidate.was_closed and all(it[0] <= history.tags[tag].lowest for tag, it in steps.items()):
                continue  # it is the next fold or trial
            plan = plan_resume(AtPoints(steps, is_final), history)
            if plan is None and not is_final and not _is_too_long(steps):
                return True
            if plan is None or plan.start_step is None or _leaves_a_gap(history, steps):
                continue
            if may_start_over if plan.starts_over else bool(history.dense) or not candidate.was_closed:
                return candidate
    # A run that was killed before its first point is anybody's.
    empty = (it for it in candidates if not any(history.tags for history in it.histories.values()))
    return bool(has_patience and candidates) or next(empty, False)


def _shared_parts(candidate: Candidate, new: Mapping[str, NewSteps]) -> Iterator[tuple[History, NewSteps]]:
    for name, history in candidate.histories.items():
        if steps := {tag: it for tag, it in new.get(name, {}).items() if tag in history.tags}:
            yield history, steps


def _is_too_long(new: NewSteps) -> bool:
    return any(len(steps) > 100 for steps in new.values())


def _leaves_a_gap(history: History, new: NewSteps) -> bool:
    tags = {tag: history.dense[tag] for tag in new.keys() & history.dense.keys()}
    return any(new[tag][0] > old.highest + 2 * old.usual_stride for tag, old in tags.items())


def distance(candidate: Candidate, folder: Path, rank: int) -> tuple[float, ...]:
    """Sort the run whose path is most alike first, and of equals the one that the latest process left open.

    Each rank may have a folder, whose time stamp and host say less than the `rank` that has named it.
    A number counts as a whole, since `version_20` is no more like `version_2` than like `version_19`.
    """
    old, last = candidate.record.folder, candidate.histories[""].attempts[-1]
    likeness = SequenceMatcher(
        None, _WORD.findall(old), _WORD.findall(os.fspath(folder)), autojunk=False
    ).ratio()
    has_no_curve = not any(history.dense for history in candidate.histories.values())
    return (
        -candidate.parts_shared_with(folder),
        last.rank != rank,
        -likeness,
        has_no_curve,
        -(last.process_started_at or 0),
        candidate.was_closed,
    )


def names_for(folder: Path, records: Sequence[FolderRecord]) -> Iterator[str]:
    """Yield names for a folder's new run: ever more of the path's end, and then numbered ones."""
    parts = [it if safe_names([it]) else path_component(it) for it in folder.parts[1:]] or ["root"]
    others, taken = [Path(record.folder).parts for record in records], {record.run for record in records}
    for count in range(1, len(parts) + 1):
        is_telling = all(other[-count:] != folder.parts[-count:] for other in others)
        if is_telling and not (count > 1 and parts[-count] in taken):  # or it would be inside that run
            yield "/".join(parts[-count:])
    yield from (f"{parts[-1]}-{number}" for number in itertools.count(2))
