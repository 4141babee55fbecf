"""Writes the learning rate of each of the optimizer's parameter groups."""

import time

from vissl_tb.common.records import Scalars
from vissl_tb.device.values import read_values
from vissl_tb.probes.probe import Backward, Probe, ProbeContext, Step

_TAG = "Training/Learning_rate"


class LearningRates(Probe):
    follows_written_steps = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._optimizer = context.training.optimizer
        if context.is_primary and self._optimizer is not None:
            self.every = context.options.log_frequency

    def on_backward(self, backward: Backward) -> None:
        if backward.has_learning_rates:
            step = Step(backward.number, time.time(), None, None, None, is_written=True, scalars={})
            self.on_step(step)
            tags, values = tuple(step.scalars), tuple(step.scalars.values())
            self.context.local_sink.put(Scalars(step.number, step.wall_time, tags, values))

    def on_step(self, step: Step) -> None:
        if step.backward is not None and step.backward.has_learning_rates:
            return
        for index, group in enumerate(self._optimizer.param_groups):
            tag = f"{_TAG}_{index}" if index else _TAG
            if type(rate := group.get("lr")) is float:
                step.scalars[tag] = rate
            elif rate is not None:
                values = read_values((tag,), (rate,))
                self.context.local_sink.put(Scalars(step.number, step.wall_time, (tag,), values))
