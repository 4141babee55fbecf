"""A background thread that takes records from a bounded inbox. It is the base of all our queues.

Callers take no lock: they append records to a deque, and put flush requests on a `SimpleQueue`. Both are
reentrant, so any thread may call in, and so may a signal handler that has interrupted another call.
"""

import math
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from enum import IntEnum
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from vissl_tb.common.records import SCALAR_BYTES, Record, Scalar
from vissl_tb.common.reporting import WarningReporter

Item = TypeVar("Item")
INBOX_BYTES = 48 << 20
_BUSY_BYTES = 4 << 20  # with a longer backlog, callers pause to let the thread run
_STALLED_AFTER_SEC = 1.0
_DEVICE_POLL_SEC = 0.002
_T = TypeVar("_T")


def get_within(queue: SimpleQueue[Item], seconds: float) -> Item:
    """Return the next item, or raise `Empty` after `seconds`. Only one thread may take from the queue.

    CPython's own `get(timeout=...)` can wait forever. If it finds the queue's inner lock free, it works out
    the remaining time again, and takes a negative result for no limit. So we call `get_nowait` first: on an
    empty queue it leaves that lock held, and the timed wait then keeps the timeout that we gave it.
    """
    with suppress(Empty):
        return queue.get_nowait()
    return queue.get(timeout=seconds)


class FlushLevel(IntEnum):
    """How far a flush must get the records."""

    WRITTEN = 1  # to the OS, where they survive a kill
    SYNCED = 2  # to the disk, where they survive a crash of the node
    CLOSED = 3  # to the disk, after which the worker ends


class FlushRequest:
    """Asks a worker to bring all earlier records to a `level`. One thread waits, and the worker answers."""

    def __init__(self, level: FlushLevel, timeout: float) -> None:
        self.level = level
        self.deadline = time.monotonic() + timeout
        self.is_done = False
        self.after_records = 0  # it is due once the worker has taken this many
        # A one-shot event. `threading.Event` would deadlock in a signal handler that interrupts its `wait`.
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def complete(self) -> None:
        if not self.is_done:
            self.is_done = True
            with suppress(RuntimeError):  # as a worker ends, both sides may get here
                self._gate.release()

    def wait(self, at_most: float = threading.TIMEOUT_MAX) -> bool:
        """Wait for the answer, but not past the deadline, and return whether it came."""
        return self.is_done or self._gate.acquire(timeout=min(at_most, self.seconds_left))


