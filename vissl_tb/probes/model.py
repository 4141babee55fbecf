"""The built-in tags that describe the model, on the primary rank."""

import time
from typing import Any

from torch import nn

from vissl_tb.config.options import Options
from vissl_tb.core.counting import count_values
from vissl_tb.core.problems import Problems
from vissl_tb.core.values import read_metrics
from vissl_tb.log.event_log import EventLog
from vissl_tb.probes.activations import ActivationWatcher
from vissl_tb.probes.parameters import tensors_to_count


class ModelMonitor:
    def __init__(
        self, model: nn.Module, start_step: int | None, options: Options, log: EventLog, problems: Problems
    ) -> None:
        self._model = model
        self._options = options
        self._log = log
        self._problems = problems
        self._activations = ActivationWatcher(model) if options.activations_every_n_iters else None
        self._counted_at: int | None = None
        if start_step is not None:
            self._watch_for(start_step)

    def on_step(self, step: int) -> None:
        if is_due(step, self._options.log_params_every_n_iters):
            self.log_histograms(step)
        if self._activations is not None:
            statistics = self._activations.take()
            if statistics and is_due(step, self._options.activations_every_n_iters):
                self._log.put_scalars(step, time.time(), *read_metrics(statistics))
            elif statistics == {}:
                message = "no activation statistics: no layer ran in training mode outside torch.compile"
                self._problems.warn("activations", message)
            self._watch_for(step + 1)

    def log_histograms(self, step: int) -> None:
        if step == self._counted_at:
            return
        self._counted_at, options = step, self._options
        wanted: dict[str, Any] = {"parameters": options.log_params, "gradients": options.log_params_gradients}
        for tag, tensor in tensors_to_count(self._model, self._problems, **wanted):
            try:
                self._log.put_histogram(step, time.time(), tag, count_values(tensor))
            except (RuntimeError, TypeError) as error:  # a device out of memory, or an exotic tensor
                self._problems.warn(("histogram", type(error)), f"skipping the histogram {tag}: {error}")

    def close(self) -> None:
        if self._activations is not None:
            self._activations.take()

    def _watch_for(self, step: int) -> None:
        if self._activations is not None and is_due(step, self._options.activations_every_n_iters):
            self._activations.watch()


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
