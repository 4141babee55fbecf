"""Switches for the fast ways of getting values off a GPU.

There is one plain way: `.cpu()` on the calling thread, which waits for the device. The three fast ways
below avoid that wait. Each takes only tensors that `gpu.is_ordinary` accepts, and each is turned off for the
rest of the process when it fails. `VISSL_TB_PLAIN_CUDA=1` turns all of them off.
"""

import os

from vissl_tb.common.reporting import WarningReporter

PLAIN_VARIABLE = "VISSL_TB_PLAIN_CUDA"
# A device belongs to the process and not to an attempt, so its warnings come once in a process.
device_reporter = WarningReporter()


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
