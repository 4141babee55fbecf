"""Measures the model: histograms and norms of parameters and gradients, and statistics of layers' outputs."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from vissl_tb.common.bucket_counts import BucketCounts
from vissl_tb.common.records import CompletionRule, Histograms, MappedValues, Reduction, Scalars, ShardStats
from vissl_tb.device.cuda import PLAIN_TYPES, gpu, require_values, warn_of_skipping
from vissl_tb.device.histograms import count_values, plain_cpu_tensor, real_values
from vissl_tb.device.transfer import whole_tensor
from vissl_tb.device.values import PendingTensors, read_metrics
from vissl_tb.merge.reductions import pack_bucket_counts, pack_norms, total_tags, with_totals
from vissl_tb.probes.probe import Backward, Probe, ProbeContext, Step
from vissl_tb.probes.shards import Shard, fingerprint, is_replicated_everywhere, named_modules, shards_of

_AT_EPOCH_ENDS = -1


class ModelProbe(Probe):
    """Finds the tensors that this rank has to measure.

    With one process or plain DDP (`is_alone`), rank 0 holds the whole model and measures it. Otherwise each
    rank measures its shards, and rank 0 combines the results.
    """

    measures_gradients = True

    def __init__(self, context: ProbeContext, every: int) -> None:
        super().__init__(context)
        model, exchange = context.training.model, context.exchange
        self.is_alone = True
        if model is None or not every:
            return
        if exchange is not None and not is_replicated_everywhere(model, exchange.world_size):
            self.is_alone, self._fingerprint = False, fingerprint(model)
            if context.is_primary:
                exchange.model_of_rank_0 = self._fingerprint
        if context.is_primary or not self.is_alone:
            self.every = every

    def shards(self) -> list[Shard]:
        """Return this rank's shards, leaving out ordinary tensors if rank 0 has the same model."""
        context = self.context
        assert context.training.model is not None
        shards = list(shards_of(context.training.model, context.reporter))
        if self.is_alone or context.exchange is None:
            if partial := next(
                (shard for shard in shards if shard.part.elements and not shard.is_whole), None
            ):
                context.reporter.warn(
                    "shards", f"skipping {partial.name} and other shards, as no other rank is merged"
                )
            return shards
        is_replica = not context.is_primary and context.exchange.model_of_rank_0 == self._fingerprint
        return [shard for shard in shards if not shard.is_plain] if is_replica else shards

    def shards_at_step(self, step: Step, *, wants_gradients: bool) -> list[Shard]:
        """Return what `on_step` should measure: the parameters, and the gradients unless that is done."""
        shards = self.shards()
        if step.backward is not None or not wants_gradients:
            return [shard for shard in shards if not shard.is_gradient]
        is_trained = any(shard.is_plain and shard.tensor.requires_grad for shard in shards)
        if is_trained and self.context.is_primary and not any(shard.is_gradient for shard in shards):
            self.context.reporter.warn(
                "no gradients",
                f"the model had no gradients at step {step.number}, so none were logged. "
                "Give on_start the optimizer, or call hook.on_backward(step) after backward().",
            )
        return shards

    def gradient_shards(self) -> list[Shard]:
        return [shard for shard in self.shards() if shard.is_gradient]


