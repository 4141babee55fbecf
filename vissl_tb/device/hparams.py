"""Flattens hyperparameters into the three types that TensorBoard has: bool, float and text."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from vissl_tb.common.records import Hparam
from vissl_tb.common.secrets import masked_value
from vissl_tb.device.fast_paths import UnreadableTensor
from vissl_tb.device.transfer import copy_to_host

_EXACT_INTEGERS = 1 << 53


def read_hparams(mapping: Any) -> dict[str, Hparam]:
    """Flatten a nested mapping into names like `optimizer/lr`, with values that TensorBoard can store.

    An argparse `Namespace` or a dataclass counts as the mapping of its fields.
    """
    if isinstance(mapping, Namespace | SimpleNamespace) or _is_dataclass_instance(mapping):
        mapping = _as_dict(mapping)
    if not isinstance(mapping, Mapping):
        kind = type(mapping).__name__
        raise TypeError(f"hyperparameters must be a mapping, a Namespace or a dataclass, not a {kind}")
    # Twice, since a value may repeat a secret that only a later name gives away.
    leaves = [(name, masked_value(name, value)) for name, value in _leaves(mapping, "")]
    return {name: masked_value(name, value) for name, value in leaves}


def _is_dataclass_instance(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _as_dict(value: Any) -> Any:
    """Turn nested namespaces and dataclasses into dicts. `dataclasses.asdict` would copy every value."""
    if _is_dataclass_instance(value):
        return {field.name: _as_dict(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Namespace | SimpleNamespace):
        return {name: _as_dict(child) for name, child in vars(value).items()}
    return value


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
    if isinstance(value, torch.Tensor):
        try:
            on_host = copy_to_host(value)
        except UnreadableTensor:
            return f"a tensor of shape {tuple(value.shape)}"
        value = on_host.item() if on_host.numel() == 1 else value
    if isinstance(value, np.generic):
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
