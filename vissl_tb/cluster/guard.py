"""Turning a scheduler's signal, on any rank, into a stop of all ranks at one step."""

import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, ClassVar

from vissl_tb.cluster.ranks import detect_ranks
from vissl_tb.cluster.requeue import (
    LOCAL_REQUEUE_CODE,
    request_requeue,
    sit_out_grace_time,
    under_local_executor,
)
from vissl_tb.core.distributed import group_store, process_group
from vissl_tb.core.problems import logger

# These mean that someone has decided the job's fate. Any other signal is a time-limit warning.
_FINAL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class PreemptionGuard:
    """Holds the scheduler's signals, so that all ranks can checkpoint before they exit:

        with PreemptionGuard() as guard:
            for step in range(start_step, max_steps):
                train(step)
                if guard.should_stop():
                    save(step)
                    break

    After a signal, leaving the block raises `SystemExit` with a nonzero code. A time-limit warning
    (USR1 or USR2) also requeues the job: through SLURM or submitit's local executor, by calling
    `requeue` on rank 0 if that is a function, or not at all if it is false. TERM never does.
    """

    _latest_signal: ClassVar[str | None] = None  # lets the hook record how an attempt ended

    def __init__(
        self,
        *,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
        requeue: bool | Callable[[], object] = True,
    ) -> None:
        self._signals = [signal.Signals(number) for number in signals]
        self._requeue = requeue
        self._handlers: dict[signal.Signals, Any] = {}
        self._final = self._warning = 0
        self._group: Any = None

    def __enter__(self) -> "PreemptionGuard":
        self._final = self._warning = 0
        PreemptionGuard._latest_signal = None
        self._handlers = {number: signal.signal(number, self._note) for number in self._signals}
        multiprocessing.util.register_after_fork(self, PreemptionGuard._shield_worker)
        return self

    def should_stop(self) -> bool:
        """A collective: true on all ranks at the same call, once any of them has had a signal."""
        world = process_group()
        if self._group is None and world is not None and world.size() > 1:
            import torch.distributed as dist

            # A gloo group of its own, so that asking never waits for a GPU.
            self._group = dist.new_group(backend="gloo", timeout=group_store().timeout)
        final, warning = self._highest(self._final, self._warning)
        for number in filter(None, (warning, final)):
            self._note(number)
        return bool(final or warning)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None or issubclass(kind, SystemExit):  # after an error, the others may be gone
                self._leave()
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if self._group is not None and process_group() is not None:
                import torch.distributed as dist

                with suppress(RuntimeError, ValueError):
                    dist.destroy_process_group(self._group)
            self._handlers, self._group = {}, None

    def _note(self, number: int, frame: FrameType | None = None) -> None:
        if number in _FINAL:
            self._final = number
        else:
            self._warning = number
        PreemptionGuard._latest_signal = signal.Signals(self._final or number).name

    def _highest(self, *numbers: int) -> list[int]:
        if self._group is None or process_group() is None:
            return list(numbers)
        import torch

        tensor = torch.tensor(numbers, device="cpu")
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def _leave(self) -> None:
        """No rank exits before rank 0 has saved and requeued, since one exit may end the whole job."""
        final, warning = self._final, self._warning
        with suppress(RuntimeError):
            final, warning = self._highest(final, warning)
        if not (final or warning):
            return
        self._note(final or warning)
        requeued = 0
        if detect_ranks().rank == 0:
            logger.warning("vissl_tb: stopping after %s", PreemptionGuard._latest_signal)
            if self._final:
                sit_out_grace_time()
            elif callable(self._requeue):
                self._requeue()
            elif self._requeue:
                requeued = int(request_requeue())
        with suppress(RuntimeError):
            (requeued,) = self._highest(requeued)
        raise SystemExit(
            LOCAL_REQUEUE_CODE if requeued and under_local_executor() else 128 + (final or warning)
        )

    def _shield_worker(self) -> None:
        """SLURM signals every process of a job, and a data loader fails if TERM kills its worker.

        So a child of `multiprocessing` takes TERM from its parent alone.
        """
        if signal.SIGTERM in self._handlers and hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_exit_when_parent_says, daemon=True).start()
        elif signal.SIGTERM in self._handlers:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit_when_parent_says() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (os.getppid(), os.getpid()):
        pass
    os._exit(0)


def latest_signal() -> str | None:
    return PreemptionGuard._latest_signal
