"""A model's parts, under the names that they have without any wrapper."""

from collections.abc import Iterator

from torch import nn

from vissl_tb.core.text import short_hash

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for child_name, child in module.named_children():
        is_wrapper = child_name in _WRAPPED or (child_name == "module" and isinstance(module, _PARALLEL))
        yield from named_modules(child, name if is_wrapper else joined(name, child_name))


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def is_replicated_everywhere(model: nn.Module, world_size: int) -> bool:
    """Whether DDP, over all ranks, is the outermost wrapper or is under `torch.compile` alone."""
    model = getattr(model, "_orig_mod", model)
    return isinstance(model, nn.parallel.DistributedDataParallel) and model.process_group.size() == world_size


def fingerprint(model: nn.Module) -> str:
    shapes = [(name, nn.parameter.is_lazy(it) or tuple(it.shape)) for name, it in model.named_parameters()]
    return short_hash(repr(shapes))
