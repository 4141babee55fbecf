"""The histories that one attempt copies in the background. A kill leaves them to the next one."""

import sqlite3
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from vissl_tb.core.problems import Problems
from vissl_tb.log.branches import History, draft_history
from vissl_tb.log.ledger import Ledger
from vissl_tb.log.notes import Kept, Restated
from vissl_tb.log.reruns import keep
from vissl_tb.log.storage.copies import in_background
from vissl_tb.log.storage.files import safe_names


class Copying:
    def __init__(self, log: Path, ledger: Ledger, keeps: list[str], problems: Problems) -> None:
        self._log, self._problems = log, problems
        # With the note that says that each is done, if it leaves no history to adopt.
        self._under_way: dict[Future[History | None], Kept | Restated] = {}
        for name in keeps:
            self._under_way[in_background(partial(keep, log, name, safe_names(ledger.sub_runs)))] = Kept(name)
        if ledger.attempts[0].parent and not ledger.is_restated:
            self._under_way[in_background(partial(draft_history, log, list(ledger.attempts)))] = Restated()

    def results(self) -> Iterator[History | Kept | Restated]:
        for copy in [copy for copy in self._under_way if copy.done()]:
            note = self._under_way.pop(copy)
            if isinstance(error := copy.exception(), OSError | sqlite3.Error):
                message = f"cannot copy a history in {self._log}: {error}. The next attempt tries again."
                self._problems.storage_fault("copy", message)
            else:
                yield copy.result() or note

    def wait(self, seconds: float) -> None:
        if wait(self._under_way, max(0.0, seconds)).not_done:
            self._problems.warn("copy", f"copying a history in {self._log} is left to the next attempt")
