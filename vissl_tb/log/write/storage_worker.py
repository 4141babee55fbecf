"""A worker that writes to storage: it retries for ever, and its callers never wait for ever."""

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
    """Takes a batch only when the one before is written, so that a fault backs up into the inbox."""

    def __init__(self, name: str, directory: Path, sync_every_sec: float, reporter: WarningReporter) -> None:
        super().__init__(name, _PERIOD_SEC, reporter)
        self.directory = directory
        self._name = name
        self._hurried_period = _RETRY_SEC
        self._sync_every_sec = sync_every_sec
        self._synced_at = time.monotonic()
        self._failing = False
        self._stuck = False

    def wait_for_flush(self, level: FlushLevel, timeout: float) -> bool:
        """Wait until everything put so far is written, synced or closed. If it is not, say so."""
        request = self.request_flush(level, timeout)
        # Programs call `writer.flush()` every step; each call must not sit out a dead mount.
        impatient = level is FlushLevel.WRITTEN and self._stuck and not request.wait(_STUCK_WAIT_SEC)
        reached = not (impatient and self._stuck) and request.wait()
        if not reached:
            self._stuck = True
            self._report_timeout(level, timeout)
        if level is FlushLevel.CLOSED and self.dropped and not self.forked:
            message = f"{self.dropped} records were dropped from the {self._name} in {self.directory}"
            self._reporter.storage_fault((self._name, "dropped"), message)
        return reached

    @abstractmethod
    def _absorb(self, records: list[Record | Scalar]) -> None:
        """Prepare these records for `_store`. Must not raise: they have left the inbox."""

    @abstractmethod
    def _store(self, *, sync: bool) -> None:
        """Write out what was absorbed. Called again after an error, it must not repeat anything."""

    def _finish(self) -> None:
        """Absorb what belongs at the very end."""

    def _cycle(self) -> None:
        level = max((request.level for request in self._flush_requests), default=FlushLevel.WRITTEN)
        until = self._taken_count + len(self._inbox)
        self._store(sync=False)
        while self._taken_count < until:
            self._stuck = False
            self._absorb(self._take(min(until - self._taken_count, _BATCH_RECORDS)))
            self._store(sync=False)
            if self._awaits_device:
                break
        due = self._due_requests()
        is_last = any(request.level is FlushLevel.CLOSED for request in due)
        if is_last:
            self._finish()
        if level >= FlushLevel.SYNCED or time.monotonic() - self._synced_at >= self._sync_every_sec:
            self._store(sync=True)
            self._synced_at = time.monotonic()
        if is_last:
            self._release()
        self._failing = self._stuck = False
        for request in due:
            request.complete()

    def _fail(self, error: Exception) -> None:
        self._failing = True
        self._reporter.storage_fault(
            (self._name, getattr(error, "errno", None) or type(error)),
            f"cannot write the {self._name} in {self.directory}: {error}. Training goes on. Points wait "
            "in memory until writing works again, and are lost if the job ends before that.",
            error,
        )

    def _overflow(self) -> None:
        message = f"the {self._name} in {self.directory} is too far behind, so new records are being dropped"
        self._reporter.storage_fault((self._name, "full"), message)

    def _report_timeout(self, level: FlushLevel, timeout: float) -> None:
        closing = level is FlushLevel.CLOSED
        if closing or not self._failing:  # a fault has its own warning
            message = (
                f"the {self._name} in {self.directory} was not on disk after {timeout:.3g} s; its latest "
                f"points are lost if the process {'exits' if closing else 'is killed'} now"
            )
            self._reporter.storage_fault((self._name, "timeout", closing), message, TimeoutError(message))
