"""Cuts a tensor into flat chunks, and picks the float format whose top bits are its buckets."""

from collections.abc import Iterator
from typing import NamedTuple

import torch


class FloatFormat(NamedTuple):
    """A float type, the integer type of the same `width` in bits, and how many `top_bits` name a bucket."""

    dtype: torch.dtype
    integer: torch.dtype
    width: int
    top_bits: int


_SINGLE = FloatFormat(torch.float32, torch.int32, 32, 12)
_DOUBLE = FloatFormat(torch.float64, torch.int64, 64, 15)


def format_of(tensor: torch.Tensor) -> FloatFormat:
    is_narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return _SINGLE if is_narrow else _DOUBLE


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Permute the dimensions to match the memory. The result is contiguous unless the memory has gaps."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def chunks(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """Yield flat pieces of at most `size` values, in any order. They are views unless the memory has gaps."""
    tensor = in_memory_order(tensor)
    if tensor.numel() <= size:
        if tensor.numel():
            yield tensor.reshape(-1)
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    else:
        for rows in tensor.split(max(1, size * len(tensor) // tensor.numel())):
            yield from chunks(rows.squeeze(0), size)
