"""Gives the runs of an experiment's jobs the paths that they would have in one job's log.

Under `run --checkpoint-dir`, a job's main run is its script's first folder. So the same path may hold other
folds in two jobs:

    tb_logs/100          fold 0, complete         ""
    tb_logs/100/fold1    fold 1, up to a kill     "fold1"
    tb_logs/107          fold 1, resumed          "fold1"
    tb_logs/107/fold2    fold 2                   "fold2"
"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vissl_tb.analysis.runs import Run
from vissl_tb.log.layout import FolderRecord, FolderRecords
from vissl_tb.log.read.folder_matching import Candidate, continued_run, distance, names_for
from vissl_tb.log.read.resume import first_steps
from vissl_tb.log.read.tags import TagSummary


def paths_across_jobs(jobs: Sequence[Sequence[Run]]) -> dict[Run, str]:
    """Return each run's path. The jobs are in order, and each has its main run first."""
    paths, earlier = {}, _EarlierRuns()
    for main, *others in jobs:
        runs = {"": main} | {os.path.relpath(it.log, main.log).removeprefix("../"): it for it in others}
        renamed = earlier.add_job(FolderRecords(main.log).read(), runs) if len(jobs) > 1 else {}
        for name, run in runs.items():
            # The sub-runs of a script's folder go with it.
            outer = max((it for it in renamed if Path(name).is_relative_to(it)), key=len, default="")
            paths[run] = "/".join(Path(renamed.get(outer, ""), Path(name).relative_to(outer)).parts)
    return paths


class _EarlierRuns:
    """The runs that the scripts' folders have had in the jobs so far."""

    def __init__(self) -> None:
        self._records: list[FolderRecord] = []  # with their runs' paths in the experiment
        self._parts: dict[str, list[Candidate]] = {}  # by that path, with one for each job

    def add_job(self, records: Sequence[FolderRecord], runs: Mapping[str, Run]) -> dict[str, str]:
        """Take in the next job, and map the names of its folders' runs to their paths."""
        records = [it for it in records if it.run in runs and runs[it.run].overview.attempts]
        records.sort(key=lambda it: runs[it.run].overview.attempts[0].started)
        own = {it.run: _candidate(it, runs) for it in records}
        on_record = {it.folder: it.run for it in self._records}
        paths = {it.run: on_record[it.folder] for it in records if it.folder in on_record}
        # If some folders are the same as before, the script puts no time stamp on them.
        is_stamped = not paths
        unmatched = {name: it for name, it in own.items() if name not in paths}
        nearest_to = {path: _nearest_folders(parts[-1], unmatched) for path, parts in self._parts.items()}
        for name in sorted(unmatched, key=lambda it: -self._nearest(own[it])):
            taken = {*paths.values(), *(path for path, names in nearest_to.items() if name not in names)}
            if (path := self._continued_by(own[name], taken, is_stamped=is_stamped)) is not None:
                paths[name] = path
        # Once one folder shows that the job has gone on to another fold, its later folders are new too.
        has_moved_on = False
        for name in [it for it in own if it not in paths]:
            has_moved_on |= self._is_skipped(name, len(own))
            is_taken = name in paths.values()
            is_anothers = name in self._parts and not (is_stamped and name in nearest_to[name])
            paths[name] = name
            if is_taken or is_anothers or (has_moved_on and name in self._parts):
                taken = {*self._parts, *own, *paths.values()}
                names = names_for(Path(own[name].record.folder), self._records)
                paths[name] = next(it for it in names if it not in taken)
        self._records += [it._replace(run=paths[it.run]) for it in records]
        for name, new in own.items():
            part = new._replace(record=new.record._replace(run=paths[name]))
            self._parts.setdefault(paths[name], []).append(part)
        return paths

    def _nearest(self, new: Candidate) -> int:
        """Return the most parts that a new folder's path shares with an earlier one."""
        folder = Path(new.record.folder)
        return max((parts[-1].parts_shared_with(folder) for parts in self._parts.values()), default=0)

    def _continued_by(self, new: Candidate, taken: Collection[str], *, is_stamped: bool) -> str | None:
        """Return the path of the run that a job's new folder goes on with, if there is one."""
        folder, nearest = Path(new.record.folder), self._nearest(new)
        # After a run that was closed, one that begins at the same step is the next fold.
        may_start_over = is_stamped and not any(parts[-1].was_closed for parts in self._parts.values())
        free = [
            part
            for path, parts in self._parts.items()
            # A job may have too few points to tell two trials apart, so only the nearest folders are tried.
            if path not in taken
            and parts[-1].parts_shared_with(folder) == nearest
            and parts[-1].was_cut_short
            if may_start_over or any(old.lowest < step for old, step in self._shared_tags(path, new))
            for part in parts
        ]
        rank = new.histories[""].attempts[0].rank
        steps = {name: first_steps(history) for name, history in new.histories.items()}
        if isinstance(found := continued_run(folder, rank, steps, free, is_final=True), Candidate):
            return found.record.run
        # A folder with few points, such as `valid`, shows no resume. It may still go on where one has ended.
        ranked = (it.record.run for it in sorted(free, key=lambda it: distance(it, folder, rank)))
        return next((path for path in ranked if self._ends_before(path, new)), None)

    def _ends_before(self, path: str, new: Candidate) -> bool:
        """Return whether a new folder's tags begin at the run's last steps or later, and not at its first."""
        pairs = self._shared_tags(path, new)
        return all(old.highest <= step for old, step in pairs) and any(
            old.lowest < step for old, step in pairs
        )

    def _shared_tags(self, path: str, new: Candidate) -> list[tuple[TagSummary, int]]:
        """Pair each of a run's tags, in each of its jobs, with that tag's first step in a new folder."""
        return [
            (old, new.histories[name].tags[tag].lowest)
            for part in self._parts[path]
            for name in part.histories.keys() & new.histories.keys()
            for tag, old in part.histories[name].tags.items()
            if tag in new.histories[name].tags
        ]

    def _is_skipped(self, path: str, folder_count: int) -> bool:
        """Return whether a job has passed over the fold at this path, and does not just run it again."""
        return any(
            folder_count < len(self._parts) or (last.was_closed and last.was_cut_short)
            for last in self._parts.get(path, [])[-1:]
        )


def _nearest_folders(earlier: Candidate, new: Mapping[str, Candidate]) -> set[str]:
    """Return the names of those new runs whose folders share the most parts with an earlier run's."""
    shared = {name: earlier.parts_shared_with(Path(it.record.folder)) for name, it in new.items()}
    most = max(shared.values(), default=0)
    return {name for name, count in shared.items() if count == most}


def _candidate(record: FolderRecord, runs: Mapping[str, Run]) -> Candidate:
    run = runs[record.run]
    names = () if run.history.tags else run.overview.sub_runs
    inner = {name: it.history for name in names if (it := runs.get(os.path.join(record.run, name)))}
    return Candidate(record, {"": run.history, **inner})
