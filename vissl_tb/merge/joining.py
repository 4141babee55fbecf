"""Gives a hook its end of the merge across ranks."""

from weakref import WeakValueDictionary

from vissl_tb.cluster.ranks import Ranks, group_store, process_group
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import short_hash
from vissl_tb.config.options import Options
from vissl_tb.merge.channel import StoreAddress
from vissl_tb.merge.collector import Collector, Log
from vissl_tb.merge.exchange import Exchange, Sender

_latest: WeakValueDictionary[str, Exchange] = WeakValueDictionary()


def open_exchange(
    options: Options, ranks: Ranks, start_step: int | None, log: Log | None, reporter: WarningReporter
) -> Exchange | None:
    """Make this rank's exchange, without starting it. Return None if there is nobody to merge with."""
    if ranks.world_size == 1 or process_group() is None:
        return None
    # The options, not the job id that they lead to: some launchers give a scheduler's variables to one rank.
    name = short_hash(repr(options.identity))
    while (earlier := _latest.get(name)) is not None and earlier.is_open and not earlier.is_retired:
        if start_step is None:  # as in the log, only a hook that rewinds replaces an open one
            name += "+"
        else:
            earlier.is_retired = True
    address = StoreAddress(group_store(), name, ranks.rank, ranks.world_size)
    if log is None:
        exchange: Exchange = Sender(address, reporter)
    else:
        exchange = Collector(address, log, start_step, options.timeout_sec, reporter)
    _latest[name] = exchange
    return exchange
