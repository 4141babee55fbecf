"""Histograms of the model's parameters and gradients."""

import time

from vissl_tb.core.counting import count_values
from vissl_tb.core.records import Histograms
from vissl_tb.probes.parameters import tensors_to_count
from vissl_tb.probes.probe import Context, Probe, Step


class ParameterHistograms(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counted_at: int | None = None
        if context.is_primary and context.training.model is not None:
            self.every = context.options.log_params_every_n_iters

    def on_step(self, step: Step) -> None:
        self._count(step.number)

    def on_epoch_end(self, step: int) -> None:
        if self.every == -1:
            self._count(step)

    def _count(self, step: int) -> None:
        model, options, problems = self.context.training.model, self.context.options, self.context.problems
        if step == self._counted_at or model is None:
            return
        self._counted_at = step
        wanted = {"parameters": options.log_params, "gradients": options.log_params_gradients}
        for tag, tensor in tensors_to_count(model, problems, **wanted):
            with problems.shield("a histogram"):  # a device out of memory, or an exotic tensor
                self.context.own.put(Histograms(step, time.time(), (tag,), count_values([tensor])))
