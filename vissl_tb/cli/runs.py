"""The command `vissl-tb runs`, which lists jobs and their states, and compares a sweep."""

import json
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from vissl_tb.analysis.hosts import blamed_hosts, format_hosts, hosts_as_json
from vissl_tb.analysis.job_table import format_gpu_hours, format_table, group_columns, job_columns
from vissl_tb.analysis.jobs import JobReport, job_reports
from vissl_tb.analysis.metrics import split_metric
from vissl_tb.analysis.sweep import did_you_mean, differing_hparams, groups_of, sorted_groups, sorted_jobs
from vissl_tb.cli.common import folders_argument, progress_bar
from vissl_tb.common.reporting import InputError
from vissl_tb.common.text import nearest, printable

_WATCH_SEC = 5


@click.command()
@folders_argument
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with every attempt and alert.")
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="TAG[:last|min|max]",
    help="Show a tag's last or best value.",
)
@click.option("--hparams", is_flag=True, help="Show the hyperparameters that differ between the runs.")
@click.option(
    "--sort", metavar="COLUMN", help="Lowest first, but best first for TAG:max. -COLUMN reverses it."
)
@click.option("--group-by", multiple=True, metavar="KEY", help="One row for each value of a hyperparameter.")
@click.option("--hosts", is_flag=True, help="List the hosts that alerts have blamed, in place of the jobs.")
@click.option("--watch", is_flag=True, help=f"Look again every {_WATCH_SEC} s.")
@click.option("--check", is_flag=True, help="Exit with 1 if a job needs attention.")
def runs(folders: tuple[Path, ...], watch: bool, check: bool, **options: Any) -> None:
    """List the jobs under FOLDERS, and how each is doing.

    \b
    Examples:
      vissl-tb runs checkpoints --check
      vissl-tb runs sweep/* --metric val/loss:min --hparams --sort val/loss:min
    """
    view = _View(**options)
    while True:
        with progress_bar("Reading") as on_progress:
            jobs = job_reports(*folders, on_progress=on_progress)
            _check_metrics(jobs, view.metrics, may_raise=not (watch or check))
            for done, job in enumerate(jobs if view.metrics else ()):  # a best value may need the whole curve
                on_progress(done, len(jobs))
                for name in view.metrics:
                    job.metric(name)
            shown = "\n".join(view.lines(jobs))
        if watch:
            click.clear()
        click.echo(shown)
        if check and any(job.needs_attention for job in jobs):
            raise SystemExit(1)
        if not watch:
            return
        time.sleep(_WATCH_SEC)


@dataclass
class _View:
    """The options that say what to show."""

    as_json: bool
    metrics: Sequence[str]
    hparams: bool
    sort: str | None
    group_by: Sequence[str]
    hosts: bool

    def lines(self, jobs: list[JobReport]) -> Iterator[str]:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 100
        if self.hosts:
            records = blamed_hosts(jobs)
            yield from [_dumped(hosts_as_json(records))] if self.as_json else format_hosts(records)
        elif self.group_by:
            groups = groups_of(jobs, self.group_by)
            groups = sorted_groups(groups, self.sort, self.metrics) if self.sort else groups
            if self.as_json:
                yield _dumped([group.as_json(self.metrics) for group in groups])
            else:
                yield from format_table(group_columns(groups, self.metrics), width)
        else:
            jobs = sorted_jobs(jobs, self.sort, self.metrics) if self.sort else jobs
            if self.as_json:
                yield _dumped([job.as_json(self.metrics) for job in jobs])
            else:
                hparams = differing_hparams(jobs) if self.hparams else []
                yield from format_table(job_columns(jobs, self.metrics, hparams), width)
                yield from format_gpu_hours(jobs)


def _dumped(rows: list[dict[str, Any]]) -> str:
    return json.dumps(rows, indent=2)


def _check_metrics(jobs: Sequence[JobReport], metrics: Sequence[str], *, may_raise: bool) -> None:
    """Refuse a tag that looks like a slip for another one.

    Any other may yet be logged, and gets a warning.
    """
    tags = {tag for job in jobs for tag in job.tags} if metrics else set()
    for name in metrics:
        tag = split_metric(name)[0]
        if tags and name not in tags and tag not in tags:
            problem = printable(f"no run has the tag {tag!r}{did_you_mean(tag, tags)}")
            if may_raise and nearest(tag, tags, cutoff=0.6):
                raise InputError(problem)
            click.echo(f"Warning: {problem}", err=True)
