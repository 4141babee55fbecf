"""Bringing tensors to the host without making the training thread wait for their device."""

import time
from collections.abc import Callable

import torch

_WITH_EVENTS = ("cuda", "xpu")
_POLL_SEC = 0.002


def fetch(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start to copy a tensor that nobody else will change. Call the result on another thread."""
    if tensor.device.type not in _WITH_EVENTS:
        return tensor.cpu
    backend = torch.get_device_module(tensor.device)
    copy = tensor.to("cpu", non_blocking=True)
    copied = backend.Event()
    copied.record(backend.current_stream(tensor.device))

    def wait() -> torch.Tensor:
        while not copied.query():  # `synchronize` would spin on a core
            time.sleep(_POLL_SEC)
        return copy

    return wait


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor itself, a replicated DTensor's local copy, or None if this rank holds only a share."""
    placements = getattr(tensor, "placements", None)
    if placements is None:
        return tensor
    if all(placement.is_replicate() for placement in placements):
        return tensor.detach().to_local()  # type: ignore[attr-defined, no-any-return]
    return None
