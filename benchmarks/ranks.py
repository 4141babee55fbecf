"""The cost of merging across ranks."""

import json
import random
import socket
from statistics import median

import torch
import torch.distributed as dist

import vissl_tb
from benchmarks.measuring import duration, seconds_of
from benchmarks.writers import TAGS
from vissl_tb.core.problems import Problems
from vissl_tb.merge.collector import Collector
from vissl_tb.merge.exchange import Place
from vissl_tb.merge.mailboxes import Mailboxes
from vissl_tb.merge.merger import Post, Progress

from support.children import on_ranks
from support.logs import curves


def training_thread(scratch, steps=2000):
    def main(rank):
        metrics = dict.fromkeys(TAGS, float(rank))
        with vissl_tb.TensorboardHook(scratch, job_id="job") as hook:
            hook.on_start(0)
            dist.barrier()
            ours = seconds_of(lambda: [hook.log(step, metrics) for step in range(steps)])
        tensor = torch.zeros(len(TAGS))
        return ours / steps, seconds_of(lambda: [dist.all_reduce(tensor) for _ in range(steps)]) / steps

    ours, theirs = map(max, zip(*on_ranks(2, main), strict=True))
    assert curves(scratch / "tb_logs" / "job")[TAGS[0]] == [(step, 0.5) for step in range(steps)]
    work = "20 metrics on 2 ranks, on the training thread"
    yield work, duration(ours), f"one gloo `all_reduce`: {duration(theirs)}", f"{theirs / ours:.0f}x", "50x"


def merge(scratch, world_size=1024, steps=15):
    """The other ranks are simulated: their messages are put into a real store between rank 0's rounds."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    written = []
    collector = Collector(
        Place(store, "job", 0, world_size), lambda *it: written.append(it), bool, 100, Problems()
    )
    collector._cycle()
    sender = Mailboxes(store, "job", 1, world_size)
    took = []
    for step in range(steps):
        values = [[random.random() for _ in TAGS] for _ in range(world_size)]
        for sender._rank in range(1, world_size):
            post = Post(step, step, 0.0, "mean", True, 1.0, TAGS, values[sender._rank])
            assert sender.offer(json.dumps([[post], Progress(step, step), None]).encode())
        collector.post(step, tuple(TAGS), values[0], (1.0,), "mean", True)
        collector.move_to(step, True)
        took.append(seconds_of(collector._cycle))
        assert written[step][3][0] == sum(it[0] for it in values) / world_size
    yield (
        "Rank 0 merging 1,024 ranks, per step",
        duration(median(took)),
        "",
        duration(median(took)),
        "under 50 ms",
    )
