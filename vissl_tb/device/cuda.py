"""Wraps the CUDA calls that logging makes, so that tests can put a stand-in for a GPU in their place.

Only the thread that called the library may make one. A call from another thread would invalidate a graph
capture, and would abort the process after a fault of the device. Two other modules call CUDA directly:
`histograms/kernel.py` launches its kernel, and `cluster/task.py` picks a rank's GPU.
"""

import ctypes
from typing import Any

import torch

from vissl_tb.common.reporting import WarningReporter


class Cuda:
    """torch's CUDA functions, under the conditions in which they are safe to call. Use the instance `gpu`."""

    device_type = "cuda"
    is_built = bool(torch.version.cuda or torch.version.hip)

    def current_device(self) -> torch.device | None:
        """Return the current GPU, or None if the program has not used it.

        Using it first would cost a context.
        """
        if not (self.is_built and torch.cuda.is_initialized()):
            return None
        index = torch.cuda.current_device()
        is_used = torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined, unused-ignore]
        return torch.device("cuda", index) if is_used else None

    def is_capturing(self) -> bool:
        """Return whether a CUDA graph is being captured on the current stream. This makes no context."""
        return self.is_built and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def stream(self, device: torch.device) -> Any:
        return torch.cuda.current_stream(device)

    def timed_event(self, device: torch.device) -> Any:
        """Record an event on the device's current stream, and return it."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.stream(device))
        return event

    def pinned(self, size: int) -> torch.Tensor:
        """Allocate pinned host memory that is never freed."""
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # freeing it calls CUDA, even at exit
        return memory

    def memory_stats(self, device: torch.device) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(device)

    def uuid(self, device: torch.device) -> str:
        return f"GPU-{getattr(torch.cuda.get_device_properties(device), 'uuid', 'unknown')}"

    def name(self, device: torch.device) -> str:
        return torch.cuda.get_device_name(device)


gpu = Cuda()


def refuses_capture(reporter: WarningReporter) -> bool:
    """Return True, with a warning, if a logging call must be ignored because a graph is being captured.

    What a capture records has no value yet, and a replay calls no Python.
    """
    if not gpu.is_capturing():
        return False
    reporter.warn("capture", "ignoring calls during a CUDA graph's capture; log after the replay instead")
    return True
