"""Carries packets to rank 0 and its status back, through the job's c10d store.

Each group of 128 ranks appends to one inbox key and reads one status key. So rank 0 reads few keys, and the
store holds the same few however long the run is. Emptying an inbox may lose a packet; its rank resends it.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed

from vissl_tb.cluster.file_store import innermost_store, store_for_frequent_use

GROUP_RANKS = 128
_EMPTY = b"-"
_LARGEST_COMPARED = 1 << 20
_CONNECT_SEC = 10


class StoreAddress(NamedTuple):
    """Where a rank meets the others: the store, and the name that its keys begin with."""

    store: Any
    name: str  # the same on all ranks, and different for hooks that run side by side
    rank: int
    world_size: int


class Channel:
    """One rank's connection to the store. Any call may block, so use it only on the exchange's thread.

    After an error, the next call connects again.
    """

    def __init__(self, address: StoreAddress) -> None:
        self._address = address
        self._connection: Any = None
        self._has_failed = False
        prefix = f"vissl_tb/{address.name}"
        groups = range(-(-address.world_size // GROUP_RANKS))
        self._counter = f"{prefix}/attempts"
        self._inboxes = [f"{prefix}/inbox/{group}" for group in groups]
        self._status_keys = [f"{prefix}/board/{group}" for group in groups]

    def draw_attempt_id(self) -> int:
        """Empty the inboxes, and return an attempt id that is higher than any that the store has seen."""
        with self._connected() as store:
            store.multi_set(self._inboxes, [_EMPTY] * len(self._inboxes))
            return int(store.add(self._counter, 1))

    def collect(self, attempt: int) -> list[bytes] | None:
        """Take the packets out of all inboxes. Return None if a later attempt now owns them."""
        with self._connected() as store:
            latest, *inboxes = store.multi_get([self._counter, *self._inboxes])
            if int(latest) != attempt:
                return None
            found = []
            for key, inbox in zip(self._inboxes, inboxes, strict=True):
                if inbox == _EMPTY:
                    continue
                now = store.compare_set(key, inbox, _EMPTY) if len(inbox) < _LARGEST_COMPARED else inbox
                if now != _EMPTY:
                    store.set(key, _EMPTY)
                    inbox = now
                found.append(inbox[len(_EMPTY) :])
            return found

    def publish_status(self, statuses: list[bytes]) -> None:
        """Publish rank 0's status, with one message for each group of ranks."""
        with self._connected() as store:
            store.multi_set(self._status_keys, statuses)

    def read_status(self) -> bytes | None:
        """Read the status for this rank's group, or return None if there is none yet."""
        with self._connected() as store:  # `get` would wait for the key
            found = store.compare_set(self._status_keys[self._address.rank // GROUP_RANKS], _EMPTY, _EMPTY)
        return None if found in (_EMPTY, b"") else bytes(found)

    def send(self, packet: bytes) -> None:
        with self._connected() as store:
            store.append(self._inboxes[self._address.rank // GROUP_RANKS], packet)

    def close(self) -> None:
        """Let go of the store, so that its port is free once the process group is destroyed."""
        self._connection, self._address = None, self._address._replace(store=None)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            if self._connection is None:
                self._connection = self._connect()
            yield self._connection
        except Exception:
            self._connection, self._has_failed = None, True
            raise

    def _connect(self) -> Any:
        """Open a connection of our own, which never waits behind the training thread's."""
        dist: Any = torch.distributed  # its stubs lack half of a store's methods
        store = innermost_store(self._address.store)
        if not isinstance(store, dist.TCPStore):
            return store_for_frequent_use(self._address.store)
        if self._has_failed:  # torch would retry a dead host, with pages of C++ warnings
            socket.create_connection((store.host, store.port), _CONNECT_SEC).close()
        # Unlike `clone`, this has its own timeout, and works on every version of torch.
        timeout = timedelta(seconds=_CONNECT_SEC)
        return dist.TCPStore(store.host, store.port, is_master=False, timeout=timeout, wait_for_workers=False)
