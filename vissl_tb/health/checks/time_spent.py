"""Keeping the log's note of this attempt's time up to date, so that a kill loses little of it."""

import time
from dataclasses import replace

from vissl_tb.health.context import Desk, Watch
from vissl_tb.log.format.notes import Spent

_EVERY_SEC = 10.0


class Account(Watch):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._noted, self._noted_at = Spent(), -_EVERY_SEC

    def on_tick(self) -> None:
        if self.desk.is_stalled != self._noted.is_stalled or time.monotonic() - self._noted_at > _EVERY_SEC:
            self._note(is_stalled=self.desk.is_stalled)

    def on_close(self) -> None:
        self._note(is_stalled=False)

    def _note(self, *, is_stalled: bool) -> None:
        vitals = self.desk.vitals
        spent = Spent(vitals.checkpoint_sec, self.desk.stalled_sec, is_stalled=is_stalled)
        spent = replace(spent, step_size=max(1, vitals.step_size), uses_gpu=vitals.gpu_uuid is not None)
        if spent != self._noted:
            self._noted, self._noted_at = spent, time.monotonic()
            self.desk.log.put_note(spent)
