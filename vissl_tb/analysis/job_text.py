"""Formats jobs as text: the table of `vissl-tb runs`, and the history of `vissl-tb why`.

Everything that comes from a log is escaped, so it cannot act on the terminal.
"""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from vissl_tb.analysis.jobs import JobReport
from vissl_tb.common.text import duration, name_span, printable, utc
from vissl_tb.log.read.attempt_info import AttemptInfo, numbers_of
from vissl_tb.log.read.goodput import TimeAccount

_TIMES = {
    "useful": "Useful steps",
    "redone": "Redone steps",
    "startup": "Start-up",
    "checkpoint": "Checkpoints",
    "stalled": "Stalls",
}
_ENDINGS = {
    "closed": "closed",
    "signalled": "stopped at a signal",
    "killed": "was killed",
    "running": "is running",
    "unknown": "was another writer's, which does not say how it ended",
}


def format_table(jobs: Sequence[JobReport], metrics: Sequence[str], width: int) -> Iterator[str]:
    """Yield a line for each job. Empty columns are left out, and the last is cut to fit the width."""
    rows = [["Run", "Step", "State", "ETA", "Goodput", "GPU-h", "Branch of", *metrics, "Attempts"]]
    rows += [_row(job, metrics) for job in jobs]
    shown = [
        at for at, title in enumerate(rows[0]) if title in metrics or any(it[at] != "-" for it in rows[1:])
    ]
    rows = [[printable(row[at]).replace("\n", " ") for at in shown or [0]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    room = max(10, width - sum(widths) - 2 * len(widths))
    for *cells, last in rows:
        cut = last if len(last) <= room else "..." + last[3 - room :]
        yield "  ".join([*map(str.ljust, cells, widths), cut]).rstrip()
    chains = defaultdict(list)
    for job in jobs:
        if job.history.gpu_hours is not None:
            chains[Path(job.name).parent].append(job.history.gpu_hours)
    for folder, hours in chains.items():
        if len(hours) > 1 and len(chains) > 1:
            yield f"GPU-hours of the {len(hours)} jobs in {printable(str(folder))}: {sum(hours):.1f}"
    if chains:
        yield f"GPU-hours in all: {sum(map(sum, chains.values())):.1f}"


def format_history(job: JobReport) -> Iterator[str]:
    """Yield the lines of `vissl-tb why`: the state, each attempt with its alerts, and where the time went."""
    verb = "has" if job.state == "failed" else "is"
    yield printable(f"{job.name} {verb} {job.state}, at step {_progress(job)}.")
    if job.is_unordered:
        yield "Its steps come in any order (ORDERED is false), and such a log records no attempts."
        return
    if job.parent is not None:
        yield printable(f"It is a branch of {job.parent[0]}, from step {job.parent[1]}.")
    attempts = job.overview.attempts
    rows = zip(numbers_of(attempts), attempts, job.endings(), job.history.steps_lost, strict=True)
    for numbers, attempt, ending, lost in rows:
        title = "Attempt" if len(numbers) == 1 else "Attempts"
        yield ""
        yield printable(f"{title} {name_span(numbers)} {_describe_attempt(attempt, ending, lost)}")
        for alert in job.overview.alerts:
            if alert.attempt in numbers:
                yield printable(f"  Alert ({alert.kind}): {alert.message}")
                yield from textwrap.indent(printable(alert.details), "    ").splitlines()
    yield ""
    yield from format_time_account(job.history)


def format_time_account(history: TimeAccount) -> Iterator[str]:
    """Yield the lines that say where a job's time went."""
    seconds = history.seconds
    if history.goodput is None or not seconds.allocated:
        yield "The log does not tell where the time went."
        return
    yield "Where the time went:"
    for name, title in _TIMES.items():
        part = getattr(seconds, name)
        yield f"  {title:<17}{duration(part):>8}{part / seconds.allocated:>6.0%}"
    yield f"  {'Between attempts':<17}{duration(seconds.queued):>8}"
    if history.gpu_hours is not None:
        yield f"  {'GPU-hours':<17}{history.gpu_hours:>8.1f}"


def _row(job: JobReport, metrics: Sequence[str]) -> list[str]:
    labelled = [
        (f"{ending} ({attempt.cause})" if attempt.cause else ending, attempt)
        for ending, attempt in zip(job.endings(), job.overview.attempts, strict=True)
    ]
    groups = groupby(labelled, key=lambda pair: pair[0])
    counted = [(ending, sum(1 + attempt.folded for _, attempt in group)) for ending, group in groups]
    eta = job.eta_hours
    return [
        job.name,
        _progress(job),
        job.state,
        "-" if eta is None else duration(3600 * eta),
        _shown(job.history.goodput, ".0%"),
        _shown(job.history.gpu_hours, ".1f"),
        "-" if job.parent is None else f"{Path(job.parent[0]).name} at {_shown(job.parent[1], 'd')}",
        *(_shown(job.latest(tag), ".4g") for tag in metrics),
        ", ".join(ending if count == 1 else f"{ending} x{count}" for ending, count in counted),
    ]


def _progress(job: JobReport) -> str:
    return _shown(job.last_step, "d") + ("" if job.max_steps is None else f"/{job.max_steps}")


def _shown(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _describe_attempt(attempt: AttemptInfo, ending: str, lost: int) -> str:
    steps = (
        "no step" if attempt.last_step is None else f"steps {attempt.began_at_step} to {attempt.last_step}"
    )
    ended = _ENDINGS.get(ending, ending)
    if attempt.cause:
        ended = f"ended with {attempt.cause}" if ending == "closed" else f"stopped at {attempt.cause}"
    began = " on ".join(filter(None, [utc(attempt.started), attempt.host]))
    redone = f" {lost} of them were redone or abandoned." if lost else ""
    return f"({began}) ran {steps}, and {ended}.{redone}"
