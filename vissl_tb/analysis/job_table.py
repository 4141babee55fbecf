"""The tables of `vissl-tb runs` and of the report: their columns, and fitting them to a terminal."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from vissl_tb.analysis.jobs import JobReport
from vissl_tb.analysis.sweep import Group, Spread
from vissl_tb.common.text import duration, printable

_LONGEST_NAME, _LONGEST_VALUE, _LEAST_FOR_LAST = 44, 24, 10
_ESSENTIAL, _ASKED_FOR, _HPARAM, _EXTRA = range(4)


class TableColumn(NamedTuple):
    title: str
    cells: list[str]
    dispensability: int  # columns with a higher one go first when the table is too wide


def job_columns(
    jobs: Sequence[JobReport], metrics: Sequence[str], hparams: Sequence[str]
) -> list[TableColumn]:
    """Return the table of these jobs, without the built-in columns that would be empty."""

    def column(title: str, cell_of: Callable[[JobReport], str], dispensability: int = _EXTRA) -> TableColumn:
        return TableColumn(title, [cell_of(job) for job in jobs], dispensability)

    built_in = [
        column("Run", lambda job: job.name, _ESSENTIAL),
        column("Step", lambda job: job.progress, _ASKED_FOR),
        column("State", _state_cell, _ESSENTIAL),
        column("ETA", lambda job: "-" if job.eta_hours is None else duration(3600 * job.eta_hours)),
        column("Goodput", lambda job: _shown(job.history.goodput, ".0%")),
        column("GPU-h", lambda job: _shown(job.history.gpu_hours, ".1f")),
        column("Branch of", _parent_cell),
    ]
    return [
        *(it for it in built_in if it.title == "Run" or any(cell != "-" for cell in it.cells)),
        *(TableColumn(key, [hparam_cell(job.hparams.get(key)) for job in jobs], _HPARAM) for key in hparams),
        *(TableColumn(it, [_shown(job.metric(it), ".4g") for job in jobs], _ASKED_FOR) for it in metrics),
        column("Attempts", _attempts_cell),
    ]


def group_columns(groups: Sequence[Group], metrics: Sequence[str]) -> list[TableColumn]:
    keys = [key for group in groups[:1] for key in group.values]
    return [
        *(TableColumn(key, [hparam_cell(it.values[key]) for it in groups], _ESSENTIAL) for key in keys),
        TableColumn("Runs", [str(len(group.jobs)) for group in groups], _ESSENTIAL),
        *(
            TableColumn(it, [_spread_cell(group.spread(it), group) for group in groups], _ASKED_FOR)
            for it in metrics
        ),
    ]


def hparam_cell(value: Any) -> str:
    return "-" if value is None else format(value, ".6g") if isinstance(value, float) else str(value)


def format_table(columns: Sequence[TableColumn], width: int) -> Iterator[str]:
    """Yield a table's lines. If it is too wide, leave columns out, and say which."""
    columns = [_escaped(column) for column in columns]
    left_out: list[str] = []
    while _least_width(columns) > width and len(columns) > 1:
        place = max(reversed(range(len(columns))), key=lambda at: columns[at].dispensability)
        left_out.insert(0, columns.pop(place).title)
    *widths, _ = [_width_of(column) for column in columns]
    room = width - sum(widths) - 2 * len(widths)
    for *cells, last in zip(*([column.title, *column.cells] for column in columns), strict=True):
        yield "  ".join([*map(str.ljust, cells, widths), _cut(last, room)]).rstrip()
    if left_out:
        advice = " (--json has everything)"
        listed = f"Left out for lack of room: {', '.join(left_out)}"
        yield (
            listed if len(listed + advice) <= width else listed[: width - len(advice) - 3] + "..."
        ) + advice


def format_gpu_hours(jobs: Sequence[JobReport]) -> Iterator[str]:
    """Yield the GPU-hours of each checkpoint folder's jobs, and of all."""
    chains = defaultdict(list)
    for job in jobs:
        if job.history.gpu_hours is not None:
            chains[Path(job.name).parent].append(job.history.gpu_hours)
    for folder, hours in chains.items():
        if len(hours) > 1 and len(chains) > 1:
            yield f"GPU-hours of the {len(hours)} jobs in {printable(str(folder))}: {sum(hours):.1f}"
    if chains:
        yield f"GPU-hours in all: {sum(map(sum, chains.values())):.1f}"


def _state_cell(job: JobReport) -> str:
    remark = (
        "resumed" if job.resumed_by and job.state != "finished" else "no_progress" if job.no_progress else ""
    )
    return f"{job.state} ({remark})" if remark and job.owner is None else job.state


def _parent_cell(job: JobReport) -> str:
    return "-" if job.parent is None else f"{Path(job.parent[0]).name} at {_shown(job.parent[1], 'd')}"


def _attempts_cell(job: JobReport) -> str:
    labelled = [
        (f"{ending} ({attempt.cause})" if attempt.cause else ending, 1 + attempt.folded)
        for ending, attempt in zip(job.endings(), job.overview.attempts, strict=True)
    ]
    counted = [
        (ending, sum(count for _, count in group)) for ending, group in groupby(labelled, lambda it: it[0])
    ]
    return ", ".join(ending if count == 1 else f"{ending} x{count}" for ending, count in counted) or "-"


def _spread_cell(spread: Spread, group: Group) -> str:
    text = _shown(spread.mean, ".4g") + ("" if spread.std is None else f" +- {spread.std:.2g}")
    return text if spread.n in (0, len(group.jobs)) else f"{text} (n={spread.n})"


def _shown(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _escaped(column: TableColumn) -> TableColumn:
    """Make each cell one harmless line. Long names and values lose their middle."""
    limit = {"Run": _LONGEST_NAME, "Attempts": 1 << 20}.get(column.title, _LONGEST_VALUE)
    title, *cells = (printable(text).replace("\n", " ") for text in (column.title, *column.cells))
    short = [_without_middle(cell, limit) for cell in cells]
    is_ambiguous = len(set(short)) < len(set(cells))
    return column._replace(
        title=_without_middle(title, _LONGEST_NAME), cells=cells if is_ambiguous else short
    )


def _without_middle(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}...{text[2 - limit // 2 :]}"


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else "..." + text[3 - room :]


def _width_of(column: TableColumn) -> int:
    return max(map(len, [column.title, *column.cells]))


def _least_width(columns: Sequence[TableColumn]) -> int:
    """Return the room that these columns need. The list of attempts can be cut."""
    widths = [
        min(_width_of(it), _LEAST_FOR_LAST) if it.title == "Attempts" else _width_of(it) for it in columns
    ]
    return sum(widths) + 2 * (len(widths) - 1)
