"""The command `vissl-tb runs`, which lists experiments and their states, and compares a sweep."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from vissl_tb.analysis.experiments import Experiment, differing_keys, experiments_under
from vissl_tb.analysis.sweep import Query
from vissl_tb.analysis.tables import (
    blamed_hosts,
    columns_of_rows,
    experiment_row,
    format_gpu_hours,
    format_hosts,
    format_table,
    group_columns,
    hosts_as_json,
    row_as_json,
    run_rows,
)
from vissl_tb.cli.common import folders_argument, progress_bar, query_options
from vissl_tb.cluster.slurm import REFRESH_SEC
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import counted, natural_order

_WATCH_SEC = 5


@click.command()
@folders_argument
@query_options
@click.option("--hparams", is_flag=True, help="Show the hyperparameters that differ.")
@click.option("--jobs", is_flag=True, help="One row for each job and sub-run, and not for each experiment.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print those rows as JSON, with every attempt and alert."
)
@click.option("--hosts", is_flag=True, help="List the hosts that alerts have blamed, in place of the jobs.")
@click.option("--watch", is_flag=True, help=f"Look again every {_WATCH_SEC} s.")
@click.option("--check", is_flag=True, help="Exit with 1 if an experiment needs attention.")
def runs(folders: tuple[Path, ...], query: Query, watch: bool, check: bool, **options: Any) -> None:
    """List the experiments under FOLDERS, and how each is doing.

    \b
    Examples:
      vissl-tb runs checkpoints --check
      vissl-tb runs sweep --metric val/loss:min --across seed --sort val/loss:min
    """
    view = _View(query, **options)
    again: dict[str, Any] = {"max_age_sec": REFRESH_SEC, "indexes": {}} if watch else {}
    while True:
        with progress_bar("Reading") as on_progress:
            found = experiments_under(*folders, on_progress=on_progress, **again)
            try:
                query.check_metrics(found)
            except InputError as error:
                if not (watch or check):  # there the tag may yet be logged
                    raise
                click.echo(f"Warning: {error}", err=True)
            experiments = query.select(found)
            shown = "\n".join(view.lines(experiments))
        if watch:
            click.clear()
        is_empty = query.where and not (experiments or view.as_json)
        click.echo(f"None of {counted(len(found), 'run')} meets the conditions." if is_empty else shown)
        if check and any(it.needs_attention for it in experiments):
            raise SystemExit(1)
        if not watch:
            return
        time.sleep(_WATCH_SEC)


@dataclass
class _View:
    """The options that say what to show."""

    query: Query
    as_json: bool
    hparams: bool
    jobs: bool
    hosts: bool

    def lines(self, experiments: list[Experiment]) -> Iterator[str]:
        has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
        width, metrics = shutil.get_terminal_size().columns if has_width else sys.maxsize, self.query.metrics
        if self.hosts:
            records = blamed_hosts([job for it in experiments for job in it.all_jobs])
            yield from [_dumped(hosts_as_json(records))] if self.as_json else format_hosts(records)
        elif self.query.is_grouped:
            groups = self.query.groups(experiments)
            if self.as_json:
                yield _dumped([group.as_json(metrics) for group in groups])
            else:
                yield from format_table(group_columns(groups, metrics), width)
        else:
            by_run = self.jobs or self.as_json
            rows = [row for it in experiments for row in (run_rows(it) if by_run else [experiment_row(it)])]
            rows = rows if self.query.sort else sorted(rows, key=lambda row: natural_order(row.name))
            if self.as_json:
                yield _dumped([row_as_json(row, metrics) for row in rows])
            else:
                keys = differing_keys(row.hparams for row in rows) if self.hparams else []
                yield from format_table(columns_of_rows(rows, metrics, keys), width)
                yield from format_gpu_hours(experiments)


def _dumped(rows: list[dict[str, Any]]) -> str:
    return json.dumps(rows, indent=2)
