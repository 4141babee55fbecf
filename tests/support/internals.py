"""The tests' only access to a hook's private state, so that a rename has one file to change."""

from contextlib import contextmanager, suppress

from vissl_tb.common import worker
from vissl_tb.log.read import records


@contextmanager
def impatient(hook, seconds):
    """Shorten the timeout, for calls that are meant to time out. Others need room for a busy machine."""
    before, hook._options.timeout_sec = hook._options.timeout_sec, seconds
    try:
        yield
    finally:
        hook._options.timeout_sec = before


def is_enabled(hook):
    return hook._options.enabled


def put_record(hook, record):
    """Queue a record that has passed none of the hook's checks."""
    hook._attempt.log.put(record)


def start_a_sync(hook):
    """Set the writer thread off without waiting for it, so that a kill lands in the middle of its work."""
    hook._attempt.log.request_flush(worker.FlushLevel.SYNCED, 10)


def set_exchange_full(hook, is_full):
    """Make this rank's exchange refuse all values, or take them again."""
    worker.INBOX_BYTES = -1 if is_full else 10**6
    hook._training.exchange._easy_backlog = -1


def break_store_connection(hook):
    with suppress(RuntimeError):  # the store hangs up on a value of this size
        hook._training.exchange._channel._connection.set("key", bytes(9 << 20))


def record_sleeps(writer, monkeypatch):
    """Return a list that gets the longest time of each of the writer thread's sleeps."""
    log, sleeps = writer._attempt.log, []
    real = log._collect_requests
    monkeypatch.setattr(log, "_collect_requests", lambda timeout: (sleeps.append(timeout), real(timeout)))
    return sleeps


def record_scans(monkeypatch):
    """Return a list that gets the size of each block of an event file that is read."""
    sizes, read_file = [], records.read_file

    def recording(path, offset=0, stop=None, split=records.split):
        return read_file(path, offset, stop, lambda data: sizes.append(len(data)) or split(data))

    monkeypatch.setattr(records, "read_file", recording)
    return sizes
