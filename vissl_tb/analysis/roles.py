"""Gives each run its role, and gathers the runs of each job."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.runs import Role, Run, is_logs_folder
from vissl_tb.common.file_names import ARCHIVE_PREFIX, ASIDE_PREFIX

_DEEPEST_SUB_RUN = 6
_TRAINING_FOLDERS = ("train", "training")
_OTHER_PHASES = {"val", "valid", "validation", "eval", "evaluation", "test"}


def jobs_of(runs: Sequence[Run]) -> list[Job]:
    """Set each run's role. A run that is a part of no other is the first of a job."""
    by_folder = {run.log.absolute(): run for run in runs}
    outer_of = {run: _outer(folder, by_folder) for folder, run in by_folder.items()}
    trials = _trials(outer_of)
    jobs: dict[Run, Job] = {}
    # Outer runs come first, and Keras's `train` before its `validation`.
    for folder in sorted(by_folder, key=lambda it: (len(it.parts), it.name not in _TRAINING_FOLDERS, it)):
        run = by_folder[folder]
        outer = outer_of[run]
        run.role = _role_of(run, outer, jobs[outer].main if outer else None, is_trial=run in trials)
        if outer is None or run.role in (Role.MAIN, Role.BRANCH, Role.NAMED):
            jobs[run] = Job([run])
        else:
            jobs[run] = jobs[outer]
            jobs[run].runs.append(run)
    return list(dict.fromkeys(jobs.values()))


def _outer(folder: Path, by_folder: dict[Path, Run]) -> Run | None:
    """Return the run that a folder is inside of, or for Keras's `validation` the `train` beside it."""
    beside = [folder.with_name(name) for name in _TRAINING_FOLDERS] if folder.name in _OTHER_PHASES else []
    parents = folder.parents[:_DEEPEST_SUB_RUN]
    for candidate in (*parents[:1], *beside, *parents[1:]):
        if candidate in by_folder:
            return by_folder[candidate]
        if is_logs_folder(candidate):
            break
    return None


def _trials(outer_of: dict[Run, Run | None]) -> set[Run]:
    """Return the trials of a search: inner runs to which one script has given other hyperparameters."""
    searches = defaultdict(list)
    for run, outer in outer_of.items():
        is_spare = run.log.name.startswith((ARCHIVE_PREFIX, ASIDE_PREFIX))
        # A hook's log is one training, whatever its writer's `add_hparams` is given.
        is_of_a_hook = outer is not None and any(it.tells_saves for it in outer.overview.attempts[:1])
        is_spare |= is_of_a_hook and any(it.is_sub_run for it in run.overview.attempts[:1])
        if outer is not None and run.overview.hparams_json and not (is_spare or run.parent):
            searches[outer, run.overview.attempts[0].process].append(run)
    for (outer, process), runs in searches.items():
        runs += (
            [outer] if outer.overview.hparams_json and outer.overview.attempts[0].process == process else []
        )
    differing = (runs for runs in searches.values() if len({it.overview.hparams_json for it in runs}) > 1)
    return {run for runs in differing for run in runs}


def _role_of(run: Run, outer: Run | None, main: Run | None, *, is_trial: bool) -> Role:
    """Go by what the logs state, then by our folder names, and for other writers by the nesting."""
    folder, first = run.log.absolute(), next(iter(run.overview.attempts), None)
    is_branch = first is not None and bool(first.parent) and not first.is_sub_run
    is_in_a_job = any(map(is_logs_folder, folder.parents[1:3]))
    if outer is None or main is None:
        return (
            Role.BRANCH
            if is_branch
            else Role.NAMED
            if is_in_a_job and not is_logs_folder(folder.parent)
            else Role.MAIN
        )
    if outer.role in (Role.ARCHIVE, Role.ASIDE):
        return outer.role
    if folder.name.startswith((ARCHIVE_PREFIX, ASIDE_PREFIX)):
        return Role.ARCHIVE if folder.name.startswith(ARCHIVE_PREFIX) else Role.ASIDE
    if first is not None and is_branch:
        return Role.BRANCH if first.parent == os.pardir or outer.role is not Role.BRANCH else Role.NAMED
    if is_trial:
        return Role.MAIN
    tags = run.overview.summaries
    is_recorded = any(os.path.relpath(folder, it.log) in it.sub_runs for it in (outer, main))
    is_same_script = first is not None and first.process in {it.process for it in outer.overview.attempts}
    is_inside = folder.parent == outer.log.absolute()
    if (
        run.overview.hparams_json
        and (is_recorded or is_inside)
        and all(it.points == 1 for it in tags.values())
    ):
        return Role.HPARAMS
    is_of_add_scalars = any(folder.name.startswith(f"{tag.replace('/', '_')}_") for tag in tags)
    if is_recorded or (first is not None and not first.foreign and is_same_script and not is_in_a_job):
        return Role.SUB_RUN
    if is_in_a_job:
        return Role.NAMED
    return Role.SUB_RUN if (is_inside and is_of_add_scalars) or folder.name in _OTHER_PHASES else Role.MAIN
