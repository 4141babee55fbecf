"""Writes histograms of the model's parameters and gradients."""

import time
from collections.abc import Sequence
from functools import partial

from vissl_tb.common.bucket_counts import BucketCounts
from vissl_tb.common.records import CompletionRule, Histograms, MappedValues, Reduction, ShardStats
from vissl_tb.device.cuda import warn_of_skipping
from vissl_tb.device.histograms import count_values
from vissl_tb.merge.reductions import pack_bucket_counts
from vissl_tb.probes.model_probe import ModelProbe
from vissl_tb.probes.probe import Backward, ProbeContext, Step
from vissl_tb.probes.shards import Shard

_AT_EPOCH_ENDS = -1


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
