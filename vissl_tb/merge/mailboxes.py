"""Messages between the ranks and rank 0, through the job's c10d store.

Each rank has one slot, which it fills only when rank 0 has emptied it, and one for rank 0's reply.
So the store holds two keys for each rank, however long the run is and however slow rank 0.
"""

import json
from typing import Any

import torch.distributed

_EMPTY = b"-"
_CLOSED = b"closed"


class Mailboxes:
    """Make and use these on a background thread: any call may block while the store's host is down."""

    def __init__(self, store: Any, name: str, rank: int, world_size: int) -> None:
        own = store.clone()  # a connection of its own never waits behind the training thread's
        # A store outlives a hook, and may outlive an attempt.
        generation = own.add(f"vissl_tb/{name}/generation/{rank}", 1)
        dist: Any = torch.distributed  # its stubs lack half of a store's methods
        self._store = dist.PrefixStore(f"vissl_tb/{name}/{generation}", own)
        self._rank = rank
        self._others = range(1, world_size)
        self._slots = [f"to0/{other}" for other in self._others]
        if rank == 0:
            self._store.multi_set(self._slots, [_EMPTY] * len(self._slots))

    def offer(self, message: bytes) -> bool:
        """Whether this rank's slot was free."""
        return bool(self._store.compare_set(f"to0/{self._rank}", _EMPTY, message) == message)

    def reply(self) -> Any:
        """Rank 0's latest reply to this rank, or None."""
        found = self._peek(f"from0/{self._rank}")
        return None if found in (_EMPTY, b"") else json.loads(found)

    def rank_0_closed(self) -> bool:
        return self._peek("state") == _CLOSED

    def collect(self) -> dict[int, Any]:
        found = zip(self._others, self._store.multi_get(self._slots), strict=True)
        messages = {rank: message for rank, message in found if message != _EMPTY}
        if messages:
            self._store.multi_set([self._slots[rank - 1] for rank in messages], [_EMPTY] * len(messages))
        return {rank: json.loads(message) for rank, message in messages.items()}

    def send_replies(self, replies: dict[int, Any]) -> None:
        self._store.multi_set([f"from0/{rank}" for rank in replies], list(map(json.dumps, replies.values())))

    def close(self) -> None:
        self._store.set("state", _CLOSED)
        for rank in self._others:
            self._store.delete_key(f"to0/{rank}")
            self._store.delete_key(f"from0/{rank}")

    def _peek(self, key: str) -> bytes:
        return self._store.compare_set(key, _EMPTY, _EMPTY)  # type: ignore[no-any-return]  # `get` would wait
