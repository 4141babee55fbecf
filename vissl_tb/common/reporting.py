"""Tells the user about trouble: one warning for each cause, an error in strict mode, or a missing extra."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

logger = logging.getLogger("vissl_tb")


class InputError(ValueError):
    """A mistake in what a user gave: a config, a variable or a path. Commands show it with no traceback."""


class WarningReporter:
    """Logs the warnings of one attempt, and leaves out repeats.

    A `cause` is any hashable key. Each message needs a key of its own, or it would silence another one.
    All of an attempt's threads call this with no lock; a race can at worst print a warning twice. Only
    the training thread clears `pending_error`.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self.pending_error: Exception | None = None
        self._strict = strict
        self._reported: set[object] = set()

    def warn(self, cause: object, message: str) -> None:
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("vissl_tb: %s", message)

    def forget(self, causes: Iterable[object]) -> None:
        """Warn again if one of these causes comes back. Call this once the trouble is over."""
        self._reported.difference_update(causes)

    def storage_fault(self, cause: object, message: str, error: Exception | None = None) -> None:
        """Warn, and in strict mode keep an error for the training thread's next call to raise."""
        if self._strict:
            self.pending_error = self.pending_error or error or OSError(message)
        self.warn(cause, message)

    @contextmanager
    def warn_on_error(self, part: str) -> Iterator[None]:
        """Turn an error in the block into a warning that names the `part`, such as a probe."""
        try:
            yield
        except Exception as error:
            self.warn_of_error(part, error)

    def warn_of_error(self, part: str, error: Exception) -> None:
        self.warn((part, type(error)), f"skipping {part}, which failed: {error!r}")

    def raise_pending(self) -> None:
        """Raise the storage error that strict mode has kept, if there is one."""
        error, self.pending_error = self.pending_error, None
        if error is not None:
            raise error


class MissingExtraError(InputError, ImportError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        message = f"{needed_by} needs {module} ({error}). Install it with: pip install 'vissl-tb[{extra}]'"
        raise MissingExtraError(message) from None
