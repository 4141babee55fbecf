import threading
import time
from contextlib import contextmanager

import psutil


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def megabytes(size):
    return f"{size / 1e6:.0f} MB"


@contextmanager
def resident_sizes():
    """A list that gets this process's resident size every 10 ms."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield sizes
    finally:
        sizes.append(process.memory_info().rss)
        done.set()
        thread.join()
