"""Shows the log's alerts in TensorBoard, as the text `Job/alerts`."""

import time
from collections.abc import Iterable, Iterator

from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.records import Encoded, Record
from vissl_tb.common.text import markdown_cell, printable
from vissl_tb.log.format.encoding import text_summary
from vissl_tb.log.format.entries import ALERTS_TAG
from vissl_tb.log.format.notes import AlertNote, masked_alert
from vissl_tb.log.write.record_writer import LogObserver
from vissl_tb.log.write.run_writer import RunWriter

_MOST_SHOWN = 20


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
