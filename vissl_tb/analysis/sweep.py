"""Compares the jobs of a sweep: which hyperparameters differ, their order, and means over groups."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from vissl_tb.analysis.jobs import JobReport
from vissl_tb.analysis.metrics import split_metric
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import json_number, nearest

_Row = TypeVar("_Row")
_BUILT_IN_COLUMNS: dict[str, Callable[[JobReport], Any]] = {
    "run": lambda job: job.name,
    "step": lambda job: job.last_step,
    "state": lambda job: job.state,
    "eta": lambda job: job.eta_hours,
    "goodput": lambda job: job.history.goodput,
    "gpu-h": lambda job: job.history.gpu_hours,
    "attempts": lambda job: job.overview.attempt_count,
}


class Spread(NamedTuple):
    """A metric over a group's runs. `n` counts the finite values, and `std` is the sample's."""

    mean: float | None
    std: float | None
    n: int


@dataclass
class Group:
    """The jobs that share the values of some hyperparameters."""

    values: dict[str, Any]
    jobs: list[JobReport]

    def spread(self, metric: str) -> Spread:
        found = [it for job in self.jobs if (it := job.metric(metric)) is not None and math.isfinite(it)]
        mean = statistics.fmean(found) if found else None
        return Spread(mean, statistics.stdev(found) if len(found) > 1 else None, len(found))

    def as_json(self, metrics: Sequence[str]) -> dict[str, Any]:
        """Return the group as `runs --group-by --json` prints it. These keys are public."""
        return {
            "group": {key: json_number(value) for key, value in self.values.items()},
            "runs": [job.name for job in self.jobs],
            "metrics": {name: self.spread(name)._asdict() for name in metrics},
        }


def differing_hparams(jobs: Sequence[JobReport]) -> list[str]:
    """Return the keys whose values are not the same in all jobs that have hyperparameters."""
    described = [job.hparams for job in jobs if job.hparams]
    keys = sorted({key for hparams in described for key in hparams})
    return [key for key in keys if len({repr(hparams.get(key)) for hparams in described}) > 1]


def groups_of(jobs: Sequence[JobReport], keys: Sequence[str]) -> list[Group]:
    """Group the jobs by these hyperparameters, in the order of their values."""
    known = {key for job in jobs for key in job.hparams}
    for key in keys:
        if key not in known:
            raise InputError(f"no run has the hyperparameter {key!r}{did_you_mean(key, known)}")
    groups: dict[str, Group] = {}
    for job in jobs:
        if job.is_a_job:
            values = {key: job.hparams.get(key) for key in keys}
            groups.setdefault(repr(values), Group(values, [])).jobs.append(job)
    return sorted(groups.values(), key=lambda group: [_order(value) for value in group.values.values()])


def sorted_jobs(jobs: Sequence[JobReport], column: str, metrics: Sequence[str]) -> list[JobReport]:
    """Sort by a metric, a hyperparameter or a column of the table. See `_sorted` for the direction."""
    name, keys = column.removeprefix("-"), {key for job in jobs for key in job.hparams}
    tags = {tag for job in jobs for tag in job.tags}
    if (metric := _metric_named(name, metrics)) is not None:
        return _sorted(jobs, lambda job: job.metric(metric), column, metric)
    if name in keys:
        return _sorted(jobs, lambda job: job.hparams.get(name), column)
    if name.lower() in _BUILT_IN_COLUMNS:
        return _sorted(jobs, _BUILT_IN_COLUMNS[name.lower()], column)
    if split_metric(name)[0] in tags:
        return _sorted(jobs, lambda job: job.metric(name), column, name)
    raise InputError(
        f"there is no column {name!r}{did_you_mean(name, {*metrics, *keys, *_BUILT_IN_COLUMNS, *tags})}"
    )


def sorted_groups(groups: Sequence[Group], column: str, metrics: Sequence[str]) -> list[Group]:
    """Sort by a metric's mean, or by one of the keys that made the groups."""
    name, keys = column.removeprefix("-"), [key for group in groups[:1] for key in group.values]
    if (metric := _metric_named(name, metrics)) is not None:
        return _sorted(groups, lambda group: group.spread(metric).mean, column, metric)
    if name in keys:
        return _sorted(groups, lambda group: group.values[name], column)
    raise InputError(f"there is no column {name!r}{did_you_mean(name, [*metrics, *keys])}")


def did_you_mean(word: str, choices: Collection[str]) -> str:
    return f"; did you mean {nearest(word, choices)!r}?" if choices else ""


def _metric_named(name: str, metrics: Sequence[str]) -> str | None:
    return name if name in metrics else next((it for it in metrics if split_metric(it)[0] == name), None)


def _sorted(
    rows: Iterable[_Row], value_of: Callable[[_Row], Any], column: str, metric: str = ""
) -> list[_Row]:
    """Sort upwards, but a `TAG:max` with the best first. A `-` before the column turns that round."""
    valued = [(_order(value_of(row)), row) for row in rows]
    descends = column.startswith("-") != (split_metric(metric)[1] == "max")
    valued.sort(key=lambda pair: pair[0], reverse=descends)
    return [row for _, row in sorted(valued, key=lambda pair: pair[0][0] == _MISSING)]


_NUMBER, _TEXT, _MISSING = range(3)


def _order(value: Any) -> tuple[int, Any]:
    if isinstance(value, str):
        return _TEXT, value
    return (_MISSING, 0) if value is None or math.isnan(value) else (_NUMBER, value)
