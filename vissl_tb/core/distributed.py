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
