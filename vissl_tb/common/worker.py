"""A background thread behind a bounded inbox of records, which makes it a sink.

Callers take no lock: they append to a deque and put tickets on a `SimpleQueue`. Both are
reentrant, so any thread, or a signal handler that interrupted one, may call in.
"""

import math
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from enum import IntEnum
from queue import Empty, SimpleQueue

from vissl_tb.common.records import SCALAR_BYTES, Record, Scalar
from vissl_tb.common.reporting import WarningReporter

INBOX_BYTES = 48 << 20
_BUSY_BYTES = 4 << 20
_STALLED_AFTER_SEC = 1.0
_DEVICE_POLL_SEC = 0.002


class FlushLevel(IntEnum):
    WRITTEN = 1
    SYNCED = 2
    CLOSED = 3


class FlushRequest:
    """A request that a worker reach `goal` with everything that was put before it."""

    def __init__(self, level: FlushLevel, timeout: float) -> None:
        self.level = level
        self.deadline = time.monotonic() + timeout
        self.is_done = False
        self.after_records = 0
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def complete(self) -> None:
        if not self.is_done:
            self.is_done = True
            self._gate.release()

    def wait(self, at_most: float = threading.TIMEOUT_MAX) -> bool:
        return self.is_done or self._gate.acquire(timeout=min(at_most, self.seconds_left))


