"""Keeps `torch.compile` out of logging calls. Dynamo would trace into our queues, locks and pinned memory."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

_F = TypeVar("_F", bound=Callable[..., Any])
_eval_frame: Any = torch._C._dynamo.eval_frame


def _swap_to_read_callback() -> object:
    callback = _eval_frame.set_eval_frame(None)
    _eval_frame.set_eval_frame(callback)
    return callback


# torch 2.4 cannot read the callback directly.
_dynamo_callback = getattr(_eval_frame, "get_eval_frame_callback", _swap_to_read_callback)


def is_compiling() -> bool:
    """Return whether Dynamo is tracing this call, or would trace the functions that it calls.

    The latter is so after it has given up on one frame of a compiled function.
    """
    return is_dynamo_compiling() or _dynamo_callback() is not None


def run_uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Break the graph, and run a function as plain Python. Call this only if `is_compiling()`."""
    return torch.compiler.disable(function)(*args, **kwargs)


def never_compiled(function: _F) -> _F:
    """Decorate a function so that it always runs as plain Python.

    Unlike `torch.compiler.disable`, this does not import Dynamo, which takes seconds. The calls that come at
    every step make the same check themselves, to spare the wrapper's time.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return run_uncompiled(function, *args, **kwargs) if is_compiling() else function(*args, **kwargs)

    return cast(_F, call)
