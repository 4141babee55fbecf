"""Writes the `Job/` tags: restarts, steps redone, goodput, a table of the attempts, and the alerts."""

import time
from collections.abc import Iterable, Iterator, Sequence

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import Encoded, Record, Scalars
from vissl_tb.common.text import markdown_cell, name_span, printable, utc
from vissl_tb.log.format.entries import ALERTS_TAG
from vissl_tb.log.format.notes import AlertNote, masked_alert
from vissl_tb.log.format.summaries import text_summary
from vissl_tb.log.read.attempts import AttemptInfo, account_time, ending_of, numbers_of
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_SCALAR_TAGS = ("Job/restarts", "Job/steps_redone", "Job/goodput")
_TABLE_TAG = "Job/attempts"
_EVERY_SEC = 10.0
_ATTEMPTS_SHOWN = 20  # every attempt writes the table, so showing all would take quadratic room
_MOST_SHOWN = 20


class JobTags(LogObserver):
    """Writes the scalars about every 10 s, and the table at an attempt's first step and at its last."""

    def __init__(self) -> None:
        self._step: int | None = None  # where they were last written
        self._written_at = 0.0

    def on_batch(self, run: RunWriter) -> Iterable[Record]:
        if self._step is None:
            return self._report(run, with_table=True)
        return self._report(run, with_table=False) if time.monotonic() - self._written_at > _EVERY_SEC else ()

    def on_close(self, run: RunWriter) -> Iterable[Record]:
        return self._report(run, with_table=True)

    def _report(self, run: RunWriter, *, with_table: bool) -> Iterator[Record]:
        attempts = run.overview.attempts
        step = attempts[-1].first_step if self._step is None else attempts[-1].last_step
        if step is None or not attempts[-1].is_training or (self._step is not None and step <= self._step):
            return
        self._step, self._written_at = step, time.monotonic()
        wall_time, account = attempts[-1].last_write, account_time(attempts)
        values = [float(account.restarts), float(account.steps_redone or 0), account.goodput or 0.0]
        yield Scalars(step, wall_time, _SCALAR_TAGS, values)
        if with_table:
            summary = text_summary(_TABLE_TAG, _markdown_table(attempts, account.steps_lost))
            yield Encoded(Event(step=step, wall_time=wall_time, summary=summary))


def _markdown_table(attempts: Sequence[AttemptInfo], steps_lost: Sequence[int]) -> str:
    lines = ["| Attempt | Started | Host | From step | To step | Steps lost | Ended |", "|---" * 7 + "|"]
    rows = list(zip(numbers_of(attempts), attempts, steps_lost, strict=True))
    for numbers, attempt, lost in rows[-_ATTEMPTS_SHOWN:]:
        ending = ending_of(attempt, alive=attempt is attempts[-1])
        last_step = None if ending == "running" else attempt.last_step
        cells = [
            name_span(numbers),
            utc(attempt.started),
            attempt.host,
            attempt.began_at_step,
            last_step,
            lost,
        ]
        texts = [
            "" if cell is None else markdown_cell(str(cell)) for cell in [*cells, f"{ending} {attempt.cause}"]
        ]
        lines.append(f"| {' | '.join(texts)} |")
    return "\n".join(lines)


class AlertText(LogObserver):
    """Writes the text when there is a new alert, and again after a rewind has superseded it."""

    def __init__(self) -> None:
        self._last: AlertNote | None = None

    def on_open(self, run: RunWriter) -> Iterable[Record]:
        if run.overview.alerts:
            self._last = run.overview.alerts[-1]
        return self.on_batch(run)

    def on_batch(self, run: RunWriter) -> Iterator[Record]:
        overview = run.overview
        if run.awaits_start or not overview.alerts:
            return
        if overview.alerts[-1] != self._last or overview.latest.get(ALERTS_TAG) is None:
            self._last = overview.alerts[-1]
            step = max(
                overview.end or 0, overview.attempts[-1].start_step or 0, overview.highest(ALERTS_TAG) or 0
            )
            text = "\n\n".join(map(_markdown, map(masked_alert, overview.alerts[-_MOST_SHOWN:])))
            yield Encoded(Event(step=step, wall_time=time.time(), summary=text_summary(ALERTS_TAG, text)))

    on_close = on_batch


def _markdown(alert: AlertNote) -> str:
    code = "".join(f"\n    {line}" for line in printable(alert.details).splitlines())
    return (
        f"**{markdown_cell(alert.kind)}**, in attempt {alert.attempt}: {markdown_cell(alert.message)}\n{code}"
    )
