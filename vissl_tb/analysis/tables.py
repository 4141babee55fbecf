"""Makes the tables of runs, groups and hosts for `vissl-tb runs` and the report, and fits them to a width."""

import ipaddress
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from vissl_tb.analysis.experiments import Experiment, hparam_text, metric_of, split_metric
from vissl_tb.analysis.jobs import Job
from vissl_tb.analysis.runs import Hparams, Role, Run
from vissl_tb.analysis.segments import MetricValue
from vissl_tb.analysis.sweep import Group, Spread
from vissl_tb.common.secrets import masked
from vissl_tb.common.text import counted, duration, json_number, printable, utc
from vissl_tb.log.format.notes import AlertNote
from vissl_tb.log.read.attempts import AttemptInfo, TimeAccount, numbers_of

_LONGEST_NAME, _LONGEST_VALUE, _LEAST_FOR_LAST = 44, 24, 10
_ESSENTIAL, _ASKED_FOR, _HPARAM, _EXTRA = range(4)
_KINDS = ("failure", "stall", "slow", "non_finite")
_ATTEMPTS_TO_EXCLUDE = 2


class TableColumn(NamedTuple):
    title: str
    cells: list[str]
    dispensability: int  # columns with a higher one go first when the table is too wide


class Row(NamedTuple):
    """One line of the table: a whole experiment, or with `--jobs` one run."""

    name: str
    experiment: Experiment
    job: Job  # whose state it has
    run: Run  # whose progress it has
    time_account: TimeAccount
    attempts: list[tuple[AttemptInfo, str]]  # with how each ended
    hparams: Hparams
    metric: Callable[[str], MetricValue | None]


def experiment_row(experiment: Experiment) -> Row:
    it = experiment
    attempts = [
        pair for job in it.jobs for pair in zip(job.run.overview.attempts, job.endings(job.run), strict=True)
    ]
    return Row(it.name, it, it.job, it.trained, it.time_account, attempts, it.hparams, it.metric)


def run_rows(experiment: Experiment) -> Iterator[Row]:
    """Yield a row for each folder. A main run also shows what its calls of `add_hparams` have given."""
    for job in experiment.all_jobs:
        for run in job.runs:
            sources = [run, *(it for it in reversed(job.runs) if it.role is Role.HPARAMS and run is job.main)]
            hparams = next(
                (it.hparams for it in sources if it.hparams), experiment.hparams if run is job.main else {}
            )
            attempts = list(zip(run.overview.attempts, job.endings(run), strict=True))
            yield Row(
                run.name, experiment, job, run, run.time_account, attempts, hparams, _metrics_in(sources)
            )


def _metrics_in(runs: Sequence[Run]) -> Callable[[str], MetricValue | None]:
    def source(tag: str) -> tuple[list[Run], str] | None:
        having = (it for it in runs if tag in it.overview.latest and tag not in it.overview.non_scalar_tags)
        return next((([run], tag) for run in having), None)

    return lambda name: metric_of(name, source)


def row_as_json(row: Row, metrics: Sequence[str]) -> dict[str, Any]:
    """Return a run as `runs --json` prints it. These keys are public."""
    run, account, found = row.run, row.time_account, {name: row.metric(name) for name in metrics}
    is_own = run is row.job.run
    alerts = [*run.overview.alerts, *([row.job.no_progress] if is_own and row.job.no_progress else [])]
    return {
        "run": run.name,
        "experiment": row.experiment.name,
        "role": run.role.value,
        "log_dir": str(run.log.resolve()),
        "state": row.job.state,
        "parent": run.parent and dict(zip(("run", "step"), run.parent, strict=True)),
        "last_step": run.last_step,
        "max_steps": run.max_steps,
        "last_write": utc(row.attempts[-1][0].last_write) if row.attempts else None,
        "eta_hours": row.job.eta_hours if is_own else None,
        "world_size": None if run.deciding is None else run.deciding.world_size,
        "commit": (run.deciding and run.deciding.provenance.commit) or None,
        "command": (run.deciding and masked(run.deciding.provenance.command)) or None,
        "gpu_hours": account.gpu_hours,
        "restarts": account.restarts,
        "steps_redone": account.steps_redone,
        "goodput": account.goodput,
        "seconds": vars(account.seconds),
        "hparams": {key: json_number(value) for key, value in row.hparams.items()},
        "metrics": {name: it and json_number(it.value) for name, it in found.items()},
        "metric_steps": {name: it and it.step for name, it in found.items()},
        "alerts": [
            {name: getattr(it, name) for name in ("kind", "step", "ranks", "hosts", "message")}
            for it in alerts
        ],
        "attempts": [
            {
                "started": utc(attempt.started),
                "host": attempt.host,
                "start_step": attempt.start_step,
                "last_step": attempt.last_step,
                "steps_lost": steps_lost,
                "ended": "closed" if ending == "exited" else ending,
                "cause": attempt.cause or attempt.exit_cause or "",
            }
            for (attempt, ending), steps_lost in zip(row.attempts, account.steps_lost, strict=True)
        ],
    }


