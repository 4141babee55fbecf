"""A model's parameters and gradients, under the names that they have without any wrapper."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vissl_tb.core.device import whole_tensor
from vissl_tb.core.problems import Problems

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for child_name, child in module.named_children():
        is_wrapper = child_name in _WRAPPED or (child_name == "module" and isinstance(module, _PARALLEL))
        yield from named_modules(child, name if is_wrapper else _joined(name, child_name))


def tensors_to_count(
    model: nn.Module, problems: Problems, *, parameters: bool, gradients: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    seen: set[int] = set()
    for prefix, module in named_modules(model):
        for own_name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen or nn.parameter.is_lazy(parameter) or parameter.is_meta:
                continue
            seen.add(id(parameter))
            wanted = {
                "Parameters": parameter if parameters else None,
                "Gradients": gradients and parameter.grad,
            }
            for kind, tensor in wanted.items():
                if not isinstance(tensor, torch.Tensor):
                    continue
                name = _joined(prefix, own_name)
                if _is_flattened_shard(parameter) or whole_tensor(tensor) is None:
                    problems.warn("sharded", f"sharded parameters, such as {name}, get no histograms")
                else:
                    yield f"{kind}/{name}", tensor


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _is_flattened_shard(parameter: Any) -> bool:
    """As under FSDP1 and DeepSpeed's ZeRO-3."""
    return any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))
