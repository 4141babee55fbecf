"""Finds this rank's part of each parameter and gradient, with no collective.

It knows ordinary tensors, DTensors (FSDP2 and tensor parallelism), FSDP1 and DeepSpeed's ZeRO-3.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import short_hash
from vissl_tb.device.cuda import UnreadableTensor, require_values, warn_of_skipping
from vissl_tb.device.transfer import is_flattened_shard
from vissl_tb.merge.reductions import ShardExtent

_MISSING_KEY = -1  # no real shard has it, so another rank's replica still counts


class Shard(NamedTuple):
    """This rank's part of a parameter or of its gradient. It may be the whole tensor."""

    name: str
    tensor: torch.Tensor
    part: ShardExtent
    is_gradient: bool = False
    is_plain: bool = False  # an ordinary tensor, which other ranks with the same model have too

    @property
    def is_whole(self) -> bool:
        return self.part.elements == self.part.size


def shards_of(model: nn.Module, reporter: WarningReporter) -> Iterator[Shard]:
    """Yield this rank's shards, except for empty ones and replicas that another rank is known to have."""
    modules = named_modules(model)
    prefixes = {id(module): prefix for prefix, module in reversed(modules)}
    seen: set[int] = set()
    for prefix, module in modules:
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            seen.update(map(id, [flat, *(flat._params or ()), *(flat._shared_params or ())]))
            yield from _of_fsdp1(flat, prefixes)
        for own_name, parameter in module._parameters.items():
            if parameter is None or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            name = joined(prefix, own_name)
            if is_flattened_shard(parameter):
                yield from _of_flattened(name, parameter, reporter)
            elif _has_values(parameter):
                yield from _of_tensor(name, parameter, reporter, is_gradient=False)
                if parameter.grad is not None:
                    yield from _of_tensor(name, parameter.grad, reporter, is_gradient=True)


def _has_values(parameter: nn.Parameter) -> bool:
    return not (parameter.is_meta if type(parameter) is nn.Parameter else nn.parameter.is_lazy(parameter))


def _missing_shard(name: str, key: int, size: int, is_gradient: bool) -> Shard:
    """Stand in for values that cannot be read, so that no total is written without them."""
    return Shard(name, torch.zeros(1, device="cpu"), ShardExtent(key, 0, size), is_gradient)


def _of_tensor(name: str, tensor: Any, reporter: WarningReporter, *, is_gradient: bool) -> Iterator[Shard]:
    size, placements = tensor.numel(), getattr(tensor, "placements", None)
    try:
        require_values(tensor if placements is None else tensor._local_tensor)
    except UnreadableTensor as error:
        warn_of_skipping(name, error)
        yield _missing_shard(name, _MISSING_KEY, size, is_gradient)
        return
    if placements is None:
        if size:
            yield Shard(name, tensor, ShardExtent(0, size, size), is_gradient, is_plain=True)
        return
    mesh, key = tensor.device_mesh, 0
    if (coordinates := mesh.get_coordinate()) is None:
        return
    for placement, coordinate, length in zip(placements, coordinates, mesh.shape, strict=True):
        if placement.is_replicate() and coordinate:
            return
        key = key * length + coordinate
    local = tensor._local_tensor
    if any(placement.is_partial() for placement in placements):
        reporter.warn("partial", f"skipping {name} and others that the ranks have not summed yet")
        yield _missing_shard(name, key, size, is_gradient)
    elif local.numel():
        yield Shard(name, local, ShardExtent(key, local.numel(), size), is_gradient)


def _of_fsdp1(flat: Any, prefixes: dict[int, str]) -> Iterator[Shard]:
    """Yield the shards in a flat parameter, which holds a stretch of some parameters laid end to end."""
    local = flat._local_shard if hasattr(flat, "_local_shard") else flat.data  # before the first forward
    for index, (info, place) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        if not place.in_shard:
            continue
        name = joined(prefixes[id(info.module)], info.param_name)
        stretch = slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
        part = ShardExtent(place.intra_param_start_idx, place.numel_in_shard, flat._numels[index])
        yield Shard(name, local[stretch], part)
        if flat._params is not None:  # `use_orig_params`
            gradient = flat._params[index].grad
        else:
            gradient = (
                flat.grad[stretch] if flat.grad is not None and flat.grad.shape == local.shape else None
            )
        if gradient is not None and gradient.numel() == part.elements:
            yield Shard(name, gradient, part, is_gradient=True)


def _of_flattened(name: str, parameter: Any, reporter: WarningReporter) -> Iterator[Shard]:
    """Yield a ZeRO-3 parameter's shard.

    Its gradient is in the optimizer, and cannot be read without a sync.
    """
    if not hasattr(parameter, "ds_id"):
        reporter.warn("fsdp root", f"skipping {name} and other shards; give on_start FSDP's outermost module")
        return
    local = parameter.ds_tensor
    start = local.ds_numel * torch.distributed.get_rank(parameter.ds_process_group)
    local = local[: max(0, parameter.ds_numel - start)]  # the last ones are padded
    if local.numel():
        yield Shard(name, local, ShardExtent(start, local.numel(), parameter.ds_numel))


_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def named_modules(module: nn.Module, name: str = "") -> list[tuple[str, nn.Module]]:
    """List all modules under the names that they have without wrappers such as DDP or `torch.compile`."""
    found = [(name, module)]
    for key, child in module.named_children() if module._modules else ():
        is_wrapper = key in _WRAPPED or (key == "module" and isinstance(module, _PARALLEL))
        found += named_modules(child, name if is_wrapper else joined(name, key))
    return found


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def is_replicated_everywhere(model: nn.Module, world_size: int) -> bool:
    """Return whether the model is wrapped in DDP over all ranks, with at most `torch.compile` around it."""
    model = getattr(model, "_orig_mod", model)
    return isinstance(model, nn.parallel.DistributedDataParallel) and model.process_group.size() == world_size


def fingerprint(model: nn.Module) -> str:
    """Hash the parameters' names and shapes, so that ranks can tell whether they have the same model."""
    shapes = [(name, nn.parameter.is_lazy(it) or tuple(it.shape)) for name, it in model.named_parameters()]
    return short_hash(repr(shapes))
