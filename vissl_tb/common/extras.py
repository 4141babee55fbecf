"""Imports a library that only an extra installs, and says how to get it."""

from importlib import import_module
from typing import Any

from vissl_tb.common.reporting import InputError


class MissingExtraError(InputError, ImportError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        message = f"{needed_by} needs {module} ({error}). Install it with: pip install 'vissl-tb[{extra}]'"
        raise MissingExtraError(message) from None