def columns_of_rows(
    rows: Sequence[Row], metrics: Sequence[str], hparams: Sequence[str], *, with_steps: bool = False
) -> list[TableColumn]:
    """Return the table of these rows, without the built-in columns that would be empty."""

    def column(title: str, cell_of: Callable[[Row], str], dispensability: int = _EXTRA) -> TableColumn:
        return TableColumn(title, [cell_of(row) for row in rows], dispensability)

    def metric_column(name: str) -> TableColumn:
        shows_step = with_steps and split_metric(name)[1] != "last"
        cells = [
            "-" if it is None else f"{it.value:.4g}" + f" at {it.step}" * shows_step
            for it in (row.metric(name) for row in rows)
        ]
        return TableColumn(name, cells, _ASKED_FOR)

    built_in = [
        column("Run", lambda row: row.name, _ESSENTIAL),
        column("Step", lambda row: row.run.progress, _ASKED_FOR),
        column("State", _state_cell, _ESSENTIAL),
        column("ETA", _eta_cell),
        column("Goodput", lambda row: _shown(row.time_account.goodput, ".0%")),
        column("GPU-h", lambda row: _shown(row.time_account.gpu_hours, ".1f")),
        column("Branch of", _parent_cell),
    ]
    return [
        *(it for it in built_in if it.title == "Run" or any(cell != "-" for cell in it.cells)),
        *(TableColumn(key, [hparam_text(row.hparams.get(key)) for row in rows], _HPARAM) for key in hparams),
        *map(metric_column, metrics),
        column("Attempts", _attempts_cell),
    ]


def group_columns(groups: Sequence[Group], metrics: Sequence[str]) -> list[TableColumn]:
    keys = [key for group in groups[:1] for key in group.values]
    left_out = [group.left_out or "-" for group in groups]
    return [
        *(TableColumn(key, [hparam_text(it.values[key]) for it in groups], _ESSENTIAL) for key in keys),
        TableColumn("Runs", [str(len(group.experiments)) for group in groups], _ESSENTIAL),
        *(
            TableColumn(it, [_spread_cell(group.spread(it), group) for group in groups], _ASKED_FOR)
            for it in metrics
        ),
        *([TableColumn("Left out", left_out, _HPARAM)] if set(left_out) - {"-"} else []),
    ]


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


def format_gpu_hours(experiments: Sequence[Experiment]) -> Iterator[str]:
    hours = [job.main.time_account.gpu_hours for it in experiments for job in it.all_jobs]
    if any(hours):
        yield f"GPU-hours of {counted(len(hours), 'job')}: {sum(filter(None, hours)):.1f}"


def _state_cell(row: Row) -> str:
    job, troubled = row.job, [it for it in row.experiment.helpers if it.needs_attention]
    if row.run.role in (Role.ARCHIVE, Role.ASIDE):
        return str(row.run.role.value)
    if job.resumed_by and job.state != "finished":
        return f"{job.state} (resumed)"
    if troubled and row.name == row.experiment.name:
        return f"{job.state} ({troubled[0].main.log.name} {troubled[0].state})"
    return f"{job.state} (no_progress)" if job.no_progress else job.state


def _eta_cell(row: Row) -> str:
    if row.job.eta_hours is None or row.run is not row.job.run:
        return "-"
    return duration(3600 * row.job.eta_hours) + " (past limit)" * row.job.outlasts_time_limit


