"""A model's parts, under the names that they have without any wrapper."""

from torch import nn

from vissl_tb.core.text import short_hash

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def named_modules(module: nn.Module, name: str = "") -> list[tuple[str, nn.Module]]:
    found = [(name, module)]
    for key, child in module.named_children() if module._modules else ():
        is_wrapper = key in _WRAPPED or (key == "module" and isinstance(module, _PARALLEL))
        found += named_modules(child, name if is_wrapper else joined(name, key))
    return found


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def is_replicated_everywhere(model: nn.Module, world_size: int) -> bool:
    """Whether DDP, over all ranks, is the outermost wrapper or is under `torch.compile` alone."""
    model = getattr(model, "_orig_mod", model)
    return isinstance(model, nn.parallel.DistributedDataParallel) and model.process_group.size() == world_size


def fingerprint(model: nn.Module) -> str:
    shapes = [(name, nn.parameter.is_lazy(it) or tuple(it.shape)) for name, it in model.named_parameters()]
    return short_hash(repr(shapes))
