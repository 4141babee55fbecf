"""The default process group, for code that must not import torch just to find that there is none."""

import sys
from typing import Any


def process_group() -> Any:
    """None unless one is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None


def group_store() -> Any:
    """The default group's store. `ProcessGroup.get_group_store` is missing from older versions of torch."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def gloo_of(group: Any) -> Any:
    """To hold while the group is destroyed, and to drop after it. None if it has no gloo.

    Gloo's threads need the GIL to free their last tensors. In torch 2.4, a group that is freed waits for
    them with the GIL held, for ever, while its backend alone lets go of the GIL first.
    """
    torch = sys.modules["torch"]
    has_gloo = "cpu:gloo" in torch.distributed.get_backend_config(group)
    return group._get_backend(torch.device("cpu")) if has_gloo else None
