"""Every call that this library makes to CUDA. Only the thread that called the library may make one.

A call from another thread would invalidate a graph capture, and abort the process after a device's fault.
"""

import ctypes
from typing import Any

import torch

from vissl_tb.common.reporting import WarningReporter


class Cuda:
    device_type = "cuda"
    is_built = bool(torch.version.cuda or torch.version.hip)

    def current_device(self) -> torch.device | None:
        """None until the program has used it: anything that we did there would cost a context."""
        if not (self.is_built and torch.cuda.is_initialized()):
            return None
        index = torch.cuda.current_device()
        is_used = torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined, unused-ignore]
        return torch.device("cuda", index) if is_used else None

    def is_capturing(self) -> bool:
        """torch asks this without making a context."""
        return self.is_built and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def stream(self, device: torch.device) -> Any:
        return torch.cuda.current_stream(device)

    def timed_event(self, device: torch.device) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.stream(device))
        return event

    def pinned(self, size: int) -> torch.Tensor:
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
    """What a capture records has no value yet, and a replay calls no Python."""
    if not gpu.is_capturing():
        return False
    reporter.warn("capture", "ignoring calls during a CUDA graph's capture; log after the replay instead")
    return True
