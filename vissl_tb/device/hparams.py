"""Flattens hyperparameters into the three types that TensorBoard has: bool, float and text."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from vissl_tb.common.records import Hparam

_EXACT_INTEGERS = 1 << 53


def read_hparams(mapping: Mapping[Any, Any]) -> dict[str, Hparam]:
    """Flatten a nested mapping into names like `optimizer/lr`, with values that TensorBoard can store."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"hyperparameters must be a mapping, not a {type(mapping).__name__}")
    return dict(_leaves(mapping, ""))


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Hparam]]:
    """Yield names and values. Any key is accepted, since an odd argument of a model must not end its run."""
    for key, value in tree.items():
        text = key if isinstance(key, str) else str(key)
        name = prefix + (text.encode(errors="backslashreplace").decode() or "''")
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{name}/")
        else:
            yield name, _hparam(value)


def _hparam(value: Any) -> Hparam:
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        value = value.item()
    if isinstance(value, bool):
        return value
    is_long = isinstance(value, int) and abs(value) > _EXACT_INTEGERS  # a seed, say
    if isinstance(value, Real) and not is_long and math.isfinite(value):
        return float(value)
    # A default repr holds an address, which would differ in every attempt.
    if hasattr(value, "__qualname__"):
        value = value.__qualname__
    elif str(value) == object.__repr__(value):
        value = type(value).__qualname__
    return str(value).encode(errors="backslashreplace").decode()
