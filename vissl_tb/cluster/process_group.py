"""Gives access to torch's default process group, without importing torch just to find that there is none."""

import math
import sys
from contextlib import suppress
from typing import Any


def process_group() -> Any:
    """Return the default process group, or None if none is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None


def group_store() -> Any:
    """Return the default group's store. Older versions of torch have no public way to get it."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def collective_timeout_sec() -> float:
    """Return how long the default group lets a collective wait, or infinity if that is not known."""
    group, timeouts = process_group(), [math.inf]
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):  # torch has no public way to ask
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return min(timeouts)


def gloo_of(group: Any) -> Any:
    """Return a group's gloo backend, or None. Hold it while the group is destroyed, and drop it afterwards.

    Gloo's threads need the GIL to free their last tensors. In torch 2.4, freeing a group waits for them with
    the GIL held, which never ends. Freeing the backend alone releases the GIL first.
    """
    torch = sys.modules["torch"]
    has_gloo = "cpu:gloo" in torch.distributed.get_backend_config(group)
    return group._get_backend(torch.device("cpu")) if has_gloo else None