def _parent_cell(row: Row) -> str:
    parent = (row.experiment.jobs[0].main if row.name == row.experiment.name else row.run).parent
    return "-" if parent is None else f"{Path(parent[0]).name} at {_shown(parent[1], 'd')}"


def _attempts_cell(row: Row) -> str:
    # A test after the fit, in the same process, is no new start.
    trainers = {attempt.process for attempt, _ in row.attempts if attempt.is_training}
    labelled = [
        (
            f"{ending} ({cause})" if (cause := attempt.cause or attempt.exit_cause) else ending,
            1 + attempt.folded,
        )
        for attempt, ending in row.attempts
        if attempt.is_training or attempt.process not in trainers or not attempt.closed_cleanly
    ]
    runs = [
        (ending, sum(count for _, count in group)) for ending, group in groupby(labelled, lambda it: it[0])
    ]
    return ", ".join(ending if count == 1 else f"{ending} x{count}" for ending, count in runs) or "-"


def _spread_cell(spread: Spread, group: Group) -> str:
    text = _shown(spread.mean, ".4g") + ("" if spread.std is None else f" +- {spread.std:.2g}")
    return (
        text if spread.n == len(group.experiments) else f"{text} (n={spread.n} of {len(group.experiments)})"
    )


def _shown(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _escaped(column: TableColumn) -> TableColumn:
    """Make each cell one harmless line. Long names and values lose their middle."""
    limit = {"Run": _LONGEST_NAME, "Attempts": 1 << 20}.get(column.title, _LONGEST_VALUE)
    limit = max(limit, _LONGEST_NAME) if column.dispensability <= _ASKED_FOR else limit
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


@dataclass
class HostRecord:
    """The alerts that have blamed one host."""

    alerts: Counter[str] = field(default_factory=Counter)  # by kind
    attempts: set[tuple[str, int]] = field(default_factory=set)  # as a job's name and a number

    @property
    def jobs(self) -> int:
        return len({name for name, _ in self.attempts})


def blamed_hosts(jobs: Sequence[Job]) -> dict[str, HostRecord]:
    """Return each blamed host's record, the worst first."""
    records: defaultdict[str, HostRecord] = defaultdict(HostRecord)
    for job in jobs:
        for alert in job.run.overview.alerts:
            for host in alert.hosts if _blames_its_hosts(job, alert) else ():
                records[host].alerts[alert.kind] += 1
                records[host].attempts.add((job.name, alert.attempt))
    return dict(sorted(records.items(), key=lambda item: (-len(item[1].attempts), item[0])))


def hosts_as_json(records: dict[str, HostRecord]) -> list[dict[str, Any]]:
    return [
        {"host": host, "alerts": dict(it.alerts), "jobs": it.jobs, "attempts": len(it.attempts)}
        for host, it in records.items()
    ]


def format_hosts(records: dict[str, HostRecord]) -> Iterator[str]:
    if not records:
        yield "No alert has blamed a host."
        return
    width = max(4, *(len(printable(host)) for host in records))
    yield f"{'Host':<{width}}  Jobs  Attempts  Alerts"
    for host, record in records.items():
        kinds = ", ".join(f"{kind} x{count}" for kind, count in record.alerts.most_common())
        yield f"{printable(host):<{width}}  {record.jobs:<4}  {len(record.attempts):<8}  {kinds}"
    repeated = sorted(
        {_node_name(host) for host, it in records.items() if len(it.attempts) >= _ATTEMPTS_TO_EXCLUDE}
    )
    if repeated:
        yield from ("", "To avoid the hosts that were blamed more than once, give sbatch:")
        yield printable(shlex.quote(f"--exclude={','.join(repeated)}"))


def _blames_its_hosts(job: Job, alert: AlertNote) -> bool:
    """Return False if the alert is about the whole job, as when every rank has the same error."""
    attempts = job.run.overview.attempts
    sizes = (
        it.world_size
        for numbers, it in zip(numbers_of(attempts), attempts, strict=True)
        if alert.attempt in numbers and not it.is_plain  # only a hook knows how the other ranks fared
    )
    return alert.kind in _KINDS and not alert.is_shared and len(alert.ranks) < (next(sizes, None) or 1)


def _node_name(host: str) -> str:
    """Return a host's name as SLURM has it, which is without the domain."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.partition(".")[0]
