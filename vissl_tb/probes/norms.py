"""L2 norms of the model's parameters and gradients."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from vissl_tb.core.counting import real_values
from vissl_tb.core.pieces import packed_norms, total_tags, with_totals
from vissl_tb.core.records import Derived, Piece, Reduction, Scalars
from vissl_tb.core.values import read_all
from vissl_tb.probes.model_probe import ModelProbe
from vissl_tb.probes.probe import Context, Step
from vissl_tb.probes.shards import Shard


class Norms(ModelProbe):
    def __init__(self, context: Context) -> None:
        super().__init__(context, context.options.log_norms_every_n_iters)

    def on_step(self, step: Step) -> None:
        shards = [
            shard for shard in self.shards() if shard.tensor.is_floating_point() or shard.tensor.is_complex()
        ]
        if not self.is_alone:
            values = Derived(_norms_of(shards), partial(packed_norms, [shard.part for shard in shards]))
            if shards:
                tags = tuple(map(_tag_of, shards))
                self.context.merged.put(
                    Piece(step.number, step.wall_time, tags, values, reduction=Reduction.NORMS)
                )
            return
        whole = [shard for shard in shards if shard.is_whole]
        tags = tuple(map(_tag_of, whole))
        totals = total_tags(tags) if len(whole) == len(shards) else ()
        values = Derived(_norms_of(whole), partial(with_totals, tags, totals), len(tags + totals))
        self.context.own.put(Scalars(step.number, step.wall_time, tags + totals, values))


def _norms_of(shards: list[Shard]) -> Sequence[float]:
    """One fused read for each device and dtype."""
    tensors, groups = [real_values(shard.tensor)[0] for shard in shards], defaultdict(list)
    for place, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(place)
    norms: list[Any] = [0.0] * len(shards)
    for (device, dtype), places in groups.items():
        # The CPU sums in a row, which in float32 would lose digits of a large tensor.
        wide = torch.float64 if device.type == "cpu" or dtype is torch.float64 else torch.float32
        found = torch._foreach_norm([tensors[place] for place in places], 2, dtype=wide)
        for place, norm in zip(places, found, strict=True):
            norms[place] = norm
    return read_all(norms)


def _tag_of(shard: Shard) -> str:
    return f"{'Gradient' if shard.is_gradient else 'Parameter'}_norms/{shard.name}"
