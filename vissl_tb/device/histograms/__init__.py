"""Counts the values of tensors into histogram buckets, on their own devices and without sorting."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from vissl_tb.common.bucket_counts import NO_VALUES, BucketCounts
from vissl_tb.common.records import PendingValues
from vissl_tb.device.histograms.on_cpu import count_on_host
from vissl_tb.device.histograms.on_device import PendingCount, start_counting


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
    """Count each tensor's or array's values. For tensors on a device, the result is a `PendingValues`."""
    counted, dense = _PendingCounts(), []
    groups: defaultdict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, values in enumerate(tensors):
        tensor, zeros = real_values(values)
        dense.append(tensor)
        if zeros:
            counted.zeros[index] = zeros
        counted.append(count_on_host(tensor) if tensor.is_cpu else NO_VALUES)
        if not tensor.is_cpu and tensor.numel():
            groups[tensor.device, tensor.dtype].append(index)
    for indices in groups.values():
        for own, counting in start_counting([dense[index] for index in indices]):
            counted.countings.append(([indices[member] for member in own], counting))
    return counted


def real_values(values: Any) -> tuple[torch.Tensor, int]:
    """Return the values as a dense tensor of real numbers, and how many zeros a sparse one has left out."""
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"a histogram needs real numbers, not {array.dtype}")
        return torch.from_numpy(np.require(array, "f4" if array.dtype == "f4" else "f8", ["C", "W"])), 0
    tensor, zeros = values.detach() if values.requires_grad else values, 0
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        zeros = values.numel() - tensor.numel()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()), 2 * zeros
    return tensor, zeros
