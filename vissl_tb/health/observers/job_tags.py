"""The `Job/` tags: restarts, steps redone, goodput and the table of attempts."""

import time
from collections.abc import Iterable, Iterator

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import Encoded, Record, Scalars
from vissl_tb.log.format.summaries import text_summary
from vissl_tb.log.read.goodput import ATTEMPTS_TAG, JOB_TAGS, account_time, attempts_table
from vissl_tb.log.write.event_log import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_EVERY_SEC = 10.0


class JobTags(LogObserver):
    def __init__(self) -> None:
        self._step: int | None = None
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
        if step is None or (self._step is not None and step <= self._step):
            return
        self._step, self._written_at = step, time.monotonic()
        wall_time, history = attempts[-1].last_write, account_time(attempts)
        values = [float(history.restarts), float(history.steps_redone or 0), history.goodput or 0.0]
        yield Scalars(step, wall_time, JOB_TAGS, values)
        if with_table:
            summary = text_summary(ATTEMPTS_TAG, attempts_table(attempts))
            yield Encoded(Event(step=step, wall_time=wall_time, summary=summary))
