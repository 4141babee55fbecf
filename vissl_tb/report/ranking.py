"""Answers the report's first question: which run has won, and can that be trusted?"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vissl_tb.analysis.experiments import Experiment, differing_keys, hparam_text, split_metric
from vissl_tb.analysis.runs import matches
from vissl_tb.analysis.sweep import Group, Query, curve_names
from vissl_tb.common.text import counted
from vissl_tb.log.format.entries import is_built_in, is_loss

_MOST_DEFAULT_METRICS = 3
_VALIDATION = re.compile(r"(^|[/_.-])(val|valid|validation|eval|dev)([/_.-]|$)", re.IGNORECASE)
_STATISTIC_TITLES = {"min": "lowest", "max": "highest", "last": "last"}


class Winner(NamedTuple):
    name: str
    result: str
    remarks: list[str]  # sentences on how far to trust it


def with_default_metrics(query: Query, experiments: Sequence[Experiment], patterns: Sequence[str]) -> Query:
    """Fill in the metrics and the order that were not asked for. The best validation loss comes first."""
    names = [
        it for it in curve_names(experiments) if (matches(it, patterns) if patterns else not is_built_in(it))
    ]
    names.sort(key=lambda name: (not is_loss(name), not _VALIDATION.search(name)))
    metrics = list(query.metrics)
    for metric in (f"{name}:min" if is_loss(name) else name for name in names if not query.metrics):
        if len(metrics) == _MOST_DEFAULT_METRICS:
            break
        tells_apart = len({found.value for it in experiments if (found := it.metric(metric))}) > 1
        metrics += [metric] if tells_apart or len(experiments) == 1 or not metrics else []
    can_rank = metrics and (query.metrics or is_loss(metrics[0]))
    return replace(query, metrics=metrics, sort=query.sort or (metrics[0] if can_rank else None))


def metric_title(metric: str) -> str:
    """Put a metric into words, as `val/loss, lowest`."""
    tags, statistic = split_metric(metric)
    return f"{tags}, {_STATISTIC_TITLES[statistic]}"


def telling_hparams(experiments: Sequence[Experiment], query: Query) -> list[str]:
    """List the hyperparameters that differ: those that were asked for first, and mere names last."""
    asked = " ".join([*query.group_by, *query.across, *query.where, query.sort or ""])
    telling = differing_keys((it.hparams for it in experiments), ignoring_names=True)

    def rank(key: str) -> tuple[bool, bool, bool, int]:
        values = [it.hparams.get(key) for it in experiments]
        count = len(set(map(hparam_text, values)))
        is_a_name = count == len(values) and all(isinstance(value, str) for value in values)
        return key not in re.split(r"[\s<>=!]+", asked), key not in telling, is_a_name, -count

    return sorted(differing_keys(it.hparams for it in experiments), key=rank)


def winner_of(ranked: Sequence[Experiment], query: Query) -> Winner | None:
    """Return the first run or group, if they are sorted by a metric."""
    metric = query.sorting_metric
    if metric is None or len(ranked) < 2:
        return None
    winner = _best_group(query.groups(ranked), metric) if query.is_grouped else _best_run(ranked, metric)
    if winner is not None and (lacking := sum(it.metric(metric) is None for it in ranked)):
        winner.remarks.append(f"There is no such value for {counted(lacking, 'run')}.")
    if winner is not None and (going := sum(it.state in ("running", "queued", "signalled") for it in ranked)):
        winner.remarks.append(f"The order may change, with {counted(going, 'run')} still to finish.")
    return winner


def _best_run(ranked: Sequence[Experiment], metric: str) -> Winner | None:
    first, second = ranked[:2]
    if (best := first.metric(metric)) is None:
        return None
    remarks = [f"Next is {second.name}, with {it.value:.4g}." for it in [second.metric(metric)] if it]
    if (last := first.metric(split_metric(metric)[0])) is not None and last.step != best.step:
        remarks.append(f"The winner's last value is {last.value:.4g}, at step {last.step}.")
    if first.state != "finished":
        remarks.append(f"Its state is {first.state}.")
    remarks.append("This compares single runs. --across seed compares means.")
    return Winner(first.name, f"{metric_title(metric)}: {best.value:.4g} at step {best.step}", remarks)


def _best_group(groups: Sequence[Group], metric: str) -> Winner | None:
    mean, std, n = groups[0].spread(metric)
    if mean is None:
        return None
    remarks = [f"Its mean leaves out {groups[0].left_out}."] if groups[0].left_out else []
    for second in groups[1:2]:
        if (other := second.spread(metric)).mean is not None:
            is_close = abs(other.mean - mean) < max(std or 0, other.std or 0)
            remarks.append(
                f"Next is {second.name}, with "
                f"{other.mean:.4g}{', less than a standard deviation away' * is_close}."
            )
    spread = "" if std is None else f" ± {std:.2g}"
    return Winner(
        groups[0].name,
        f"{metric_title(metric)}: {mean:.4g}{spread}, the mean of {counted(n, 'run')}",
        remarks,
    )
