"""The sampler and the sample table at scale."""

import numpy as np
from torch.utils.data import DistributedSampler

import vissl_tb
from benchmarks.measuring import duration, megabytes, resident_sizes, seconds_of

from support.children import Child, on_ranks


def _first_index(make):
    kept = []
    with resident_sizes() as sizes:
        took = seconds_of(lambda: (kept.append(iter(make())), next(kept[0])))
    return f"{duration(took)}, {megabytes(max(sizes) - sizes[0])}"


def sampler(scratch, length=20_000_000):
    ours = Child(_first_index, lambda: vissl_tb.ShardedSampler(length, rank=0, world_size=64)).result()
    theirs = Child(_first_index, lambda: DistributedSampler(range(length), 64, 0)).result()
    yield (
        "First index of 20 M samples on 64 ranks",
        ours,
        f"`DistributedSampler`: {theirs}",
        ours,
        "50 ms, 20 MB",
    )


def table(scratch, rows=10_000_000):
    def main(rank):
        with resident_sizes() as sizes:
            samples = vissl_tb.SampleTable(scratch / "rows.csv")
            for first in range(rank * 10_000, rows, 20_000):
                indices = np.arange(first, first + 10_000) * 7_368_787 % rows  # a prime: each once, shuffled
                samples.add(indices, label=indices % 1000, score=indices / rows)
            took = seconds_of(lambda: samples.merge(expected=rows))
        return took, max(sizes), max(sizes) - sizes[0]

    took, peak, added = on_ranks(2, main)[0]
    ours = f"{duration(took)}, {megabytes(added)}"
    yield "Merging 10 M rows from 2 ranks", ours, "", f"{megabytes(peak)} with torch", "under 500 MB"