class Worker(ABC):
    """Runs `_cycle` on a thread of its own: every `period` seconds, and at once when a flush is requested.

    Callers write the `_offered` counters, `dropped` and `_closing`, and clear `_is_asleep`. The worker's
    thread writes everything else. The backlog is offered bytes less taken bytes, so no counter is written
    from both sides.
    """

    def __init__(self, name: str, period: float, reporter: WarningReporter) -> None:
        self.dropped = 0
        self.forked = False  # this is a forked child's copy, which has no thread
        self.has_died = False  # the thread ended because of a bug, and not because it was closed
        self._has_ended = False
        self._period = period
        self._hurried_period = period  # while a flush waits
        self._is_asleep = False  # it waits for the next record, whose caller must wake it
        self._reporter = reporter
        self._inbox: deque[Record | Scalar] = deque()
        self._offered = self._taken = self._heavy_offered = self._heavy_taken = 0  # in bytes
        self._taken_count = 0
        self._awaits_device = False
        self._abandon_at = math.inf
        self._easy_backlog = _BUSY_BYTES  # up to this, `put` checks nothing; -1 makes it always check
        self._closing = False
        self._stalled_at = -math.inf  # nobody waits for room again until the worker has made progress
        self._patience_sec = 0.0  # callers wait for room until the worker has taken nothing for this long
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
    def _has_backlog(self) -> bool:
        return self._offered - self._taken > _BUSY_BYTES

    def put(self, record: Record) -> bool:
        """Queue a record without waiting, and return whether it was taken."""
        size = record.size
        if record.is_heavy:
            return self._put_heavy(record, size)
        if self._offered - self._taken > self._easy_backlog and not self._admits():
            return False
        self._offered += size
        self._inbox.append(record)
        if self._is_asleep:
            self.wake()
        return True

    def put_quickly(self, record: Record | Scalar, size: int = SCALAR_BYTES) -> None:
        """Do what `put` does with fewer calls, for one `add_scalar` or a light record of a known size."""
        if self._offered - self._taken <= self._easy_backlog or self._admits():
            self._offered += size
            self._inbox.append(record)
            if self._is_asleep:
                self.wake()

    def wake(self) -> None:
        """End the thread's sleep."""
        self._is_asleep = False
        self._wakeups.put(None)

    def abandon_devices_in(self, seconds: float) -> None:
        """Stop waiting for values on a device after this time, so that later records can go on."""
        self._abandon_at = time.monotonic() + seconds

    def request_flush(self, level: FlushLevel, timeout: float) -> FlushRequest:
        """Ask for a flush without waiting for it. A worker with no thread answers at once."""
        request = FlushRequest(level, timeout)
        if level is FlushLevel.CLOSED:
            self._closing, self._easy_backlog = True, -1
        if not self._has_ended:
            self._wakeups.put(request)
        if self.forked or self._has_ended:  # checked again, as the thread may have ended just now
            request.complete()
        return request

    def run_once(self) -> None:
        """Run one cycle on the calling thread. Tests use this to step through a protocol."""
        self._collect_requests(timeout=0)
        try:
            self._cycle()
        except Exception as error:
            self._fail(error)
        if not self._inbox:
            self._progressed_at = time.monotonic()

    @abstractmethod
    def _cycle(self) -> None:
        """Take records from the inbox, and complete each of `_flush_requests` that has been met."""

    @abstractmethod
    def _fail(self, error: Exception) -> None:
        """Report the error that a cycle raised. The next cycle tries again."""

    @abstractmethod
    def _overflow(self) -> None:
        """Report, on the caller's thread, that the inbox refused a record."""

    @abstractmethod
    def _release(self) -> None:
        """Free files and connections, because the thread is about to end."""

    def _lose(self, record: Record) -> None:  # noqa: B027
        """Note that a record is skipped, because its values never came from their device."""

    def _outlives_close_timeout(self) -> bool:
        """Return whether the thread should go on with its work after `close` has stopped waiting."""
        return False

    def _take(self, count: int) -> list[Record | Scalar]:
        """Take up to `count` records from the inbox, stopping before one that still waits for a device."""
        pop = self._inbox.popleft
        records = [pop() for _ in range(count)]
        others: list[Any] = [record for record in records if type(record) is not tuple]
        self._awaits_device = False
        try:
            all_arrived = False not in [record.poll() for record in others]
        except Exception:  # `_hold_back` finds the record, and warns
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
        """Put the first record that has not arrived back into the inbox, and all those after it.

        Both lists are shortened in place. Returns the ids of the records that will never arrive.
        """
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
        """Return the flush requests whose records have all been taken."""
        return [request for request in self._flush_requests if request.after_records <= self._taken_count]

    def _has_arrived(self, record: Record) -> bool | None:
        """Return whether a record's values are on the host, or None if they never will be."""
        try:
            if (arrived := record.poll()) or time.monotonic() < self._abandon_at:
                return arrived
            self._reporter.warn("device", "skipping the latest values: their device is stuck, or has failed")
        except Exception as error:
            self._reporter.warn(("value", type(error)), f"skipping a value that cannot be read: {error!r}")
        return None

    def _put_heavy(self, record: Record, size: int) -> bool:
        """Queue a heavy record. Scalars count against its room, but it does not count against theirs."""
        if self._easy_backlog < 0 and not self._admits():
            return False
        if not self._has_room(lambda: self._heavy_offered - self._heavy_taken + self._offered - self._taken):
            self.dropped += 1
            self._overflow()
            return False
        self._heavy_offered += size
        self._inbox.append(record)
        if self._is_asleep:
            self.wake()
        return True

    def _has_room(self, backlog: Callable[[], int]) -> bool:
        """Return whether the inbox has room, first waiting for it while the worker makes progress."""
        began = time.monotonic()
        while backlog() > INBOX_BYTES:
            has_waited = time.monotonic() - max(began, self._progressed_at) >= self._patience_sec
            if has_waited or self._stalled_at > self._progressed_at or self._has_ended:
                self._stalled_at = time.monotonic()
                return False
            self.wake()
            time.sleep(0.005)
        return True

    def _admits(self) -> bool:
        """Decide on a record that `put` cannot take unchecked, and warn if it is refused."""
        if self.forked:
            self._reporter.warn("fork", "a forked child cannot log to its parent's log; ignoring its calls")
            return False
        if self._closing:
            self._reporter.warn("closed", "ignoring values that were logged after close()")
            return False
        if not self._has_room(lambda: self._offered - self._taken):
            self.dropped += 1
            self._overflow()
            return False
        # A loop that does nothing but log would outrun the worker, so the caller sleeps to free the GIL.
        # That is no use if the worker is stuck on storage or on a device.
        if not self._awaits_device and time.monotonic() - self._progressed_at < _STALLED_AFTER_SEC:
            self._wakeups.put(None)
            time.sleep(0.001)
        return True

    def _run(self) -> None:
        try:
            while not any(map(self._ends_thread, self._flush_requests)):
                self._flush_requests = [it for it in self._flush_requests if self._is_still_open(it)]
                self._sleep()
                self.run_once()
            self._release()
        except BaseException:
            self.has_died = True
            raise
        finally:
            self._has_ended = True
            self._answer_late_requests()

    def _ends_thread(self, request: FlushRequest) -> bool:
        is_over = request.is_done or not (request.seconds_left or self._outlives_close_timeout())
        return request.level is FlushLevel.CLOSED and is_over

    def _sleep(self) -> None:
        """Wait until the next cycle is due."""
        self._collect_requests(self._seconds_to_sleep())

    def _is_still_open(self, request: FlushRequest) -> bool:
        return request.level is FlushLevel.CLOSED or (not request.is_done and request.seconds_left > 0)

    def _answer_late_requests(self) -> None:
        """Release the callers that would otherwise wait for a thread that is gone."""
        self._collect_requests(timeout=0)
        for request in self._flush_requests:
            if request.seconds_left:
                request.complete()

    def _seconds_to_sleep(self) -> float:
        if not any(request.seconds_left for request in self._flush_requests):
            return self._period
        return _DEVICE_POLL_SEC if self._awaits_device else self._hurried_period

    def _collect_requests(self, timeout: float) -> None:
        """Sleep until a wake-up comes or the time is up, and then take all new flush requests."""
        with suppress(Empty):
            request = get_within(self._wakeups, timeout)
            while True:
                if request is not None:
                    request.after_records = self._taken_count + len(self._inbox)
                    self._flush_requests.append(request)
                request = self._wakeups.get_nowait()


_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


def _disown_workers() -> None:
    """Mark all workers in a forked child, which inherits them without their threads."""
    for worker in _workers:
        worker.forked, worker._easy_backlog = True, -1


os.register_at_fork(after_in_child=_disown_workers)


def wake_all_workers() -> None:
    """Make every worker of this process run a cycle soon."""
    with suppress(RuntimeError):  # another thread is adding one; then each wakes at its own time
        for worker in list(_workers):
            worker.wake()


def in_background(work: Callable[[], _T]) -> "Future[_T]":
    """Run a function on a daemon thread. An executor's thread would keep the process from exiting."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        wake_all_workers()  # the one that takes the result may be asleep

    try:
        threading.Thread(target=run, name="vissl_tb background", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler
        run()
    return future
