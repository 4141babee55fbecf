"""torch's sharding, from wherever this version keeps it."""

# ruff: noqa: F401
import pytest
import torch

try:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
except ImportError:  # before 2.6
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

FSDP2_ON_CPUS = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="FSDP2 is public, and runs on CPUs, from torch 2.6"
)
