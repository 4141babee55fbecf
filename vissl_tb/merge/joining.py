"""Giving a hook its end of the merge."""

from weakref import WeakValueDictionary

from vissl_tb.cluster.process_group import group_store, process_group
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import short_hash
from vissl_tb.config.options import Options
from vissl_tb.merge.channel import StoreAddress
from vissl_tb.merge.collector import Collector, Log
from vissl_tb.merge.exchange import Exchange
from vissl_tb.merge.sender import Sender

_latest: WeakValueDictionary[str, Exchange] = WeakValueDictionary()


def open_exchange(
    options: Options, start_step: int | None, log: Log | None, reporter: WarningReporter
) -> Exchange | None:
    """None where there is nobody to merge with. It is not started."""
    group = process_group()
    if options.standalone or group is None or group.size() == 1:
        return None
    # The options, not the job id that they lead to: some launchers give a scheduler's variables to one rank.
    name = short_hash(repr(options.identity))
    while (earlier := _latest.get(name)) is not None and earlier.is_open and not earlier.is_retired:
        if start_step is None:  # as in the log, only a rewind takes over
            name += "+"
        else:
            earlier.is_retired = True
    address = StoreAddress(group_store(), name, group.rank(), group.size())
    exchange = _latest[name] = (
        Sender(address, reporter)
        if log is None
        else Collector(address, log, start_step, options.timeout_sec, reporter)
    )
    return exchange
