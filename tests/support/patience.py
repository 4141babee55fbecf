from contextlib import contextmanager


@contextmanager
def impatient(hook, seconds):
    """For calls that are meant to time out. Those that must succeed need room for a busy machine."""
    before, hook._options.timeout_sec = hook._options.timeout_sec, seconds
    try:
        yield
    finally:
        hook._options.timeout_sec = before
