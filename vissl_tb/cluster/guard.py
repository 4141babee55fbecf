"""`PreemptionGuard`, which turns a scheduler's signal on any rank into a stop of all ranks at one step."""

import json
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, ClassVar

from vissl_tb.cluster.file_store import store_for_frequent_use
from vissl_tb.cluster.jobs import detect_preemption
from vissl_tb.cluster.ranks import gloo_of, group_store, is_primary_rank, process_group
from vissl_tb.cluster.schedulers import Preemption
from vissl_tb.cluster.signals import (
    ChildSignalFilter,
    SavedHandlers,
    install_handler,
    restore_handlers,
    unprotected_workers,
)
from vissl_tb.common.reporting import logger

_LATEST_PREFIX_KEY = "vissl_tb/guard"
_POLL_SEC = 0.02


class SignalAgreement:
    """Combines the signal numbers that the ranks have received. 0 stands for no signal.

    This base class serves a single process and returns its input. In the subclasses every method is a
    collective, so all ranks must call it.
    """

    def highest(self, numbers: Sequence[int]) -> Sequence[int]:
        """Return the maximum of each number over all ranks. This waits until all have called it."""
        return numbers

    def first_signals(self, numbers: Sequence[int]) -> Sequence[int]:
        """Return zeros until a rank has given a signal. All ranks get the signals at the same call."""
        return self.highest(numbers)

    def close(self) -> None:
        pass


class _OverGloo(SignalAgreement):
    """Agrees in a gloo group of its own, so that it never gets mixed up with the program's collectives."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self._group: Any = dist.new_group(backend="gloo", timeout=group_store().timeout)
        self._gloo = gloo_of(self._group)

    def highest(self, numbers: Sequence[int]) -> Sequence[int]:
        import torch

        tensor = torch.tensor(numbers, device="cpu")
        if process_group() is not None:
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def close(self) -> None:
        import torch.distributed as dist

        if process_group() is not None:
            with suppress(RuntimeError, ValueError):
                dist.destroy_process_group(self._group)
        del self._group, self._gloo  # in this order


class _OverStore(SignalAgreement):
    """Agrees through the c10d store, for jobs without gloo, which may not connect where NCCL can.

    One key holds the last call that any rank has passed, and the signals once there are some. A rank
    with a signal stops the job at the call after that one, so no rank has to wait for another.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._store, self._world_size = group_store(), world_size
        self._prefix = _agree_on_prefix(self._store, rank, world_size)
        self._busy_store = store_for_frequent_use(self._store)
        self._calls = self._meetings = 0
        self._seen = self._busy_store.compare_set(self._prefix, "", "[0]")

    def highest(self, numbers: Sequence[int]) -> Sequence[int]:
        self._meetings += 1
        store, key = self._store, f"{self._prefix}/{self._meetings}"
        store.append(f"{key}/given", json.dumps(list(numbers)) + "\n")
        if store.add(f"{key}/count", 1) == self._world_size:
            given = map(json.loads, store.get(f"{key}/given").splitlines())
            store.set(key, json.dumps([max(column) for column in zip(*given, strict=True)]))
        return list(json.loads(store.get(key)))

    def first_signals(self, numbers: Sequence[int]) -> Sequence[int]:
        self._calls += 1
        while True:
            passed, *signals = json.loads(self._seen)
            if signals or (passed >= self._calls and not any(numbers)):
                return signals if signals and self._calls > passed else [0] * len(numbers)
            wanted = [passed, *numbers] if any(numbers) else [self._calls]
            self._seen = self._busy_store.compare_set(self._prefix, self._seen, json.dumps(wanted))


def _agree_on_prefix(store: Any, rank: int, world_size: int) -> str:
    """Return a new prefix for keys, the same on all ranks. It uses the store alone, and no collective.

    The store may outlive a restart. So a rank trusts a prefix only once rank 0 has seen it sign in.
    """
    if rank == 0:
        prefix = f"{_LATEST_PREFIX_KEY}/{uuid.uuid4().hex}"
        store.set(_LATEST_PREFIX_KEY, prefix)
        store.wait([f"{prefix}/here/{other}" for other in range(1, world_size)])
        store.set(f"{prefix}/all here", "")
        return prefix
    deadline, seen, signed_in = time.monotonic() + store.timeout.total_seconds(), "", ""
    while time.monotonic() < deadline:
        latest = str(store.get(_LATEST_PREFIX_KEY).decode())
        if signed_in and store.check([f"{signed_in}/all here"]):
            return signed_in
        if latest != seen:
            seen, signed_in = latest, latest if store.add(f"{latest}/here/{rank}", 1) == 1 else ""
        time.sleep(_POLL_SEC)
    raise RuntimeError("not all ranks have called PreemptionGuard.should_stop")


