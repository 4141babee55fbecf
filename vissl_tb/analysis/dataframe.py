"""`read_dataframe`, which reads all runs under a folder into one pandas table."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vissl_tb.analysis.curves import CurveReader
from vissl_tb.analysis.experiments import Experiment, experiments_under
from vissl_tb.analysis.runs import Role, Run, check_patterns, matches
from vissl_tb.analysis.segments import Segment, segments_of
from vissl_tb.common.reporting import import_extra
from vissl_tb.log.layout import find_logs
from vissl_tb.log.read.index import is_long_and_foreign

if TYPE_CHECKING:
    import pandas


def read_dataframe(
    path: str | os.PathLike[str], tags: str | Iterable[str] | None = None, *, everything: bool = False
) -> "pandas.DataFrame":
    """Read the scalars of all experiments below a folder, as unbroken runs would have them.

    This needs the extra `[pandas]`.

    Args:
        path: A folder with any writer's logs in or below it.
        tags: Shell-style patterns, such as `["val/*"]`. The default is all tags.
        everything: Also read `earlier-N`, `aside-N`, and what a later job has redone.

    Returns:
        A row for each point, with the columns `run, tag, step, wall_time, value, experiment, role`, and a
        column `hparams/<key>` for each hyperparameter. `run` is the log's path below `path`.

    Raises:
        ImportError: If pandas is not installed.
        ValueError: If the folder has no log, or a pattern matches no tag.
    """
    pd, folder = import_extra("pandas", "pandas", "read_dataframe"), Path(path)
    patterns = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
    seen: set[str] = set()

    @cache
    def is_wanted(tag: str) -> bool:
        seen.add(tag)
        return patterns is None or matches(tag, patterns)

    curves: list[tuple[Experiment, Run, str]] = []
    arrays: dict[str, list[np.ndarray]] = {"step": [], "wall_time": [], "value": []}
    readers = {log: CurveReader(log, is_wanted) for log in find_logs(folder) if is_long_and_foreign(log)}
    indexes = {log: reader.read_with_index() for log, reader in readers.items()}
    for experiment in experiments_under(folder, asks_slurm=False, indexes=indexes):
        for run, redone in _segments(experiment, everything):
            reader = readers.pop(run.log, None) or CurveReader(run.log, is_wanted, joins_scalars=False)
            for tag, column in sorted(reader.read(redone).items()):
                curves.append((experiment, run, tag))
                arrays["step"].append(np.array(column.steps, np.int64))
                arrays["wall_time"].append(np.array(column.wall_times, np.float64))
                arrays["value"].append(np.array(column.values, np.float64))
    check_patterns(patterns or (), seen)
    hparams = [
        run.hparams if run.role is Role.ARCHIVE and run.hparams else it.hparams for it, run, _ in curves
    ]
    per_curve = {
        "run": [os.path.relpath(run.log, folder) for _, run, _ in curves],
        "tag": [tag for _, _, tag in curves],
        "experiment": [experiment.name for experiment, _, _ in curves],
        "role": [run.role.value for _, run, _ in curves],
        **{f"hparams/{key}": [it.get(key) for it in hparams] for key in sorted(set().union(*hparams))},
    }
    lengths = [len(steps) for steps in arrays["step"]]
    columns = {name: pd.Series(values).array.repeat(lengths) for name, values in per_curve.items()}
    columns |= {name: np.concatenate(parts or [np.zeros(0)]) for name, parts in arrays.items()}
    names = dict.fromkeys(["run", "tag", *arrays, *per_curve])
    frame: pandas.DataFrame = pd.DataFrame({name: columns[name] for name in names}, copy=False)
    return frame


def _segments(experiment: Experiment, everything: bool) -> list[Segment]:
    if everything:
        return [Segment(run) for job in experiment.all_jobs for run in job.runs]
    return [segment for runs in experiment.runs.values() for segment in segments_of(runs)]
