"""VISSL's activation statistics: the mean and the spread of each layer's output."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from vissl_tb.core.device import whole_tensor
from vissl_tb.probes.parameters import named_modules


class ActivationWatcher:
    """Watches only during the steps that are logged.

    Its forward hook is global, since one on the model would be copied and pickled along with it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {
            id(module): name or type(module).__name__
            for name, module in named_modules(model)
            if next(module.children(), None) is None and not isinstance(module, nn.ReLU)
        }
        self._statistics: dict[str, torch.Tensor] = {}
        self._handle: RemovableHandle | None = None

    def watch(self) -> None:
        self._handle = self._handle or nn.modules.module.register_module_forward_hook(self._measure)

    def take(self) -> dict[str, torch.Tensor] | None:
        """Stop watching, if it was, and give the statistics of each layer's latest pass in training mode."""
        if self._handle is None:
            return None
        self._handle.remove()
        statistics, self._statistics, self._handle = self._statistics, {}, None
        return statistics

    def _measure(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not module.training or id(module) not in self._names:
            return
        output = output[0] if isinstance(output, tuple | list) and output else output
        output = whole_tensor(output) if isinstance(output, torch.Tensor) else None
        if output is None or output.layout is not torch.strided or output.is_nested:
            return
        if not output.is_floating_point() or not output.numel():
            return
        if output.dim() == 4:  # as in VISSL, a feature map is sampled at its centre
            output = output[:, :, output.shape[2] // 2, output.shape[3] // 2]
        sample = output.detach().float()
        mean = sample.mean()
        name = self._names[id(module)]
        self._statistics[f"activations/{name}/mean"] = mean
        self._statistics[f"activations/{name}/spread"] = torch.maximum(
            sample.max() - mean, mean - sample.min()
        )
