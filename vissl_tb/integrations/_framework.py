"""What the integrations share."""

from collections.abc import Iterator
from contextlib import contextmanager

STATE_KEY = "vissl_tb"  # where the hook's state goes in a framework's checkpoint


@contextmanager
def importing(framework: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"vissl_tb.integrations.{framework} needs {framework} ({error}). "
            f"Install vissl-tb[{framework}], as docs/frameworks.md describes.",
            name=error.name,
        ) from error
