"""Adapters that put the hook into other frameworks, with one module for each."""

from importlib import import_module as _import_module


def __getattr__(name: str) -> object:
    if name not in ("accelerate", "deepspeed", "lightning", "transformers", "vissl"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")
