"""Writes histograms of the model's parameters and gradients."""

import time
from functools import partial

from vissl_tb.common.records import CompletionRule, Histograms, MappedValues, Reduction, ShardStats
from vissl_tb.device.fast_paths import warn_of_skipping
from vissl_tb.device.histograms import count_values
from vissl_tb.merge.shard_stats import pack_bucket_counts
from vissl_tb.probes.model_probe import ModelProbe
from vissl_tb.probes.probe import ProbeContext, Step
from vissl_tb.probes.shards import Shard

_AT_EPOCH_ENDS = -1


class ParameterHistograms(ModelProbe):
    """Counts whole tensors on rank 0, and shards on the ranks that hold them."""

    def __init__(self, context: ProbeContext) -> None:
        options = context.options
        self._wanted = {False: options.log_params, True: options.log_params_gradients}  # by `is_gradient`
        super().__init__(context, options.log_params_every_n_iters if any(self._wanted.values()) else 0)
        self._counted_at: int | None = None

    def on_step(self, step: Step) -> None:
        self._count(step.number, CompletionRule.STEP)

    def on_epoch_end(self, step: int) -> None:
        if self.every == _AT_EPOCH_ENDS:
            self._count(step, CompletionRule.LATE)

    def first_pending_step(self, step: int) -> int | None:
        return step if self.every == _AT_EPOCH_ENDS and step != self._counted_at else None

    def _count(self, step: int, rule: CompletionRule) -> None:
        if step == self._counted_at:
            return
        self._counted_at = step
        shards = [shard for shard in self.shards() if self._wanted[shard.is_gradient]]
        # Rank 0's whole tensors need no other rank, so they do not wait for one.
        own = [shard for shard in shards if shard.is_whole and self.context.is_primary]
        self._write(step, own)
        if self.is_alone:
            return
        if own:
            self._put_for_merge(ShardStats(step, time.time(), tuple(map(_tag_of, own)), ()), rule)
        shards = [shard for shard in shards if not (shard.is_whole and self.context.is_primary)]
        counted = count_values([shard.tensor for shard in shards])
        for index, shard in enumerate(shards):
            values = MappedValues(counted, partial(pack_bucket_counts, shard.part, index=index))
            self._put_for_merge(ShardStats(step, time.time(), (_tag_of(shard),), values), rule)

    def _write(self, step: int, shards: list[Shard]) -> None:
        try:
            counted = count_values([shard.tensor for shard in shards])
        except Exception as error:  # a full device, or a subclass that cannot be counted
            if len(shards) == 1:
                warn_of_skipping(_tag_of(shards[0]), error)
            else:  # find the tensor at fault, and write the others
                for shard in shards:
                    self._write(step, [shard])
        else:
            self.context.local_sink.put(Histograms(step, time.time(), tuple(map(_tag_of, shards)), counted))

    def _put_for_merge(self, stats: ShardStats, rule: CompletionRule) -> None:
        stats.reduction, stats.rule = Reduction.COUNTS, rule
        self.context.merge_sink.put(stats)


def _tag_of(shard: Shard) -> str:
    return f"{'Gradients' if shard.is_gradient else 'Parameters'}/{shard.name}"
