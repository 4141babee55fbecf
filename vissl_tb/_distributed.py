"""The default process group, for code that must not import torch just to find that there is none."""

import sys
from typing import Any


def process_group() -> Any:
    """None unless one is initialised."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None
