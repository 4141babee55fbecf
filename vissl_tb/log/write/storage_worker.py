"""The base of the two threads that write files. They retry after errors, and callers wait a limited time."""

import time
from abc import abstractmethod
from pathlib import Path

from vissl_tb.common.records import Record, Scalar
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel, Worker

_PERIOD_SEC = 0.9
_RETRY_SEC = 0.05
_STUCK_WAIT_SEC = 0.1
_BATCH_RECORDS = 4096


class StorageWorker(Worker):
    """Encodes a batch of records with `_absorb`, and writes it with `_store`.

    It takes the next batch only when the last one is written. So during a fault records stay in the
    inbox, whose size is limited. Callers set `_stuck` and the worker clears it; both sides add to `_faults`.
    """

    def __init__(self, name: str, directory: Path, sync_every_sec: float, reporter: WarningReporter) -> None:
        super().__init__(name, _PERIOD_SEC, reporter)
        self.directory = directory
        self._name = name
        self._hurried_period = _RETRY_SEC
        self._sync_every_sec = sync_every_sec
        self._synced_at = time.monotonic()
        self._failing = False  # the last cycle raised
        self._stuck = False  # the last flush timed out
        self._faults: set[object] = set()  # the causes that were reported since the last sync

    def wait_for_flush(self, level: FlushLevel, timeout: float) -> bool:
        """Wait until all records so far have reached `level`. If they do not, warn and return False."""
        request = self.request_flush(level, timeout)
        # Programs call `writer.flush()` at every step, and must not sit out a dead mount each time.
        gave_up = level is FlushLevel.WRITTEN and self._stuck and not request.wait(_STUCK_WAIT_SEC)
        reached = not (gave_up and self._stuck) and request.wait()
        if self.has_died:
            self._report("died", f"the thread of {self._title} has died, so no more points are written")
            return False
        if not reached:
            self._stuck = True
            self._report_timeout(level, timeout)
        if level is FlushLevel.CLOSED and self.dropped and not self.forked:
            self._report("dropped", f"{self.dropped} records were dropped from {self._title}")
        return reached

    @abstractmethod
    def _absorb(self, records: list[Record | Scalar]) -> None:
        """Prepare these records for `_store`. This must not raise, because they have left the inbox."""

    @abstractmethod
    def _store(self, *, sync: bool) -> None:
        """Write what was absorbed. When it is called again after an error, it must not repeat anything."""

    def _before_flush(self, level: FlushLevel) -> None:
        """Absorb what a flush must also store, now that all earlier records are."""

    def _finish(self) -> None:
        """Absorb what belongs at the very end of the attempt."""

    @property
    def _title(self) -> str:
        return f"the {self._name} in {self.directory}"

    def _cycle(self) -> None:
        level = max((request.level for request in self._flush_requests), default=FlushLevel.WRITTEN)
        until = self._taken_count + len(self._inbox)
        self._store(sync=False)
        if self._taken_count == until:  # there may be work that no record has brought
            self._absorb([])
            self._store(sync=False)
        while self._taken_count < until:
            self._stuck = False
            self._absorb(self._take(min(until - self._taken_count, _BATCH_RECORDS)))
            self._store(sync=False)
            if self._awaits_device:
                break
        due = self._due_requests()
        if due:
            self._before_flush(max(request.level for request in due))
            self._store(sync=False)
        is_last = any(request.level is FlushLevel.CLOSED for request in due)
        if is_last:
            self._finish()
        is_sync_due = time.monotonic() - self._synced_at >= self._sync_every_sec
        # Only a sync proves that a fault is over: some file systems accept writes that they cannot keep.
        if level >= FlushLevel.SYNCED or is_sync_due or self._failing:
            self._store(sync=True)
            self._synced_at = time.monotonic()
            if not self._awaits_device:
                faults, self._faults = self._faults, set()
                self._reporter.forget(faults)
        if is_last:
            self._release()
        self._failing = self._stuck = False
        for request in due:
            request.complete()

    def _fail(self, error: Exception) -> None:
        self._failing, self._stalled_at = True, time.monotonic()
        self._report(
            getattr(error, "errno", None) or type(error),
            f"cannot write {self._title}: {error}. Training goes on. Points wait in memory until writing "
            "works again, and are lost if the job ends before that.",
            error,
        )

    def _overflow(self) -> None:
        message = f"{self._title} is too far behind, so new records are being dropped; check that disk"
        self._reporter.storage_fault((self._name, "full"), message)

    def _report_timeout(self, level: FlushLevel, timeout: float) -> None:
        if level is not FlushLevel.CLOSED and self._failing:
            return  # the error has a warning of its own
        if level is not FlushLevel.CLOSED:
            cost = "are lost if the process is killed now"
        elif self._outlives_close_timeout():
            cost = "are lost if the process exits now"
        else:
            cost = "are missing from it"
        message = (
            f"{self._title} was not on disk after {timeout:.3g} s; its latest points {cost}. "
            "If that disk is only slow, raise TIMEOUT_SEC."
        )
        self._report(cost, message, TimeoutError(message))

    def _report(self, cause: object, message: str, error: Exception | None = None) -> None:
        self._faults.add((self._name, cause))
        self._reporter.storage_fault((self._name, cause), message, error)
