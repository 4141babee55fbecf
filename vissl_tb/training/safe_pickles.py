"""Saving and loading with `weights_only`, widened to the plain data that training states hold."""

import codecs
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch
from fvcore.common.config import CfgNode

_NUMPY_KINDS = "?bBhHiIlLqQefdFDSU"  # not `O`, which may hold anything
_PLAIN_DATA: list[Any] = [
    CfgNode,
    codecs.encode,  # how pickle writes bytes; torch allows it from 2.5
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(kind)) for kind in _NUMPY_KINDS},
]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """`weights_only` fills no subclass of dict, but it may call one."""
        return (CfgNode, (dict(value),)) if type(value) is CfgNode else NotImplemented


def save(state: Any, file: BinaryIO) -> None:
    torch.save(state, file, pickle_module=SimpleNamespace(Pickler=_Pickler, __name__="pickle"))


def load(path: str, *, mmap: bool = False) -> Any:
    # From 2.6 it is the default, which leaves users torch's variable for turning it off.
    options: dict[str, Any] = {"weights_only": True} if torch.__version__ < "2.6" else {}
    with _allowing_plain_data():
        return torch.load(path, map_location="cpu", mmap=mmap, **options)


@contextmanager
def _allowing_plain_data() -> Iterator[None]:
    """torch's own `safe_globals` would afterwards forbid those that the program had allowed."""
    before = list(torch.serialization.get_safe_globals())
    torch.serialization.add_safe_globals(_PLAIN_DATA)
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
