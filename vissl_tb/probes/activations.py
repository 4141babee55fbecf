"""Writes VISSL's activation statistics: the mean and the spread of each layer's output."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from vissl_tb.common.records import Scalars
from vissl_tb.device.cuda import gpu, require_values, warn_of_skipping
from vissl_tb.device.transfer import whole_tensor
from vissl_tb.device.values import read_metrics
from vissl_tb.probes.probe import Probe, ProbeContext, Step
from vissl_tb.probes.shards import named_modules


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
