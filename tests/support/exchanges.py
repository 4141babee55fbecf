"""Exchanges with no threads, which a test turns by hand, on a store that can be made to fail."""

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.worker import FlushLevel
from vissl_tb.merge.channel import StoreAddress
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.exchange import Sender


class Written(dict):
    """A log that keeps `{(tag, step): value}`."""

    def put(self, record):
        for tag, value in zip(record.tags, record.values, strict=True):
            assert (tag, record.step) not in self
            self[tag, record.step] = value
        return True

    def flush(self, level, timeout):
        return True


class FlakyStore:
    """`fails()` is asked before and after each call, and `between()` runs between any two."""

    def __init__(self, store, fails=bool, between=bool):
        self._store, self.fails, self.between = store, fails, between
        self.sent = []

    def __getattr__(self, name):
        def call(*arguments):
            self.between()
            if self.fails():
                raise RuntimeError("the request was lost")
            result = getattr(self._store, name)(*arguments)
            if name == "append":
                self.sent.append(arguments[1])
            if self.fails():
                raise RuntimeError("the reply was lost")
            return result

        return call


def exchange(store, rank, world_size, log=None, start_step=0):
    address = StoreAddress(store, "job", rank, world_size)
    return (
        Sender(address, WarningReporter())
        if rank
        else Collector(address, log, start_step, 1000, WarningReporter())
    )


def turn(*exchanges, times=1):
    for each in exchanges * times:
        each.run_once()


def ask(each, level):
    return each.request_flush(level, 1000)


def ask_to_close(each, state):
    """Ask as `close` does, but without waiting. `state` is what the rank says of its end."""
    each._last_state = state
    return ask(each, FlushLevel.CLOSED)


def forget_tag_sets(collector):
    collector._unpacker._tag_sets.clear()
