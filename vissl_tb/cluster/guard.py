"""`PreemptionGuard`, which turns a scheduler's signal on any rank into a stop of all ranks at one step."""

import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, ClassVar

from vissl_tb.cluster.agreement import SignalAgreement, open_agreement
from vissl_tb.cluster.jobs import detect_preemption
from vissl_tb.cluster.preemption import Preemption
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.cluster.signals import ChildSignalFilter, install_handler, restore_handlers
from vissl_tb.common.reporting import logger


class PreemptionGuard:
    """Catches the scheduler's signals, so that all ranks can save a checkpoint before they exit:

        with PreemptionGuard() as guard:
            for step in range(start_step, max_steps):
                train(step)
                if guard.should_stop():
                    save(step)
                    break

    After a signal, leaving the block raises `SystemExit` with a code other than 0. If the signal was a
    warning of the time limit, the job is also requeued. After SIGTERM the scheduler decides that.

    Args:
        signals: The signals to catch. The default is those that the job's scheduler sends.
        requeue: True requeues in the scheduler's way, and False not at all. A function is called on rank 0.

    Raises:
        ValueError: If a signal does not exist, or the block is entered outside the main thread.
    """

    _latest_signal: ClassVar[str | None] = None  # lets the hook record how an attempt ended
    _entered: ClassVar["PreemptionGuard | None"] = None  # and the adapters stop their trainers

    def __init__(
        self, *, signals: Iterable[int] | None = None, requeue: bool | Callable[[], object] = True
    ) -> None:
        self._signals = None if signals is None else [signal.Signals(number) for number in signals]
        self._requeue = requeue
        self._preemption = Preemption()
        self._handlers: dict[signal.Signals, Any] = {}
        self._final = self._warning = 0
        self._agreement: SignalAgreement | None = None

    def __enter__(self) -> "PreemptionGuard":
        self._final = self._warning = 0
        PreemptionGuard._latest_signal = None
        self._preemption = detect_preemption()
        signals = self._preemption.signals if self._signals is None else self._signals
        self._handlers = install_handler(signals, self._note)
        self._child_filter = ChildSignalFilter(signals)
        self._outer, PreemptionGuard._entered = PreemptionGuard._entered, self
        return self

    def should_stop(self) -> bool:
        """Return whether any rank has had a signal. All ranks must call this, and get the same answer."""
        self._agreement = self._agreement or open_agreement()
        final, warning = (self._agreement or SignalAgreement()).first_signals([self._final, self._warning])
        for number in filter(None, (warning, final)):
            self._note(number)
        return bool(final or warning)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None or issubclass(kind, SystemExit):  # after an error, the others may be gone
                self._leave(self._agreement or SignalAgreement())
        finally:
            restore_handlers(self._handlers)
            if self._agreement is not None:
                self._agreement.close()
            self._handlers, self._agreement, self._child_filter.signals = {}, None, ()
            PreemptionGuard._entered = self._outer

    def _note(self, number: int, frame: FrameType | None = None) -> None:
        """Remember a signal. A final one ends the job for good, and a warning asks it to requeue itself."""
        if self._preemption.is_final(number):
            self._final = number
        else:
            self._warning = number
        PreemptionGuard._latest_signal = signal.Signals(self._final or number).name

    def _leave(self, ranks: SignalAgreement) -> None:
        """Exit if there was a signal. All wait until rank 0 has requeued, as one exit may end the job."""
        final, warning = self._final, self._warning
        with suppress(RuntimeError):
            final, warning = ranks.highest([final, warning])
        if not (final or warning):
            return
        self._note(final or warning)
        code = self._tell_scheduler() if is_primary_rank() else 0
        with suppress(RuntimeError):
            (code,) = ranks.highest([code])
        raise SystemExit(code or 128 + (final or warning))

    def _tell_scheduler(self) -> int:
        """Requeue if that is due, and return the exit code that the scheduler needs, or 0 for any."""
        logger.warning("vissl_tb: stopping after %s", PreemptionGuard._latest_signal)
        if self._final:
            if self._preemption.before_final_exit is not None:
                self._preemption.before_final_exit()
        elif callable(self._requeue):
            self._requeue()
        elif self._requeue:
            return self._preemption.request_requeue() or 0
        return 0


def latest_signal() -> str | None:
    """Return the name of the signal that the latest guard has caught, if any."""
    return PreemptionGuard._latest_signal


def entered_guard() -> PreemptionGuard | None:
    """Return the guard whose block the program is in, if any."""
    return PreemptionGuard._entered


def reclaim_signals(guard: PreemptionGuard) -> None:
    """Install the guard's handlers again, after a framework has replaced them with its own."""
    install_handler(guard._handlers, guard._note)
