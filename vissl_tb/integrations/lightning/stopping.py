"""Acting on a scheduler's signal between two steps, which is where Lightning can resume exactly."""

import signal
from typing import Any

from vissl_tb.cluster.agreement import SignalAgreement, open_agreement
from vissl_tb.cluster.guard import entered_guard, reclaim_signals
from vissl_tb.cluster.signals import install_handler


class Stopping:
    def __init__(self) -> None:
        self._requeue: Any = None  # Lightning's own handler, which would save in the middle of a step
        self._ranks: SignalAgreement | None = None
        self._signal = 0

    def prepare(self, trainer: Any) -> None:
        """Once Lightning has set its handlers. It restores the earlier ones at its end."""
        if (guard := entered_guard()) is not None:
            reclaim_signals(guard)
            return
        environment = getattr(trainer.strategy, "cluster_environment", None)
        environment = environment or trainer._accelerator_connector.cluster_environment
        number = getattr(environment, "requeue_signal", None)
        if number is not None and type(handler := signal.getsignal(number)).__name__ == "_HandlersCompose":
            self._requeue, self._ranks = handler, open_agreement()
            install_handler([number], self._note_signal)

    def after_step(self, trainer: Any) -> None:
        if (guard := entered_guard()) is not None:
            if guard.should_stop() and not trainer.received_sigterm:
                _save(trainer)
                trainer._signal_connector.received_sigterm = True  # it exits once it has logged this step
        elif self._requeue is not None:
            (number,) = (self._ranks or SignalAgreement()).first_signals([self._signal])
            if number:
                requeue, self._requeue = self._requeue, None
                requeue(number, None)

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()
        self._requeue = self._ranks = None

    def _note_signal(self, number: int, frame: object) -> None:
        self._signal = number


def _save(trainer: Any) -> None:
    """Where `ckpt_path="last"` looks, and where Lightning looks by itself under SLURM."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_last", None) is True:
            callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
    trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
