"""The learning rate of each of the optimizer's groups."""

from functools import cache

from vissl_tb.core.records import Scalars, Tags
from vissl_tb.core.values import read_values
from vissl_tb.probes.probe import Context, Probe, Step


class LearningRates(Probe):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._optimizer = context.training.optimizer
        if context.is_primary and self._optimizer is not None:
            self.every = context.options.log_frequency

    def on_step(self, step: Step) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            if type(rate := group.get("lr")) is float:
                step.tags += _tag_of(index)
                step.values += (rate,)
            elif rate is not None:
                tags = _tag_of(index)
                self.context.own.put(Scalars(step.number, step.wall_time, tags, read_values(tags, [rate])))


@cache
def _tag_of(group: int) -> Tags:
    return (f"Training/Learning_rate_{group}" if group else "Training/Learning_rate",)
