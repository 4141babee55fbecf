"""Writes the L2 norm of each parameter and gradient, and of all of them together."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

from vissl_tb.common.records import MappedValues, Reduction, Scalars, ShardStats
from vissl_tb.device.cuda import PLAIN_TYPES, gpu
from vissl_tb.device.histograms import plain_cpu_tensor, real_values
from vissl_tb.device.values import PendingTensors
from vissl_tb.merge.reductions import pack_norms, total_tags, with_totals
from vissl_tb.probes.model_probe import ModelProbe
from vissl_tb.probes.probe import Backward, ProbeContext, Step
from vissl_tb.probes.shards import Shard


class Norms(ModelProbe):
    """Writes `Parameter_norms/`, `Gradient_norms/` and their totals.

    Gradients' are unscaled and unclipped.
    """

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context, context.options.log_norms_every_n_iters)
        setup = context.training
        is_wanted = context.options.log_norms_every_n_iters and context.is_primary
        if is_wanted and setup.model is None and setup.start_step is not None:
            message = "there are no norms, since the hook has no model. Only on_start(model=...) and the "
            context.reporter.warn("no model", message + "adapters for a Trainer or VISSL can give it one.")

    def on_backward(self, backward: Backward) -> None:
        if not backward.why_no_norms:
            self._measure(backward.number, self.gradient_shards(), backward.loss_scale)
        elif self.context.is_primary:
            self.context.reporter.warn("no norms", f"there are no gradient norms, as {backward.why_no_norms}")

    def on_step(self, step: Step) -> None:
        self._measure(step.number, self.shards_at_step(step, wants_gradients=True), None)

    def _measure(self, step: int, shards: list[Shard], scale: torch.Tensor | None) -> None:
        shards = [it for it in shards if it.tensor.dtype.is_floating_point or it.tensor.dtype.is_complex]
        if not shards:
            return
        if not self.is_alone:
            values = MappedValues(_norms_of(shards, scale), partial(pack_norms, [it.part for it in shards]))
            tags = tuple(map(_norm_tag, shards))
            self.context.merge_sink.put(
                ShardStats(step, time.time(), tags, values, reduction=Reduction.NORMS)
            )
            return
        whole = [shard for shard in shards if shard.is_whole]
        norms = _norms_of(whole, scale)  # first, so that the device works while the tags are made
        tags = tuple(map(_norm_tag, whole))
        incomplete = total_tags(_norm_tag(shard) for shard in shards if not shard.is_whole)
        totals = tuple(tag for tag in total_tags(tags) if tag not in incomplete)
        values = MappedValues(norms, partial(with_totals, tags, totals), len(tags + totals))
        self.context.local_sink.put(Scalars(step, time.time(), tags + totals, values))


def _norms_of(shards: list[Shard], scale: torch.Tensor | None) -> Sequence[float]:
    """Compute each shard's norm, divided by `scale`, in one fused call for each device and dtype."""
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
            found = torch._foreach_norm([tensors[index] for index in indices], 2, dtype=wide)
            if scale is not None:
                found = (torch.stack([*found]) / scale.to(device)).unbind()
        norms.append((indices, found))
    return PendingTensors([math.nan] * len(shards), norms)


def _norm_tag(shard: Shard) -> str:
    return ("Gradient_norms/" if shard.is_gradient else "Parameter_norms/") + shard.name
