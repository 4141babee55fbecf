"""Writes the `Job/` tags: restarts, steps redone, goodput, and a table of the attempts."""

import time
from collections.abc import Iterable, Iterator, Sequence

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import Encoded, Record, Scalars
from vissl_tb.common.text import markdown_cell, name_span, utc
from vissl_tb.log.format.encoding import text_summary
from vissl_tb.log.read.attempts import AttemptInfo, account_time, ending_of, numbers_of
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_SCALAR_TAGS = ("Job/restarts", "Job/steps_redone", "Job/goodput")
_TABLE_TAG = "Job/attempts"
_EVERY_SEC = 10.0
_ATTEMPTS_SHOWN = 20  # every attempt writes the table, so showing all would take quadratic room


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
