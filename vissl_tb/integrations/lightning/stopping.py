"""Acts on a scheduler's signal between two steps, because only from there can Lightning resume exactly."""

from typing import Any

from vissl_tb.cluster.agreement import SignalAgreement, open_agreement
from vissl_tb.cluster.guard import entered_guard, reclaim_signals
from vissl_tb.cluster.signals import install_handler
from vissl_tb.integrations.lightning import internals


class StopBetweenSteps:
    """Stops the trainer for a `PreemptionGuard`. With no guard, it delays Lightning's own requeue."""

    def __init__(self) -> None:
        self._requeue: Any = None  # Lightning's own handler, which would save in the middle of a step
        self._agreement: SignalAgreement | None = None
        self._signal = 0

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
            if guard.should_stop() and not trainer.received_sigterm:
                internals.save_and_stop(trainer)
        elif self._requeue is not None:
            (number,) = (self._agreement or SignalAgreement()).first_signals([self._signal])
            if number:
                requeue, self._requeue = self._requeue, None
                requeue(number, None)

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
        self._requeue = self._agreement = None

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number
