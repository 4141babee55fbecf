"""Writes the L2 norm of each parameter and gradient, and of all of them together."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

from vissl_tb.common.records import MappedValues, Reduction, Scalars, ShardStats
from vissl_tb.device.cuda import PLAIN_TYPES, gpu
from vissl_tb.device.histograms import plain_cpu_tensor, real_values
from vissl_tb.device.values import PendingTensors
from vissl_tb.merge.shard_stats import pack_norms, total_tags, with_totals
from vissl_tb.probes.model_probe import ModelProbe
from vissl_tb.probes.probe import ProbeContext, Step
from vissl_tb.probes.shards import Shard


class Norms(ModelProbe):
    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context, context.options.log_norms_every_n_iters)

    def on_step(self, step: Step) -> None:
        shards = [
            it for it in self.shards() if (kind := it.tensor.dtype).is_floating_point or kind.is_complex
        ]
        if not self.is_alone:
            values = MappedValues(_norms_of(shards), partial(pack_norms, [shard.part for shard in shards]))
            if shards:
                tags = tuple(map(_tag_of, shards))
                self.context.merge_sink.put(
                    ShardStats(step.number, step.wall_time, tags, values, reduction=Reduction.NORMS)
                )
            return
        whole = [shard for shard in shards if shard.is_whole]
        norms = _norms_of(whole)  # first, so that the device works while the tags are made
        tags = tuple(map(_tag_of, whole))
        totals = total_tags(tags) if len(whole) == len(shards) else ()
        values = MappedValues(norms, partial(with_totals, tags, totals), len(tags + totals))
        self.context.local_sink.put(Scalars(step.number, step.wall_time, tags + totals, values))


def _norms_of(shards: list[Shard]) -> Sequence[float]:
    """Compute each shard's norm, in one fused call for each device and dtype."""
    tensors, groups = [shard.tensor for shard in shards], defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided or tensor.dtype.is_complex:
            tensors[index] = tensor = real_values(tensor)[0]
        if not (type(tensor) in PLAIN_TYPES or gpu.is_ordinary(tensor)):
            tensors[index] = tensor = plain_cpu_tensor(tensor)
        groups[tensor.device, tensor.dtype].append(index)
    norms = []
    for (device, dtype), indices in groups.items():
        # The CPU sums in a row, which in float32 would lose digits of a large tensor.
        wide = torch.float64 if device.type == "cpu" or dtype is torch.float64 else torch.float32
        with torch.no_grad():
            norms.append((indices, torch._foreach_norm([tensors[index] for index in indices], 2, dtype=wide)))
    return PendingTensors([math.nan] * len(shards), norms)


def _tag_of(shard: Shard) -> str:
    return ("Gradient_norms/" if shard.is_gradient else "Parameter_norms/") + shard.name
