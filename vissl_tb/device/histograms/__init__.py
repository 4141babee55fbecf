"""Counting tensors' values into tallies, on their own devices, without copying or sorting them."""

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
    __slots__ = ("countings", "zeros")

    def __init__(self) -> None:
        self.countings: list[tuple[list[int], PendingCount]] = []  # with the places that each fills
        self.zeros: dict[int, int] = {}  # those that sparse tensors leave out

    def poll(self) -> bool:
        while self.countings:
            places, counting = self.countings[-1]
            if (counted := counting.result()) is None:
                return False
            for place, bucket_counts in zip(places, counted, strict=True):
                self[place] = bucket_counts
            self.countings.pop()
        while self.zeros:
            place, count = self.zeros.popitem()
            self[place] = self[place].with_zeros(count)
        return True


def count_values(tensors: Iterable[Any]) -> Sequence[BucketCounts]:
    counted, dense = _PendingCounts(), []
    groups: defaultdict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for place, values in enumerate(tensors):
        tensor, zeros = real_values(values)
        dense.append(tensor)
        if zeros:
            counted.zeros[place] = zeros
        counted.append(count_on_host(tensor) if tensor.is_cpu else NO_VALUES)
        if not tensor.is_cpu and tensor.numel():
            groups[tensor.device, tensor.dtype].append(place)
    for places in groups.values():
        for own, counting in start_counting([dense[place] for place in places]):
            counted.countings.append(([places[index] for index in own], counting))
    return counted


def real_values(values: Any) -> tuple[torch.Tensor, int]:
    """A dense tensor of real numbers, and how many zeros it leaves out."""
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
