"""Saves checkpoints, and loads them with torch's `weights_only`, which runs no code from the file.

NumPy values and our own config are allowed too, since training states often hold them.
"""

import codecs
import pickle
import threading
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


_lock = threading.RLock()  # or one load would take the types away from another


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a config as a call, because `weights_only` refuses to fill a subclass of dict."""
        return (CfgNode, (dict(value),)) if type(value) is CfgNode else NotImplemented


def _save_safely(state: Any, file: BinaryIO) -> None:
    torch.save(state, file, pickle_module=SimpleNamespace(Pickler=_Pickler, __name__="pickle"))


def _load_safely(path: str, *, mmap: bool = False) -> Any:
    # From 2.6 it is the default, which leaves users torch's variable for turning it off.
    options: dict[str, Any] = {"weights_only": True} if torch.__version__ < "2.6" else {}
    with _allowing_plain_data():
        return torch.load(path, map_location="cpu", mmap=mmap, **options)


@contextmanager
def _allowing_plain_data() -> Iterator[None]:
    """Allow our types in the block. What the program has allowed stays allowed, also for other threads."""
    with _lock:
        before = list(torch.serialization.get_safe_globals())
        ours = [kind for kind in _PLAIN_DATA if kind not in before]
        if hasattr(torch.serialization, "safe_globals"):
            with torch.serialization.safe_globals(ours):
                yield
            return
        torch.serialization.add_safe_globals(ours)
        try:
            yield
        finally:  # torch 2.4 can only remove all of them
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(before)
