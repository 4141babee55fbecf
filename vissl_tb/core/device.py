"""Bringing tensors to the host without making the training thread wait for their device."""

from functools import cache
from typing import NamedTuple, Protocol

import torch

from vissl_tb.core.accelerator import gpu
from vissl_tb.core.ring import Ring

_MARKS_OF_A_SHARD = frozenset({"_fsdp_flattened", "_is_flat_param", "ds_id"})


class Transfer(Protocol):
    def result(self) -> torch.Tensor | None:
        """The values on the host, flat, or None until they have arrived. Any thread may ask."""


class _PlainTransfer(NamedTuple):
    """The thread that asks does the copy, and waits for it."""

    flat: torch.Tensor

    def result(self) -> torch.Tensor:
        return self.flat.cpu()


_the_ring = cache(Ring)


def transfer(tensor: torch.Tensor) -> Transfer:
    """Of a contiguous tensor that is not empty, and that nobody else will change."""
    flat = tensor if tensor.dim() == 1 else tensor.view(-1)
    if flat.device.type != gpu.device_type:
        return _PlainTransfer(flat)
    return _the_ring().send(flat) or _PlainTransfer(flat.cpu())  # a full ring costs a wait, and no point


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor itself, a replicated DTensor's local copy, or None if this rank holds only a share."""
    placements = getattr(tensor, "placements", None)
    if placements is None:
        return tensor
    if all(placement.is_replicate() for placement in placements):
        return tensor.detach().to_local()  # type: ignore[attr-defined, no-any-return]
    return None


def is_flattened_shard(tensor: object) -> bool:
    """As a parameter is under FSDP1 and DeepSpeed's ZeRO-3."""
    return not _MARKS_OF_A_SHARD.isdisjoint(getattr(tensor, "__dict__", ()))