class Worker(ABC):
    """Runs `_cycle` every `period` seconds, and at once when a ticket arrives, until closed."""

    def __init__(self, name: str, period: float, reporter: WarningReporter) -> None:
        self.dropped = 0
        self.forked = False
        self._period = period
        self._hurried_period = period
        self._reporter = reporter
        self._inbox: deque[Record | Scalar] = deque()
        self._offered = self._taken = self._heavy_offered = self._heavy_taken = 0  # in bytes
        self._taken_count = 0
        self._awaits_device = False
        self._abandon_at = math.inf
        self._easy_backlog = _BUSY_BYTES  # -1 sends every `put` through `_admits`
        self._closing = False
        self._progressed_at = time.monotonic()
        self._wakeups: SimpleQueue[FlushRequest | None] = SimpleQueue()
        self._flush_requests: list[FlushRequest] = []
        # A daemon, so that a write which never returns cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name=f"vissl_tb {name}", daemon=True)
        _workers.add(self)

    def start(self) -> None:
        self._wakeups.put(None)
        self._thread.start()

    @property
    def offered_bytes(self) -> int:
        return self._offered + self._heavy_offered

    def put(self, record: Record) -> bool:
        size = record.size
        if record.is_heavy:
            return self._put_heavy(record, size)
        if self._offered - self._taken > self._easy_backlog and not self._admits():
            return False
        self._offered += size
        self._inbox.append(record)
        return True

    def put_scalar(self, scalar: Scalar) -> None:
        if self._offered - self._taken <= self._easy_backlog or self._admits():
            self._offered += SCALAR_BYTES
            self._inbox.append(scalar)

    def abandon_devices_in(self, seconds: float) -> None:
        """From then on, values that have not arrived are skipped, so that what follows them can go on."""
        self._abandon_at = time.monotonic() + seconds

    def request_flush(self, level: FlushLevel, timeout: float) -> FlushRequest:
        request = FlushRequest(level, timeout)
        if self.forked or not self._thread.is_alive():
            request.complete()
            return request
        if level is FlushLevel.CLOSED:
            self._closing, self._easy_backlog = True, -1
        self._wakeups.put(request)
        return request

    @abstractmethod
    def _cycle(self) -> None:
        """Take from the inbox, and settle those of `self._tickets` whose goal is reached."""

    @abstractmethod
    def _fail(self, error: Exception) -> None:
        """Report what a cycle raised. The next cycle tries again."""

    @abstractmethod
    def _overflow(self) -> None:
        """Report, on the caller's thread, that the inbox refused a record."""

    @abstractmethod
    def _release(self) -> None:
        """Let go of everything; the thread is about to end."""

    def _lose(self, record: Record) -> None:  # noqa: B027
        """Its values never came from their device."""

    def _take(self, count: int) -> list[Record | Scalar]:
        """Up to `count` records. It stops before one whose values are still on their way."""
        pop = self._inbox.popleft
        records = [pop() for _ in range(count)]
        others = [record for record in records if not isinstance(record, tuple)]
        self._awaits_device = False
        try:
            all_arrived = False not in [record.poll() for record in others]
        except Exception:
            all_arrived = False
        lost = () if all_arrived else self._hold_back(records, others)
        self._taken += SCALAR_BYTES * (len(records) - len(others))
        self._taken += sum([record.size for record in others if not record.is_heavy])
        self._heavy_taken += sum([record.size for record in others if record.is_heavy])
        self._taken_count += len(records)
        if records:
            self._progressed_at = time.monotonic()
        return [record for record in records if id(record) not in lost] if lost else records

    def _hold_back(self, records: list[Record | Scalar], others: list[Record]) -> set[int]:
        """Put back the first that has not arrived, and all after it. Returns the ids of lost ones."""
        lost = set()
        for place, record in enumerate(others):
            arrived = self._has_arrived(record)
            if arrived is None:
                lost.add(id(record))
                self._lose(record)
            elif not arrived:
                while (last := records.pop()) is not record:
                    self._inbox.appendleft(last)
                self._inbox.appendleft(record)
                del others[place:]
                self._awaits_device = True
                break
        return lost

    def _due_requests(self) -> list[FlushRequest]:
        """Those for which everything that was put before them has been taken."""
        return [request for request in self._flush_requests if request.after_records <= self._taken_count]

    def _has_arrived(self, record: Record) -> bool | None:
        """None if it never will."""
        try:
            if (arrived := record.poll()) or time.monotonic() < self._abandon_at:
                return arrived
            self._reporter.warn("device", "skipping the latest values: their device is stuck, or has failed")
        except Exception as error:
            self._reporter.warn(("value", type(error)), f"skipping a value that cannot be read: {error!r}")
        return None

    def _put_heavy(self, record: Record, size: int) -> bool:
        """The other records count against the room for heavy ones, but not the reverse."""
        if self._easy_backlog < 0 and not self._admits():
            return False
        if self._heavy_offered - self._heavy_taken + self._offered - self._taken > INBOX_BYTES:
            self.dropped += 1
            self._overflow()
            return False
        self._heavy_offered += size
        self._inbox.append(record)
        return True

    def _admits(self) -> bool:
        if self.forked:
            self._reporter.warn("fork", "a forked child cannot log to its parent's log; ignoring its calls")
            return False
        if self._closing:
            self._reporter.warn("closed", "ignoring values that were logged after close()")
            return False
        if self._offered - self._taken > INBOX_BYTES:
            self.dropped += 1
            self._overflow()
            return False
        # A loop that does nothing but log outruns this thread, so it lends it the GIL.
        # A thread that is stalled on storage or on a device is not waited for.
        if not self._awaits_device and time.monotonic() - self._progressed_at < _STALLED_AFTER_SEC:
            self._wakeups.put(None)
            time.sleep(0.001)
        return True

    def _run(self) -> None:
        while True:
            self._await_work()
            try:
                self._cycle()
            except Exception as error:
                self._fail(error)
            if not self._inbox:
                self._progressed_at = time.monotonic()
            over = [
                request for request in self._flush_requests if request.is_done or not request.seconds_left
            ]
            if any(request.level is FlushLevel.CLOSED for request in over):
                break
            self._flush_requests = [request for request in self._flush_requests if request not in over]
        self._release()

    def _await_work(self) -> None:
        hurried = _DEVICE_POLL_SEC if self._awaits_device else self._hurried_period
        with suppress(Empty):
            request = self._wakeups.get(timeout=hurried if self._flush_requests else self._period)
            while True:
                if request is not None:
                    request.after_records = self._taken_count + len(self._inbox)
                    self._flush_requests.append(request)
                request = self._wakeups.get_nowait()


_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


def _disown_workers() -> None:
    for worker in _workers:
        worker.forked, worker._easy_backlog = True, -1


os.register_at_fork(after_in_child=_disown_workers)
