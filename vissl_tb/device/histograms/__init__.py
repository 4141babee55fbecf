"""Counts the values of tensors into histogram buckets, on their own devices and without sorting."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from vissl_tb.common.bucket_counts import NO_VALUES, BucketCounts
from vissl_tb.common.records import PendingValues
from vissl_tb.device.cuda import gpu, require_values
from vissl_tb.device.histograms.on_cpu import count_on_host
from vissl_tb.device.histograms.on_device import PendingCount, start_counting
from vissl_tb.device.transfer import copy_to_host
from vissl_tb.device.values import NotANumberError, is_real_dtype


class _PendingCounts(PendingValues[BucketCounts]):
    """The bucket counts of several tensors, some of which are still being counted on a device."""

    __slots__ = ("countings", "zeros")

    def __init__(self) -> None:
        self.countings: list[tuple[list[int], PendingCount]] = []  # with the indices that each fills
        self.zeros: dict[int, int] = {}  # by index: how many zeros a sparse tensor does not store

    def poll(self) -> bool:
        while self.countings:
            indices, counting = self.countings[-1]
            if (counted := counting.result()) is None:
                return False
            for index, bucket_counts in zip(indices, counted, strict=True):
                self[index] = bucket_counts
            self.countings.pop()
        while self.zeros:
            index, count = self.zeros.popitem()
            self[index] = self[index].with_zeros(count)
        return True


def count_values(tensors: Iterable[Any]) -> Sequence[BucketCounts]:
    """Count each tensor's or array's values. If some are counted on a GPU, the result is a `PendingValues`.

    Only an ordinary CUDA tensor is counted on its device. Any other is first copied to the host.
    """
    counted, dense = _PendingCounts(), []
    groups: defaultdict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, values in enumerate(tensors):
        tensor, zeros = real_values(values)
        dense.append(tensor)
        if zeros:
            counted.zeros[index] = zeros
        if tensor.is_cpu or not gpu.is_ordinary(tensor):
            counted.append(count_on_host(plain_cpu_tensor(tensor)))
            continue
        counted.append(NO_VALUES)
        if tensor.numel():
            groups[tensor.device, tensor.dtype].append(index)
    for indices in groups.values():
        for members, counting in start_counting([dense[index] for index in indices]):
            counted.countings.append(([indices[member] for member in members], counting))
    return counted


def plain_cpu_tensor(tensor: torch.Tensor) -> torch.Tensor:
    on_host = copy_to_host(tensor)
    # A quantized subclass, such as torchao's, knows best what its values are.
    has_own_way = type(on_host).dequantize is not torch.Tensor.dequantize
    return on_host.dequantize() if has_own_way else on_host


def real_values(values: Any) -> tuple[torch.Tensor, int]:
    """Return the values as a dense tensor of real numbers, and how many zeros a sparse one has left out."""
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if not is_real_dtype(array.dtype):
            raise NotANumberError(f"a histogram needs real numbers, not {array.dtype}")
        return torch.from_numpy(np.require(array, "f4" if array.dtype == "f4" else "f8", ["C", "W"])), 0
    require_values(values)
    tensor, zeros = values.detach() if values.requires_grad else values, 0
    if tensor.is_sparse and not tensor.is_coalesced():
        tensor = copy_to_host(tensor)  # coalescing makes a copy, which must not be on the device
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        zeros = values.numel() - tensor.numel()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()), 2 * zeros
    return tensor, zeros