class ParameterHistograms(ModelProbe):
    """Counts whole tensors on rank 0, and shards on the ranks that hold them."""

    def __init__(self, context: ProbeContext) -> None:
        options = context.options
        self._wants_parameters, self._wants_gradients = options.log_params, options.log_params_gradients
        is_wanted = self._wants_parameters or self._wants_gradients
        super().__init__(context, options.log_params_every_n_iters if is_wanted else 0)
        self._counted_at: int | None = None

    def on_backward(self, backward: Backward) -> None:
        if not self._wants_gradients:
            return
        if backward.loss_scale is None:
            self._count(backward.number, self.gradient_shards(), CompletionRule.STEP)
        elif self.context.is_primary:
            self.context.reporter.warn(
                "scaled gradients",
                "there are no gradient histograms, as the framework shows the gradients only with the fp16 "
                "loss scale in them. Use bf16, or set LOG_PARAMS_GRADIENTS to false.",
            )

    def on_step(self, step: Step) -> None:
        if step.number != self._counted_at:
            self._counted_at = step.number
            shards = self.shards_at_step(step, wants_gradients=self._wants_gradients)
            self._count(step.number, shards, CompletionRule.STEP)

    def on_epoch_end(self, step: int) -> None:
        if self.every == _AT_EPOCH_ENDS and step != self._counted_at:
            self._counted_at = step
            self._count(step, self.shards(), CompletionRule.LATE)

    def first_pending_step(self, step: int) -> int | None:
        return step if self.every == _AT_EPOCH_ENDS and step != self._counted_at else None

    def _count(self, step: int, shards: list[Shard], rule: CompletionRule) -> None:
        shards = [
            it for it in shards if (self._wants_gradients if it.is_gradient else self._wants_parameters)
        ]
        # Rank 0's whole tensors need no other rank, so they do not wait for one.
        own = [shard for shard in shards if shard.is_whole and self.context.is_primary]
        for written, counted in _count_each(own):
            self.context.local_sink.put(Histograms(step, time.time(), tuple(map(_tag_of, written)), counted))
        if self.is_alone:
            return
        if own:
            self._put_for_merge(ShardStats(step, time.time(), tuple(map(_tag_of, own)), ()), rule)
        others = [shard for shard in shards if not (shard.is_whole and self.context.is_primary)]
        for sent, counted in _count_each(others):
            for index, shard in enumerate(sent):
                values = MappedValues(counted, partial(pack_bucket_counts, shard.part, index=index))
                self._put_for_merge(ShardStats(step, time.time(), (_tag_of(shard),), values), rule)

    def _put_for_merge(self, stats: ShardStats, rule: CompletionRule) -> None:
        stats.reduction, stats.rule = Reduction.COUNTS, rule
        self.context.merge_sink.put(stats)


def _count_each(shards: list[Shard]) -> list[tuple[list[Shard], Sequence[BucketCounts]]]:
    """Count all shards at once. If that fails, count them one by one, and leave out those at fault."""
    try:
        return [(shards, count_values([shard.tensor for shard in shards]))] if shards else []
    except Exception as error:  # a full device, or a subclass that cannot be counted
        if len(shards) == 1:
            warn_of_skipping(_tag_of(shards[0]), error)
            return []
    return [found for shard in shards for found in _count_each([shard])]


def _tag_of(shard: Shard) -> str:
    return f"{'Gradients' if shard.is_gradient else 'Parameters'}/{shard.name}"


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


class Activations(Probe):
    """Measures each layer's last forward pass in training mode, during the steps that are logged.

    Its forward hook is a global one, since a hook on the model would be copied and pickled along with it.
    """

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._period = context.options.activations_every_n_iters
        self._statistics: dict[str, torch.Tensor] = {}
        self._handle: RemovableHandle | None = None
        model, start_step = context.training.model, context.training.start_step
        if context.is_primary and self._period and model is not None:
            self.every = 1
            self._names = {
                id(module): name or type(module).__name__
                for name, module in named_modules(model)
                if next(module.children(), None) is None and not isinstance(module, nn.ReLU)
            }
            if start_step is not None:
                self._watch_for(start_step)

    def on_step(self, step: Step) -> None:
        statistics, was_watching = self._statistics, self._handle is not None
        self.close()
        self._watch_for(step.number + 1)
        if statistics and step.number % self._period == 0:
            self.context.local_sink.put(Scalars(step.number, step.wall_time, *read_metrics(statistics)))
        elif was_watching and not statistics:
            message = "no activation statistics: no layer ran in training mode outside torch.compile"
            self.context.reporter.warn("activations", message)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._statistics, self._handle = {}, None

    def _watch_for(self, step: int) -> None:
        if step % self._period == 0:
            self._handle = nn.modules.module.register_module_forward_hook(self._on_forward)

    def _on_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Measure one layer. This runs inside the model's forward pass, so it must never raise."""
        if torch.compiler.is_compiling() or not module.training or id(module) not in self._names:
            return
        try:
            if not (gpu.is_capturing() or torch._C._is_tracing()):
                self._measure(self._names[id(module)], output)
        except Exception as error:
            warn_of_skipping(f"activations/{self._names[id(module)]}", error)

    def _measure(self, name: str, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        output = whole_tensor(output) if isinstance(output, torch.Tensor) else None
        if output is None or output.layout is not torch.strided or output.is_nested:
            return
        if not output.is_floating_point() or not output.numel():
            return
        require_values(output)
        sample = output.detach()
        if sample.dim() == 4:  # as in VISSL, a feature map is sampled at its centre
            sample = sample[:, :, sample.shape[2] // 2, sample.shape[3] // 2]
        # These reductions read the output where it is. It may be gigabytes of logits, too large to copy.
        mean = sample.mean(dtype=torch.float32)
        spread = torch.maximum(sample.amax().float() - mean, mean - sample.amin().float())
        self._statistics.update({f"activations/{name}/mean": mean, f"activations/{name}/spread": spread})
