"""Exchanges JSON between all ranks, so that nothing is pickled and an error on one rank reaches all."""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from vissl_tb.cluster.ranks import process_group

_ERRORS: tuple[type[Exception], ...] = (TypeError, ValueError, FileNotFoundError, OSError, RuntimeError)


def gather_results(produce: Callable[[], Any]) -> list[Any]:
    """Call `produce` on each rank, and return all results. If it raises on one rank, all ranks raise."""
    group = process_group()
    if group is None:
        return [json.loads(json.dumps(produce()))]
    own_error = None
    try:
        message = json.dumps({"result": produce()})
    except Exception as error:
        own_error = error
        kind = next((index for index, known in enumerate(_ERRORS) if isinstance(error, known)), -1)
        message = json.dumps({"kind": kind, "error": str(error)})
    replies = [json.loads(data) for data in _all_gather(message.encode(), group)]
    for rank, reply in enumerate(replies):
        if "error" in reply:
            raise _ERRORS[reply["kind"]](f"on rank {rank}: {reply['error']}") from own_error
    return [reply["result"] for reply in replies]


def _all_gather(data: bytes, group: dist.ProcessGroup) -> list[bytes]:
    # The config reads "cuda:nccl", or "cpu:gloo,cuda:gloo".
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else getattr(group, "bound_device_id", None) or devices[0]
    sizes = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(group.size())]
    dist.all_gather(sizes, torch.tensor([len(data)], device=device))
    lengths = torch.cat(sizes).tolist()
    padded = torch.frombuffer(bytearray(data.ljust(max(lengths))), dtype=torch.uint8).to(device)
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return [part[:length].cpu().numpy().tobytes() for part, length in zip(parts, lengths, strict=True)]
