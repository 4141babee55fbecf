"""Helpers that the framework adapters share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from vissl_tb.api.framework_hook import FrameworkHook

STATE_KEY = "vissl_tb"  # where the hook's state goes in a framework's checkpoint


@contextmanager
def importing(framework: str) -> Iterator[None]:
    """Explain which extra to install if an import in the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"vissl_tb.integrations.{framework} needs {framework} ({error}). "
            f"Install vissl-tb[{framework}], as docs/frameworks.md describes.",
            name=error.name,
        ) from error


class DataTimer:
    """Times the section `data`, for a framework that only tells when loading begins and ends."""

    def __init__(self) -> None:
        self._section: AbstractContextManager[None] | None = None

    def begin(self, hook: FrameworkHook) -> None:
        """Start timing. If it was started already, start again from now."""
        self.cancel()
        if hook.is_open:
            self._section = hook.section("data")
            self._section.__enter__()

    def end(self) -> None:
        self._leave(None)

    def cancel(self) -> None:
        self._leave(InterruptedError)

    def _leave(self, error: type[BaseException] | None) -> None:
        section, self._section = self._section, None
        if section is not None:
            section.__exit__(error, None, None)
