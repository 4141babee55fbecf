"""Wraps the CUDA calls that logging makes, with a switch for each fast way off a GPU.

There is one plain way: `.cpu()` on the calling thread, which waits for the device. The three fast ways
below avoid that wait. Each takes only tensors that `gpu.is_ordinary` accepts, and each is turned off for the
rest of the process when it fails. `VISSL_TB_PLAIN_CUDA=1` turns all of them off.

Only the thread that called the library may call CUDA. A call from another thread would invalidate a graph
capture, and would abort the process after a fault of the device. Two other modules call CUDA directly:
`histogram_kernel.py` launches its kernel, and `cluster/task.py` picks a rank's GPU. Tests put a
stand-in for a GPU in the place of `gpu`'s methods.
"""

import ctypes
import os
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from vissl_tb.common.reporting import WarningReporter

PLAIN_VARIABLE = "VISSL_TB_PLAIN_CUDA"
# A device belongs to the process and not to an attempt, so its warnings come once in a process.
device_reporter = WarningReporter()
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class UnreadableTensor(Exception):
    """A tensor's values cannot be had, through no mistake in the call. It is skipped with a warning."""


class FastPath:
    """One fast way. `cost` says what the user loses without it."""

    def __init__(self, name: str, cost: str) -> None:
        self.name, self._cost = name, cost
        self.failure: str | None = None

    @property
    def is_on(self) -> bool:
        return self.failure is None and os.environ.get(PLAIN_VARIABLE, "") in ("", "0")

    def turn_off(self, reason: Exception | str) -> None:
        self.failure = reason if isinstance(reason, str) else first_line(reason)
        device_reporter.warn(
            self,
            f"{self.name} failed ({self.failure}), so {self._cost} in this process. "
            "`vissl-tb env --gpu` checks this machine.",
        )


RING = FastPath("the pinned ring", "each logged GPU value now waits for the device")
KERNEL = FastPath("the Triton kernel", "histograms use the slower torch.histc")
TIMED_EVENTS = FastPath("timing with CUDA events", "there are no more Speed/ tags")


def first_line(error: Exception) -> str:
    """Describe an error in one line. Those of CUDA and Triton have dozens."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


def warn_of_skipping(name: str, error: Exception) -> None:
    """Warn that a value is left out. All values that fail for the same reason get one warning."""
    reason = str(error) if isinstance(error, UnreadableTensor) else first_line(error)
    cause = reason if isinstance(error, UnreadableTensor) else type(error)
    device_reporter.warn(cause, f"skipping {name!r} and others like it: {reason}")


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

    def is_ordinary(self, tensor: torch.Tensor) -> bool:
        """Return whether a fast way may take this tensor: a plain one with real memory, outside tracing.

        A subclass may claim any shape and dtype while its data is elsewhere. A kernel that was launched on
        its address would end the CUDA context, which no `except` can undo.
        """
        return (
            type(tensor) in PLAIN_TYPES
            and tensor.is_cuda
            and tensor.layout is torch.strided
            and not is_tracing()
            and _address_of(tensor) != 0
        )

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


def is_tracing() -> bool:
    """Return whether torch is recording or rerouting operations, so that ours might not really run."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def require_values(tensor: torch.Tensor) -> None:
    """Raise `UnreadableTensor` for a tensor that has a shape but no values."""
    if tensor.is_meta or (type(tensor) not in PLAIN_TYPES and is_fake(tensor)):
        raise UnreadableTensor("a meta or fake tensor has no values")
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    if is_dense and tensor.device.type in ("cpu", "cuda") and tensor.numel() and not _address_of(tensor):
        raise UnreadableTensor("its memory has been freed, as under offloading, or it is inside a transform")


def _address_of(tensor: torch.Tensor) -> int:
    """Return where a tensor's storage begins, or 0. A view of a freed storage has an address all the same."""
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr() if storage.nbytes() else 0
    except RuntimeError:  # under `torch.func`, a tensor has no storage
        return 0
