"""Lets all ranks agree on whether a stop signal has come, over the job's network and with no GPU sync."""

import json
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vissl_tb.cluster.file_store import store_for_frequent_use
from vissl_tb.cluster.ranks import gloo_of, group_store, process_group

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
