"""torch's sharding, from wherever this version keeps it."""

# ruff: noqa: F401
try:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
except ImportError:  # before 2.6
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
