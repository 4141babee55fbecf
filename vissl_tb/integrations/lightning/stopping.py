"""Acts on a scheduler's signal between two steps, because only from there can Lightning resume exactly."""

import math
import sys
from typing import Any

from vissl_tb.cluster.guard import (
    PreemptionGuard,
    SignalAgreement,
    entered_guard,
    fewest_over_ranks,
    open_agreement,
    reclaim_signals,
)
from vissl_tb.cluster.signals import install_handler
from vissl_tb.integrations.lightning import internals


class StopBetweenSteps:
    """Stops the trainer for a `PreemptionGuard`. With no guard, it delays Lightning's own requeue."""

    def __init__(self) -> None:
        self._requeue: Any = None  # Lightning's own handler, which would save in the middle of a step
        self._agreement: SignalAgreement | None = None
        self._signal = 0
        self._has_saved = False
        self._checks_left = 0  # in this validation

    def prepare(self, trainer: Any) -> None:
        """Take the signals over. Call this after Lightning has set its handlers, which it later restores."""
        if (guard := entered_guard()) is not None:
            reclaim_signals(guard)
        elif (number := internals.auto_requeue_signal(trainer)) is not None:
            self._agreement = open_agreement()
            self._requeue = install_handler([number], self._note_signal)[number]

    def after_step(self, trainer: Any) -> None:
        """Save and stop if any rank has had a signal. This is a collective."""
        if (guard := entered_guard()) is not None:
            if self._save_after_signal(guard, trainer):
                internals.set_exiting(trainer, True)
        elif self._requeue is not None:
            (number,) = (self._agreement or SignalAgreement()).first_signals([self._signal])
            if number:
                requeue, self._requeue = self._requeue, None
                requeue(number, None)

    def before_validation(self, trainer: Any) -> None:
        """Let a validation end even after a signal, because Lightning would skip it on resuming."""
        self._checks_left = 0
        if self._has_saved:
            internals.set_exiting(trainer, False)
        elif (guard := entered_guard()) is not None:
            # Each check for a signal is a collective, so only the batches that all ranks have get one.
            count = sum(trainer.num_val_batches)
            if math.isinf(count):  # the loader has no length
                count = sys.maxsize if trainer.world_size == 1 else 0
            self._checks_left = fewest_over_ranks(guard, int(count))

    def before_validation_batch(self, trainer: Any) -> None:
        """After a signal, save at once, since a kill may come before the validation's end."""
        if self._checks_left and (guard := entered_guard()) is not None:
            self._checks_left -= 1
            self._save_after_signal(guard, trainer)

    def after_validation(self, trainer: Any) -> None:
        self._checks_left = 0
        if self._has_saved:
            internals.save_for_resume(trainer)
            internals.set_exiting(trainer, True)

    def _save_after_signal(self, guard: PreemptionGuard, trainer: Any) -> bool:
        """Save if there was a signal, unless that is done already. Return whether there was one."""
        if not self._has_saved and guard.should_stop():
            self._has_saved = True
            internals.save_for_resume(trainer)
        return self._has_saved

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
        self._requeue = self._agreement = None
        self._has_saved = False

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number
