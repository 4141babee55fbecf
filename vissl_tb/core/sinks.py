"""Where records go."""

from typing import Protocol

from vissl_tb.core.records import Record


class Sink(Protocol):
    def put(self, record: Record) -> bool:
        """Returns at once, and says whether the record was taken."""


class Nowhere:
    """The sink of a rank that neither writes nor has anyone to tell."""

    def put(self, record: Record) -> bool:
        return False
