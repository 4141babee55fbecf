"""`gather_and_merge`, which brings nested dicts from all ranks together in a collective."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from vissl_tb.cluster.collectives import gather_results
from vissl_tb.device.transfer import whole_tensor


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
