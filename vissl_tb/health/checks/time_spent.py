"""Keeps writing an attempt's time in checkpoints and stalls to the log, so that a kill loses little of it."""

import time
from dataclasses import replace

from vissl_tb.health.context import HealthCheck, HealthContext
from vissl_tb.log.format.notes import TimeSpentNote

_EVERY_SEC = 10.0
_MOST_SECTIONS = 12


class TimeRecorder(HealthCheck):
    """Writes a `TimeSpentNote` when its figures have changed: at most every 10 s, or when a stall begins."""

    def __init__(self, context: HealthContext) -> None:
        super().__init__(context)
        self._noted, self._noted_at = TimeSpentNote(), -_EVERY_SEC

    def on_tick(self) -> None:
        if (
            self.context.is_stalled != self._noted.is_stalled
            or time.monotonic() - self._noted_at > _EVERY_SEC
        ):
            self._note(is_stalled=self.context.is_stalled)

    def on_close(self) -> None:
        self._note(is_stalled=False)

    def _note(self, *, is_stalled: bool) -> None:
        status = self.context.status
        spent = TimeSpentNote(status.checkpoint_sec, self.context.stalled_sec, is_stalled=is_stalled)
        spent = replace(spent, step_size=max(1, status.step_size), uses_gpu=status.gpu_uuid is not None)
        longest = sorted(status.section_sec().items(), key=lambda item: -item[1])[:_MOST_SECTIONS]
        spent.section_sec = {name: round(seconds, 3) for name, seconds in longest}
        if spent != self._noted:
            self._noted, self._noted_at = spent, time.monotonic()
            self.context.log.put_note(spent)
