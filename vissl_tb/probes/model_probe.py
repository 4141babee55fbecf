"""The base of the probes that measure parameters and gradients. It decides which rank measures what."""

from vissl_tb.probes.probe import Probe, ProbeContext, Step
from vissl_tb.probes.shards import Shard, fingerprint, is_replicated_everywhere, shards_of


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
