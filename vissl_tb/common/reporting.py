"""How trouble reaches the user: one warning per cause, and an exception only in strict mode."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("vissl_tb")


class InputError(ValueError):
    """A mistake in what a user gave: a config, a variable, a path. Commands show it with no traceback."""


class WarningReporter:
    """The causes that one attempt has reported. Shared by all of its threads."""

    def __init__(self, *, strict: bool = False) -> None:
        self.pending_error: Exception | None = None
        self._strict = strict
        self._reported: set[object] = set()

    def warn(self, cause: object, message: str) -> None:
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("vissl_tb: %s", message)

    def has_warned_of(self, cause: object) -> bool:
        return cause in self._reported

    def storage_fault(self, cause: object, message: str, error: Exception | None = None) -> None:
        """Warn, and in strict mode leave an error for the training thread's next call."""
        if self._strict:
            self.pending_error = self.pending_error or error or OSError(message)
        self.warn(cause, message)

    @contextmanager
    def warn_on_error(self, part: str) -> Iterator[None]:
        """A fault in one probe, observer or record stays there."""
        try:
            yield
        except Exception as error:
            self.skip(part, error)

    def skip(self, part: str, error: Exception) -> None:
        self.warn((part, type(error)), f"skipping {part}, which failed: {error!r}")

    def raise_pending(self) -> None:
        error, self.pending_error = self.pending_error, None
        if error is not None:
            raise error
