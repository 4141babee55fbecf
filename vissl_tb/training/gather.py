"""Gathers values from all ranks in a collective, as JSON: any function's results, and `gather_and_merge`.

So nothing is pickled, and an error on one rank reaches all.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from vissl_tb.cluster.ranks import process_group
from vissl_tb.device.transfer import whole_tensor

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


def gather_and_merge(
    metrics: Mapping[Any, Any], aggregation_func: Callable[[list[Any]], Any] | None = None
) -> dict[Any, Any]:
    """Gather a dict from every rank, and merge them key by key. All ranks must call this.

    Args:
        metrics: This rank's values: numbers, text, lists, tensors, arrays, or nested mappings of those.
        aggregation_func: Turns the list of the ranks' values for a key into one result, such as `sum`.

    Returns:
        The same dict on every rank. Each value is the list of the ranks' values, or its aggregate. Ranks that
        lack a key are left out of its list. Tensors and arrays arrive as numbers or lists.

    Raises:
        TypeError, ValueError: On every rank, if any rank's values cannot be gathered.
    """

    def encode() -> Any:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a mapping, not a {type(metrics).__name__}")
        return _encoded(metrics, "")

    return _merged(dict(enumerate(gather_results(encode))), "", aggregation_func)  # type: ignore[no-any-return]


def _encoded(value: Any, name: str) -> Any:
    """Turn a value into JSON. A mapping becomes `{"items": [[key, value], ...]}`, to keep integer keys."""
    if isinstance(value, torch.Tensor) and (value := whole_tensor(value)) is None:
        raise ValueError(f"{name!r} is a DTensor that is not replicated; pass its full_tensor()")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        if bad := [key for key in keys if not isinstance(key, str | int | float)]:
            raise TypeError(f"a key must be a string or a number, not {bad[0]!r}")
        pairs = zip(keys, value.values(), strict=True)
        return {"items": [[key, _encoded(child, _child_name(name, key))] for key, child in pairs]}
    if isinstance(value, list | tuple):
        return [_encoded(item, name) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"{name!r} is a {type(value).__name__}; only numbers, text, tensors and lists are gathered"
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(child) for key, child in value["items"]}
    return [_decoded(item) for item in value] if isinstance(value, list) else value


def _merged(by_rank: dict[int, Any], name: str, aggregate: Callable[[list[Any]], Any] | None) -> Any:
    """Merge the ranks' encoded values for the key `name`."""
    dicts = [rank for rank, value in by_rank.items() if isinstance(value, dict)]
    if not dicts:
        values = [_decoded(value) for value in by_rank.values()]
        return values if aggregate is None else aggregate(values)
    if len(dicts) < len(by_rank):
        other = next(rank for rank in by_rank if rank not in dicts)
        raise ValueError(f"{name!r} is a dict on rank {dicts[0]} but a value on rank {other}")
    children: dict[Any, dict[int, Any]] = {}
    for rank, value in by_rank.items():
        for key, child in value["items"]:
            children.setdefault(key, {})[rank] = child
    return {key: _merged(child, _child_name(name, key), aggregate) for key, child in children.items()}


def _child_name(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)
