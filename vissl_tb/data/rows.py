"""Turning a batch of per-sample outputs into CSV rows."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from vissl_tb.core.text import csv_cell

_PLAIN = {int, float, bool}


def read_indices(indices: Any) -> list[int]:
    numbers = _as_list("indices", indices)
    if not set(map(type, numbers)) <= {int}:
        numbers = list(map(_plain, numbers))
    if not set(map(type, numbers)) <= {int} or (numbers and not 0 <= min(numbers) <= max(numbers) < 1 << 63):
        raise ValueError("indices must be whole numbers that are not negative")
    return numbers


def csv_rows(indices: list[int], columns: Mapping[str, Any]) -> list[bytes]:
    cells: list[Iterable[str]] = [map(str, indices)]
    for name, column in columns.items():
        values = _as_list(name, column)
        if len(values) != len(indices):
            raise ValueError(f"the column {name!r} has {len(values)} values for {len(indices)} indices")
        cells.append(map(str if set(map(type, values)) <= _PLAIN else _cell, values))
    return [f"{','.join(row)}\n".encode(errors="backslashreplace") for row in zip(*cells, strict=True)]


def _as_list(name: str, column: Any) -> list[Any]:
    values = _plain(column)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name!r} must hold one value for each sample, but is one {type(values).__name__}")
    return list(values)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _cell(value: Any) -> str:
    value = _plain(value)
    if isinstance(value, int | float) or value is None:
        return "" if value is None else str(value)
    if isinstance(value, list | tuple | dict):
        value = json.dumps(
            value, ensure_ascii=False, default=lambda item: getattr(item, "tolist", item.__str__)()
        )
    return csv_cell(str(value))