def open_agreement() -> SignalAgreement | None:
    """Set up an agreement between all ranks, or return None if there is only one. This is a collective."""
    group = process_group()
    if group is None or group.size() == 1:
        return None
    import torch.distributed as dist

    return _OverGloo() if "gloo" in dist.get_backend_config(group) else _OverStore(group.rank(), group.size())


class PreemptionGuard:
    """Catches the scheduler's signals, so that all ranks can save a checkpoint before they exit:

        with PreemptionGuard() as guard:
            for step in range(start_step, max_steps):
                train(step)
                if guard.should_stop():
                    save(step)
                    break

    After a signal, leaving the block raises `SystemExit` with a code other than 0. If the signal was a
    warning of the time limit, the job is also requeued. After SIGTERM the scheduler decides that. A job whose
    hook has done all of `max_steps` is left to finish.

    Args:
        signals: The signals to catch. The default is those that the job's scheduler sends.
        requeue: True requeues in the scheduler's way, and False not at all. A function is called on rank 0.
        requeue_on: The signals after which the job requeues itself. The default is the scheduler's warnings:
            under SLURM, SIGUSR1 and SIGUSR2. With `--signal=TERM@300`, give `[signal.SIGTERM]`.

    Raises:
        ValueError: If a signal does not exist, or the block is entered outside the main thread.
    """

    _latest_signal: ClassVar[str | None] = None  # lets the hook record how an attempt ended
    _left_at: ClassVar[float] = 0.0  # on `time.monotonic`; later attempts have not had that signal
    _entered: ClassVar["PreemptionGuard | None"] = None  # and the adapters stop their trainers

    # These belong to the process, as signal handlers do.
    _is_training_done: ClassVar[Callable[[], bool] | None] = None  # asks the latest hook
    _has_said_stop: ClassVar[bool] = False
    _left_over: ClassVar[int] = 0  # a signal that came after a training's last step, for the next guard
    _filtered_pids: ClassVar[set[int]] = set()  # workers that were forked inside a guard

    _requeue_on: list[signal.Signals] | None = None

    def __init__(
        self,
        *,
        signals: Iterable[int] | None = None,
        requeue: bool | Callable[[], object] = True,
        requeue_on: Iterable[int] | None = None,
    ) -> None:
        self._signals = None if signals is None else [signal.Signals(number) for number in signals]
        self._requeue = requeue
        self._requeue_on = None if requeue_on is None else [signal.Signals(number) for number in requeue_on]
        self._preemption = Preemption()
        self._handlers: SavedHandlers = {}
        self._final = self._warning = 0
        self._agreement: SignalAgreement | None = None

    def __enter__(self) -> "PreemptionGuard":
        self._preemption = detect_preemption()
        caught = self._preemption.signals if self._signals is None else self._signals
        signals = [*dict.fromkeys([*caught, *(self._requeue_on or ())])]
        if signals and threading.current_thread() is not threading.main_thread():
            raise ValueError(
                "PreemptionGuard must be entered on the main thread, as only that can catch signals. Enter "
                "it there, around the code that starts this thread. If the framework handles preemption "
                "itself, as Ray does, leave the guard out."
            )
        self._final = self._warning = 0
        self._has_let_finish = False
        PreemptionGuard._latest_signal, PreemptionGuard._has_said_stop = None, False
        if _has_done_last_step():  # that was an earlier training
            watch_training(None)
        self._handlers = install_handler(signals, self._note)
        self._child_filter = ChildSignalFilter(signals)
        self._outer, PreemptionGuard._entered = PreemptionGuard._entered, self
        self._earlier_workers = set(unprotected_workers()) - self._filtered_pids
        if self._earlier_workers and signals:
            logger.warning(
                "vissl_tb: %d worker processes were started before PreemptionGuard, so the scheduler's "
                "signal will kill them before a checkpoint is saved. Enter the guard before the first use "
                "of a DataLoader.",
                len(self._earlier_workers),
            )
        left_over, PreemptionGuard._left_over = PreemptionGuard._left_over, 0
        if left_over:
            self._note(left_over)
        return self

    def should_stop(self) -> bool:
        """Return whether any rank has had a signal. All ranks must call this, and get the same answer.

        The first call after the hook's last step returns False, so that the job can finish.
        """
        ranks = self._open_agreement()
        final, warning = ranks.first_signals([self._final, self._warning])
        if not (final or warning):
            return False
        for number in filter(None, (warning, final)):
            self._note(number)
        if not self._has_let_finish and ranks.highest([int(_is_finishing())])[0]:
            self._has_let_finish = True
            return False
        PreemptionGuard._has_said_stop = True
        return True

    def _open_agreement(self) -> SignalAgreement:
        self._agreement = self._agreement or open_agreement()
        return self._agreement or SignalAgreement()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_planned = isinstance(error, SystemExit) and (not error.code or self._final or self._warning)
        try:
            if error is None or is_planned:  # after a failure, the others may be gone, or wait for this rank
                self._leave(self._agreement or SignalAgreement())
        finally:
            restore_handlers(self._handlers)
            if self._agreement is not None:
                self._agreement.close()
            self._handlers, self._agreement, self._child_filter.signals = {}, None, ()
            PreemptionGuard._entered, PreemptionGuard._left_at = self._outer, time.monotonic()
            self._filtered_pids.update(set(unprotected_workers()) - self._earlier_workers)

    def _note(self, number: int, frame: FrameType | None = None) -> None:
        """Remember a signal. A final one ends the job for good, and a warning asks it to requeue itself."""
        if self._preemption.is_final(number) if self._requeue_on is None else number not in self._requeue_on:
            self._final = number
        else:
            self._warning = number
        PreemptionGuard._latest_signal = signal.Signals(self._final or number).name

    def _leave(self, ranks: SignalAgreement) -> None:
        """Exit if there was a signal. All wait until rank 0 has requeued, as one exit may end the job."""
        final, warning, is_finishing = self._final, self._warning, int(_is_finishing())
        with suppress(RuntimeError):
            final, warning, is_finishing = ranks.highest([final, warning, is_finishing])
        if is_finishing or not (final or warning):
            PreemptionGuard._latest_signal, PreemptionGuard._left_over = None, final or warning
            return
        self._note(final or warning)
        code = self._tell_scheduler() if is_primary_rank() else 0
        with suppress(RuntimeError):
            (code,) = ranks.highest([code])
        raise SystemExit(code or 128 + (final or warning))

    def _tell_scheduler(self) -> int:
        """Requeue if that is due, and return the exit code that the scheduler needs, or 0 for any."""
        logger.warning("vissl_tb: stopping after %s", PreemptionGuard._latest_signal)
        # A site may warn with SIGTERM, but `scancel` and a preemption send that too.
        is_being_ended = self._preemption.is_being_ended
        if self._final or (self._warning == signal.SIGTERM and is_being_ended and is_being_ended()):
            if self._preemption.before_final_exit is not None:
                self._preemption.before_final_exit()
        elif callable(self._requeue):
            self._requeue()
        elif self._requeue:
            return self._preemption.request_requeue() or 0
        return 0


def watch_training(is_done: Callable[[], bool] | None) -> None:
    """Tell guards how to find out whether the present training has done its last step."""
    PreemptionGuard._is_training_done = is_done


def _has_done_last_step() -> bool:
    is_done = PreemptionGuard._is_training_done
    return is_done is not None and is_done()


def _is_finishing() -> bool:
    return _has_done_last_step() and not PreemptionGuard._has_said_stop


def fewest_over_ranks(guard: PreemptionGuard, count: int) -> int:
    """Return the lowest of the ranks' counts. This is a collective."""
    return -guard._open_agreement().highest([-count])[0]


def latest_signal(since: float) -> str | None:
    """Return the signal that a guard has held at or after this monotonic time, unless the job may finish."""
    is_current = PreemptionGuard._entered is not None or PreemptionGuard._left_at >= since
    return PreemptionGuard._latest_signal if is_current and not _is_finishing() else None


def entered_guard() -> PreemptionGuard | None:
    """Return the guard whose block the program is in, if any."""
    return PreemptionGuard._entered


def reclaim_signals(guard: PreemptionGuard) -> None:
    """Install the guard's handlers again, after a framework has replaced them with its own."""
    install_handler(guard._handlers, guard._note)
