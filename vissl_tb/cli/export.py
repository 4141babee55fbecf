"""`vissl-tb export`"""

import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import click
from rich.console import Console
from rich.progress import Progress

from vissl_tb.analysis.comparison import matches
from vissl_tb.analysis.curves import Cut, Replay
from vissl_tb.analysis.point_store import PointStore
from vissl_tb.cli.common import FOLDER, BadInput, job_of, logs_under
from vissl_tb.core.files import replacing
from vissl_tb.core.text import csv_cell, nearest
from vissl_tb.log.storage.files import event_files
from vissl_tb.log.storage.index import load_index

_Rows = Iterable[tuple[int, int, str, float, float]]


@click.command()
@click.argument("folder", type=FOLDER)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Instead of stdout.")
@click.option("--format", "shape", type=click.Choice(["long", "wide"]), default="long", show_default=True)
@click.option("--tag", "patterns", multiple=True, metavar="PATTERN", help="Only these, as in 'Training/*'.")
@click.option("--attempt", type=click.IntRange(min=1), help="What this attempt wrote, superseded or not.")
@click.option("--stitch", is_flag=True, help="Join the jobs into one run; each supersedes from its start.")
def export(
    folder: Path,
    output: Path | None,
    shape: str,
    patterns: tuple[str, ...],
    attempt: int | None,
    stitch: bool,
) -> None:
    """Write the scalars under FOLDER as CSV."""
    if stitch and attempt is not None:
        raise click.UsageError("--attempt and --stitch exclude each other")
    logs = logs_under(folder)
    runs: dict[str, list[Path]] = {}
    for log in sorted(logs, key=_started) if stitch else logs:
        runs.setdefault(str(log.relative_to(job_of(log, logs) if stitch else folder)), []).append(log)
    console = Console(stderr=True)
    progress = Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    )
    try:
        with closing(PointStore()) as store, progress:
            size = sum(path.stat().st_size for log in logs for path in event_files(log))
            reading = progress.add_task("Reading", total=size)
            _fill(store, list(runs.values()), patterns, attempt, lambda done: progress.advance(reading, done))
            if output is None and sys.stdout.isatty():
                progress.stop()
            rows = progress.track(store, total=store.count(), description="Writing")
            names = [csv_cell(name) for name in runs]
            lines = _long(rows, names) if shape == "long" else _wide(rows, names, store.tags())
            with _opened(output) as file:
                file.writelines(line.encode(errors="surrogateescape") for line in lines)
                file.flush()
    except sqlite3.OperationalError as error:
        raise BadInput(f"cannot sort in the temporary folder: {error}; set TMPDIR to a larger one") from None


def _opened(output: Path | None) -> AbstractContextManager[BinaryIO]:
    if output is None:
        return nullcontext(sys.stdout.buffer)
    # A pipe or a device is written to, and a link is followed: neither may be replaced.
    return output.open("wb") if output.exists() and not output.is_file() else replacing(output.resolve())


def _started(log: Path) -> float:
    return min((attempt.started for attempt in load_index(log).ledger.attempts), default=0.0)


def _fill(
    store: PointStore,
    runs: list[list[Path]],
    patterns: tuple[str, ...],
    attempt: int | None,
    on_bytes: Callable[[int], None],
) -> None:
    seen: set[str] = set()

    @lru_cache(maxsize=4096)
    def wanted(tags: tuple[str, ...]) -> set[str]:
        seen.update(tags)
        return {tag for tag in tags if not patterns or matches(tag, patterns)}

    attempts = 0
    for run, logs in enumerate(runs):
        for log in logs:
            replay = Replay(log, on_bytes=on_bytes)
            for change in replay:
                if isinstance(change, Cut):
                    if attempt is None:
                        store.cut(run, change)
                elif change.scalar and (tags := wanted(change.tags)) and attempt in (None, replay.attempt):
                    store.add(run, change, tags)
            attempts = max(attempts, replay.attempt)
    if attempt is not None and attempt > attempts:
        raise BadInput(f"there is no attempt {attempt}; the last is {attempts}")
    for pattern in patterns:
        if not any(matches(tag, [pattern]) for tag in seen):
            hint = f"; did you mean {nearest(pattern, seen)!r}?" if seen else ""
            raise BadInput(f"no scalar tag matches {pattern!r}{hint}")


def _long(rows: _Rows, runs: list[str]) -> Iterator[str]:
    cell = cache(csv_cell)
    yield "run,tag,step,wall_time,value\n"
    for run, step, tag, wall_time, value in rows:
        yield f"{runs[run]},{cell(tag)},{step},{wall_time!r},{value!r}\n"


def _wide(rows: _Rows, runs: list[str], tags: list[str]) -> Iterator[str]:
    yield ",".join(["run", "step", *map(csv_cell, tags)]) + "\n"
    for (run, step), points in groupby(rows, key=lambda row: row[:2]):
        values = {tag: repr(value) for _, _, tag, _, value in points}
        yield ",".join([runs[run], str(step), *(values.get(tag, "") for tag in tags)]) + "\n"
