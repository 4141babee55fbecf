"""Rank 0's round of fetching and merging, with the other ranks simulated."""

import random
import socket
from array import array
from statistics import median

import torch.distributed as dist

from benchmarks.measuring import duration, seconds_of
from benchmarks.writers import TAGS
from vissl_tb.common.records import CompletionRule, RankProgress, RankScalars, Reduction
from vissl_tb.merge.channel import Channel, StoreAddress
from vissl_tb.merge.protocol import Message, MetricEntry, Packer, RankUpdate

from support.exchanges import Written, exchange


def _round(world_size, steps=15):
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    written, tags, took = Written(), tuple(TAGS), []
    collector = exchange(store, 0, world_size, written)
    collector.run_once()
    channel, packers = (
        Channel(StoreAddress(store, "job", 0, world_size)),
        [Packer() for _ in range(world_size)],
    )
    for step in range(steps):
        values = [[random.random() for _ in tags] for _ in range(world_size)]
        entry = MetricEntry(step, step, CompletionRule.STEP, Reduction.MEAN, tags, 2 + len(tags))
        for rank in range(1, world_size):
            message = Message(
                RankUpdate(RankProgress(step, step, step)), [entry], array("d", [0, 1, *values[rank]])
            )
            channel._address = channel._address._replace(rank=rank)
            channel.send(
                packers[rank].pack(message, attempt=1, rank=rank, sender=1, serial=step + 1, again=False)
            )
        channel.read_status()  # returns once the store has taken them all
        collector.put(RankScalars(step, 0.0, tags, values[0]))
        collector.stepped(step, step)
        took.append(seconds_of(collector.run_once))
        assert abs(written[tags[0], step] - sum(it[0] for it in values) / world_size) < 1e-12
    return median(took)


def merge(scratch):
    small, large = _round(1024), _round(16_384)
    yield "Rank 0 merging 1,024 ranks, per step", duration(small), "", duration(small), "under 8 ms"
    work, ratio = "The same for 16,384 ranks", f"{large / small:.3g}x the time"
    yield work, duration(large), f"1,024 ranks: {duration(small)}", ratio, "linear: 16x"
