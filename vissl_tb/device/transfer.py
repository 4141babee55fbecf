"""Copies tensors from a device to the host without making the training thread wait.

For a CUDA tensor, the training thread enqueues two copies into a ring of pinned memory: the values, and then
a flag. Another thread later sees the flag set, and reads the values as plain bytes, with no call to CUDA.
"""

import threading
from collections import deque
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from vissl_tb.device.cuda import RING, UnreadableTensor, first_line, gpu, require_values

RING_BYTES = 64 << 20  # torch rounds pinned memory up to a power of two
_WORD = 8
_ALIGNMENT = 64
_MOST_SLOTS = 4096  # beyond these, the sender reads old ones itself: nobody else may want them


class Slot:
    """One tensor's room in the ring: a flag word that the device sets last, and the bytes after it.

    Any thread may read it. The first to find the flag set copies the bytes out, which frees the room.
    """

    __slots__ = ("_copy", "_dtype", "_memory", "_size", "end", "start")

    def __init__(self, memory: NDArray[np.uint8], start: int, size: int, dtype: torch.dtype) -> None:
        self.start, self.end = start, start + _span_of(size)
        self._memory, self._size, self._dtype = memory, size, dtype
        self._copy: bytearray | None = None

    @property
    def is_read(self) -> bool:
        return self._copy is not None

    def read(self) -> bool:
        """Copy the bytes out if they have arrived, and return whether they have."""
        if self._copy is None and self._memory[self.start]:
            first = self.start + _WORD
            copy = bytearray(self._memory[first : first + self._size].data)
            if self._copy is None:  # if another thread was faster, the ring may have moved on under this one
                self._copy = copy
        return self._copy is not None

    def result(self) -> torch.Tensor | None:
        return torch.frombuffer(self._copy, dtype=self._dtype) if self.read() else None


class Ring:
    """Hands out slots of pinned memory in a circle. A slot's room is reused only after it has been read.

    Any thread that logs may `send`. The lock guards the list of slots.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._bytes = gpu.pinned(RING_BYTES)
            self._words = self._bytes.view(torch.int64)
        self._memory = self._bytes.numpy()
        self._slots: deque[Slot] = deque()
        self._ones: dict[Any, torch.Tensor] = {}  # by stream, since another stream might find one unfilled
        self._lock = threading.Lock()

    def send(self, flat: torch.Tensor) -> Slot | None:
        """Enqueue a tensor's copy on the current stream. Return None if the device is a whole ring behind."""
        if not self._lock.acquire(blocking=False):  # a signal handler must not wait for its own thread
            return None
        try:
            size = flat.numel() * flat.element_size()
            if (start := self._room_for(_span_of(size))) is None:
                return None
            stream = gpu.stream(flat.device)
            if stream not in self._ones:
                self._ones[stream] = flat.new_ones(1, dtype=torch.int64)
            self._memory[start] = 0
            self._bytes[start + _WORD : start + _WORD + size].view(flat.dtype).copy_(flat, non_blocking=True)
            self._words[start // _WORD : start // _WORD + 1].copy_(self._ones[stream], non_blocking=True)
            self._slots.append(Slot(self._memory, start, size, flat.dtype))
            return self._slots[-1]
        finally:
            self._lock.release()

    def _room_for(self, span: int) -> int | None:
        """Return the offset of `span` free bytes, or None if unfinished copies fill the ring."""
        slots, size = self._slots, len(self._memory)
        while slots and (slots[0].is_read or (len(slots) > _MOST_SLOTS and slots[0].read())):
            slots.popleft()
        while slots:
            oldest, end = slots[0].start, slots[-1].end
            if end + span <= (size if oldest < end else oldest):
                return end
            if span <= oldest < end:
                return 0
            if not slots[0].read():  # so that a stalled reader never fills the ring
                return None
            slots.popleft()
        return 0 if span <= size else None


def _span_of(size: int) -> int:
    """Return how many bytes a slot takes, with its flag and rounded up to the alignment."""
    return -(-(_WORD + size) // _ALIGNMENT) * _ALIGNMENT


_MARKS_OF_A_SHARD = frozenset({"_fsdp_flattened", "_is_flat_param", "ds_id"})


class Transfer(Protocol):
    """A copy of a tensor that may still be on its way to the host."""

    def result(self) -> torch.Tensor | None:
        """Return the values as a flat CPU tensor, or None until they have arrived. Any thread may ask."""


class _FinishedTransfer(NamedTuple):
    """A copy that the calling thread has made and waited for."""

    on_host: torch.Tensor

    def result(self) -> torch.Tensor:
        return self.on_host


_the_ring = cache(Ring)


def start_transfer(tensor: torch.Tensor) -> Transfer:
    """Begin to copy a tensor to the host. It must be contiguous and not empty, and nobody may change it."""
    flat = tensor if tensor.dim() == 1 else tensor.view(-1)
    if RING.is_on and gpu.is_ordinary(flat):
        try:
            if (slot := _the_ring().send(flat)) is not None:  # a full ring costs a wait, but no point
                return slot
        except Exception as error:
            RING.turn_off(error)
    return _FinishedTransfer(copy_to_host(flat))


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Bring a tensor to the CPU in the plain way, which waits for its device."""
    require_values(tensor)
    try:
        on_host = tensor.detach().cpu()
    except Exception as error:
        raise UnreadableTensor(f"its device has failed ({first_line(error)})") from error
    require_values(on_host)  # under `FakeTensorMode`, even a real tensor's copy is fake
    return on_host


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor, or a replicated DTensor's local copy. Return None if this rank has only a shard."""
    placements = getattr(tensor, "placements", None)
    if placements is None:
        return tensor
    if all(placement.is_replicate() for placement in placements):
        return tensor.detach().to_local()  # type: ignore[attr-defined, no-any-return]
    return None


def is_flattened_shard(tensor: object) -> bool:
    """Return whether this is a parameter that FSDP1 or DeepSpeed's ZeRO-3 has flattened and sharded."""
    return not _MARKS_OF_A_SHARD.isdisjoint(getattr(tensor, "__dict__", ()))
