"""Selects, sorts and groups experiments. `runs`, `export`, `plot` and `report` share this."""

import math
import operator
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from vissl_tb.analysis.experiments import (
    Experiment,
    differing_keys,
    hparam_text,
    split_metric,
    tags_in_metric,
)
from vissl_tb.analysis.runs import Hparams, parse_value
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import json_number, natural_order, what_there_is
from vissl_tb.log.format.entries import is_built_in, is_loss

_Row = TypeVar("_Row")
_Column = Callable[[Experiment], Any]
_BUILT_IN_COLUMNS: dict[str, _Column] = {
    "run": lambda it: it.name,
    "step": lambda it: it.trained.last_step,
    "state": lambda it: it.state,
    "eta": lambda it: it.job.eta_hours,
    "goodput": lambda it: it.time_account.goodput,
    "gpu-h": lambda it: it.time_account.gpu_hours,
    "attempts": lambda it: sum(job.main.overview.attempt_count for job in it.jobs),
}
_OPERATORS = {
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(r"\s*([^<>=!]*[^<>=!\s])\s*(!=|<=|>=|==?|<|>)\s*([^<>=].*?)\s*", re.DOTALL)
_SPOILT = ("failed", "killed", "diverged")  # such a run's last value is no result


class Spread(NamedTuple):
    """A metric over a group's runs. `n` counts the finite values, and `std` is the sample's."""

    mean: float | None
    std: float | None
    n: int


@dataclass
class Group:
    """The experiments that share the values of some hyperparameters."""

    values: dict[str, Any]
    experiments: list[Experiment]

    @property
    def name(self) -> str:
        return ",".join(f"{key}={hparam_text(value)}" for key, value in self.values.items()) or "all"

    @property
    def sound(self) -> list[Experiment]:
        """Return those that count in the group's figures."""
        return [it for it in self.experiments if it.state not in _SPOILT]

    @property
    def left_out(self) -> str:
        """Say which are not `sound`, as in "1 failed"."""
        states = Counter(it.state for it in self.experiments if it.state in _SPOILT)
        return ", ".join(f"{count} {state}" for state, count in states.items())

    def spread(self, metric: str) -> Spread:
        found = [it.value for one in self.sound if (it := one.metric(metric)) and math.isfinite(it.value)]
        mean = statistics.fmean(found) if found else None
        return Spread(mean, statistics.stdev(found) if len(found) > 1 else None, len(found))

    def as_json(self, metrics: Sequence[str]) -> dict[str, Any]:
        """Return the group as `runs --group-by --json` prints it. These keys are public."""
        return {
            "group": {key: json_number(value) for key, value in self.values.items()},
            "runs": [it.job.name for it in self.experiments],
            "left_out": [it.job.name for it in self.experiments if it.state in _SPOILT],
            "metrics": {name: self.spread(name)._asdict() for name in metrics},
        }


@dataclass(frozen=True)
class Query:
    """The options that choose experiments, and say how to compare them."""

    where: Sequence[str] = ()
    metrics: Sequence[str] = ()
    sort: str | None = None
    group_by: Sequence[str] = ()
    across: Sequence[str] = ()

    @property
    def is_grouped(self) -> bool:
        return bool(self.group_by or self.across)

    @property
    def sorting_metric(self) -> str | None:
        return None if self.sort is None else self._metric_named(self.sort.removeprefix("-"))

    @property
    def descends(self) -> bool:
        return _descends(self.sort or "", self.sorting_metric or "")

    def select(self, experiments: Sequence[Experiment]) -> list[Experiment]:
        """Return those that meet all conditions, in order."""
        conditions = [self._condition(text, experiments) for text in self.where]
        chosen = [it for it in experiments if all(holds(it) for holds in conditions)]
        if self.sort is None or self.is_grouped:
            return chosen
        column, metric = self._column(self.sort.removeprefix("-"), experiments)
        return _sorted(chosen, column, self.sort, metric)

    def check_metrics(self, experiments: Sequence[Experiment]) -> None:
        for name in self.metrics:
            if not _is_metric(name, experiments):
                tags = {tag for it in experiments for tag in it.tags}
                tag = next((it for it in split_metric(name)[0].split("@") if it not in tags), name)
                raise InputError(f"no run has the tag {tag!r}{what_there_is(tag, tags)}")

    def groups(self, experiments: Sequence[Experiment]) -> list[Group]:
        """Group experiments by their hyperparameters, in the order of those or of `sort`."""
        known = {key for it in experiments for key in it.hparams}
        for key in (*self.group_by, *self.across) if experiments else ():
            if key not in known:
                raise InputError(f"no run has the hyperparameter {key!r}{what_there_is(key, known)}")
        keys = list(self.group_by)
        for key in _swept_keys([it.hparams for it in experiments]) if self.across else ():
            if not any(_is_alias(key, it, experiments) for it in (*self.across, *keys)):
                keys.append(key)
        by_text: dict[tuple[str, ...], Group] = {}
        for experiment in experiments:
            values = {key: experiment.hparams.get(key) for key in keys}
            by_text.setdefault(
                tuple(map(hparam_text, values.values())), Group(values, [])
            ).experiments.append(experiment)
        groups = sorted(by_text.values(), key=lambda group: [_order(it) for it in group.values.values()])
        if self.sort is None:
            return groups
        name = self.sort.removeprefix("-")
        if (metric := self._metric_named(name)) is not None:
            return _sorted(groups, lambda group: group.spread(metric).mean, self.sort, metric)
        if name not in keys:
            raise InputError(f"there is no column {name!r}{what_there_is(name, [*self.metrics, *keys])}")
        return _sorted(groups, lambda group: group.values[name], self.sort)

    def _metric_named(self, name: str) -> str | None:
        return (
            name
            if name in self.metrics
            else next((it for it in self.metrics if split_metric(it)[0] == name), None)
        )

    def _column(self, name: str, experiments: Sequence[Experiment]) -> tuple[_Column, str]:
        """Return how to get a metric, a hyperparameter or a built-in column, and a metric's name."""
        metric, keys = self._metric_named(name), {key for it in experiments for key in it.hparams}
        if metric is None and name in keys:
            return lambda it: it.hparams.get(name), ""
        if metric is None and name.lower() in _BUILT_IN_COLUMNS:
            return _BUILT_IN_COLUMNS[name.lower()], ""
        if metric is None and not _is_metric(name, experiments):
            known = {
                *self.metrics,
                *keys,
                *_BUILT_IN_COLUMNS,
                *(tag for it in experiments for tag in it.tags),
            }
            raise InputError(f"there is no column {name!r}{what_there_is(name, known)}")
        return lambda it: (found := it.metric(metric or name)) and found.value, metric or name

    def _condition(self, text: str, experiments: Sequence[Experiment]) -> Callable[[Experiment], bool]:
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(
                f"--where {text!r} must be a column, one of {' '.join(_OPERATORS)} and a value, as in lr<0.01"
            )
        (column, _), compare = self._column(match[1], experiments), _OPERATORS.get(match[2], operator.eq)
        wanted, values = parse_value(match[3]), [it for it in map(column, experiments) if it is not None]
        is_word = isinstance(wanted, str) and wanted not in ("-", "None", "nan", "inf", "-inf")
        if is_word and values and not any(isinstance(it, str) for it in values):
            raise InputError(f"--where {text!r}: {match[1]} is a number, and {match[3]!r} is not")

        def holds(experiment: Experiment) -> bool:
            value = column(experiment)
            if hparam_text(value) == hparam_text(wanted) or str(value) == match[3]:
                return bool(compare(0, 0))
            is_comparable = value is not None and isinstance(value, str) == isinstance(wanted, str)
            return bool(compare(value, wanted)) if is_comparable else compare is operator.ne

        return holds


def curve_names(experiments: Sequence[Experiment]) -> list[str]:
    """List the experiments' curves: the losses, the user's other tags, and then the built-in ones."""
    counts = Counter(name for it in experiments for name in it.tags)
    return sorted(counts, key=lambda name: (is_built_in(name), not is_loss(name), -counts[name], name))


def _is_metric(name: str, experiments: Sequence[Experiment]) -> bool:
    return any(tags_in_metric(name, it.curve_named) for it in experiments)


def _sorted(
    rows: Iterable[_Row], value_of: Callable[[_Row], Any], column: str, metric: str = ""
) -> list[_Row]:
    """Sort upwards, but a `TAG:max` with the best first. A `-` before the column turns that round."""
    valued = [(_order(value_of(row)), row) for row in rows]
    valued.sort(key=lambda pair: pair[0], reverse=_descends(column, metric))
    return [row for _, row in sorted(valued, key=lambda pair: pair[0][0] == _MISSING)]


def _descends(column: str, metric: str) -> bool:
    return column.startswith("-") != (split_metric(metric)[1] == "max")


_NUMBER, _TEXT, _MISSING = range(3)


def _order(value: Any) -> tuple[int, Any]:
    if isinstance(value, str):
        return _TEXT, natural_order(value)
    return (_MISSING, 0) if value is None or math.isnan(value) else (_NUMBER, value)


def _swept_keys(all_hparams: Sequence[Hparams]) -> list[str]:
    """Return the keys that differ, but for those that only name a run.

    One that looks like a name counts if runs share its values, and it multiplies the combinations of the
    others, as `name=resnet,vit` does.
    """

    def combinations(*keys: str) -> int:
        return len({tuple(hparam_text(it.get(key)) for key in keys) for it in all_hparams})

    swept = differing_keys(all_hparams, ignoring_names=True)
    names = [it for it in differing_keys(all_hparams) if it not in swept]
    shared = [it for it in names if combinations(it) < len(all_hparams)]
    for key in sorted(shared, key=lambda it: (-combinations(*swept, it), combinations(it))):
        if 2 * combinations(*swept, key) > 3 * combinations(*swept):  # some of a grid may not have run
            swept.append(key)
    return sorted(swept)


def _is_alias(key: str, other: str, experiments: Sequence[Experiment]) -> bool:
    """Return whether two keys are one hyperparameter, as the override `TRAIN.SEED` and a script's `seed`."""
    pairs = [(it.hparams[key], it.hparams.get(other)) for it in experiments if key in it.hparams]
    have_one_name = len({re.split(r"[./]", name)[-1].lower() for name in (key, other)}) == 1
    return have_one_name and all(hparam_text(one) == hparam_text(two) for one, two in pairs)
