"""Bringing tensors to the host without making the training thread wait for their device."""

import torch

_WITH_EVENTS = ("cuda", "xpu")


class Transfer:
    """The copy of a tensor that nobody else will change. Any thread may ask for the `result`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._copied = tensor, None
        if tensor.device.type in _WITH_EVENTS:
            backend = torch.get_device_module(tensor.device)
            self._tensor, self._copied = tensor.to("cpu", non_blocking=True), backend.Event()
            self._copied.record(backend.current_stream(tensor.device))

    def result(self) -> torch.Tensor | None:
        """None until it has arrived."""
        return self._tensor.cpu() if self._copied is None or self._copied.query() else None


def whole_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor itself, a replicated DTensor's local copy, or None if this rank holds only a share."""
    placements = getattr(tensor, "placements", None)
    if placements is None:
        return tensor
    if all(placement.is_replicate() for placement in placements):
        return tensor.detach().to_local()  # type: ignore[attr-defined, no-any-return]
    return None
