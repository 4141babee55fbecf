"""The cost of merging across ranks."""

import torch
import torch.distributed as dist

import vissl_tb
from benchmarks.measuring import duration, seconds_of
from benchmarks.writers import TAGS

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
