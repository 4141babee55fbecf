"""Counts tensors on a GPU or another device: with our Triton kernel if possible, and otherwise with torch.

It uses no `bincount` and no boolean index, because both wait for the device to learn a size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from vissl_tb.common.bucket_counts import BucketCounts, joined_moments
from vissl_tb.common.reporting import logger
from vissl_tb.device.cuda import gpu
from vissl_tb.device.histograms.chunks import chunks, format_of, in_memory_order
from vissl_tb.device.transfer import Transfer, start_transfer

CHUNK_BYTES = 24 << 20  # four such are alive at once
_MOST_ROW_BYTES = 8 << 20
_KERNEL_TENSORS = 2048  # in one launch; each has 16 KB of counters
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# For each dtype: whether the kernel's first result equalled torch's. After any False, it is not used again.
kernel_verified: dict[torch.dtype, bool] = {}


class PendingCount(Protocol):
    """A count of some tensors that may still be running on the device."""

    def result(self) -> list[BucketCounts] | None:
        """Return each tensor's counts, or None until they have arrived. Any thread may ask."""


@dataclass
class _Rows:
    """Counts on their way to the host: for tensor `i`, one row of counts and `moment_rows[i]` of moments."""

    counts: Transfer
    moments: Transfer
    moment_rows: Sequence[int]

    def result(self) -> list[BucketCounts] | None:
        counts, moments = self.counts.result(), self.moments.result()
        if counts is None or moments is None:
            return None
        own_counts = counts.numpy().reshape(len(self.moment_rows), -1).astype(np.int64, copy=False)
        own_moments = np.split(moments.numpy().reshape(-1, 4), np.cumsum(self.moment_rows)[:-1])
        return [
            BucketCounts.of(row, joined_moments(parts))
            for row, parts in zip(own_counts, own_moments, strict=True)
        ]


@dataclass
class _KernelTrial:
    """Checks the kernel's first result for a dtype against torch's, and returns torch's."""

    dtype: torch.dtype
    by_kernel: PendingCount
    by_torch: list[PendingCount]

    def result(self) -> list[BucketCounts] | None:
        found, parts = self.by_kernel.result(), [counting.result() for counting in self.by_torch]
        if found is None or None in parts:
            return None
        expected = [bucket_counts for part in parts for bucket_counts in part or ()]
        if all(map(_agree, found, expected)):
            kernel_verified.setdefault(self.dtype, True)
        else:
            _give_up_kernel(self.dtype, "its result differs from torch's")
        return expected


def start_counting(tensors: list[torch.Tensor]) -> Iterator[tuple[Sequence[int], PendingCount]]:
    """Start to count tensors that have one device and dtype and are not empty.

    Yields each count that was started, with the indices of the tensors that it covers.
    """
    dtype, others = tensors[0].dtype, dict(enumerate(tensors))
    if tensors[0].device.type == gpu.device_type and dtype in _KERNEL_DTYPES:
        ordered = {index: in_memory_order(tensor) for index, tensor in others.items()}
        fitting = [index for index, it in ordered.items() if it.is_contiguous() and it.numel() < 1 << 31]
        for first in range(0, len(fitting), _KERNEL_TENSORS):
            indices = fitting[first : first + _KERNEL_TENSORS]
            if (counting := _by_kernel([ordered[index] for index in indices])) is not None:
                yield indices, counting
                for index in indices:
                    del others[index]
    left = list(others)
    for rows in _by_torch(list(others.values())):
        yield left[: len(rows.moment_rows)], rows
        del left[: len(rows.moment_rows)]


def _by_kernel(tensors: list[torch.Tensor]) -> PendingCount | None:
    """Launch the Triton kernel, or return None if it cannot be used."""
    dtype = tensors[0].dtype
    if not all(kernel_verified.values()):
        return None
    try:
        from vissl_tb.device.histograms.kernel import count  # Triton is optional, and slow to import

        counts, moments, pieces = count(tensors)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        _give_up_kernel(dtype, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        return None
    rows = _Rows(start_transfer(counts), start_transfer(moments), pieces)
    return rows if dtype in kernel_verified else _KernelTrial(dtype, rows, list(_by_torch(tensors)))


def _give_up_kernel(dtype: torch.dtype, reason: str) -> None:
    if all(kernel_verified.values()):
        logger.warning("vissl_tb: histograms use torch.histc, which is slower than Triton (%s)", reason)
    kernel_verified[dtype] = False


def _agree(first: BucketCounts, second: BucketCounts) -> bool:
    same_counts = np.array_equal(first.buckets, second.buckets) and np.array_equal(
        first.counts, second.counts
    )
    return same_counts and first.moments[:2] == second.moments[:2]


def _by_torch(tensors: list[torch.Tensor]) -> Iterator[_Rows]:
    """Count with torch's own operations, in chunks that limit the extra memory."""
    counts: list[torch.Tensor] = []
    moments: list[torch.Tensor] = []
    rows: list[int] = []
    for index, tensor in enumerate(tensors, start=1):
        form, pieces = format_of(tensor), 0
        for piece in chunks(tensor, CHUNK_BYTES * 8 // form.width):
            chunk = piece.to(form.dtype)
            row = _count_bits(chunk.view(form.integer) >> (form.width - form.top_bits), form.top_bits)
            counts.append(counts.pop().long() + row if pieces else row)  # one chunk's fit in 32 bits
            pieces += 1
            moments.append(chunk.nan_to_num(math.inf, math.inf, math.inf).min())
            moments.append(chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max())
            chunk = chunk.nan_to_num(0, 0, 0)
            moments += [chunk.sum(), chunk.square_().sum()]
        rows.append(pieces)
        if index == len(tensors) or len(counts) * 8 << form.top_bits > _MOST_ROW_BYTES:
            ordered = torch.stack(counts).roll(1 << form.top_bits - 1, 1)  # the negative ones go last
            yield _Rows(start_transfer(ordered), start_transfer(torch.stack(moments)), rows)
            counts, moments, rows = [], [], []


def _count_bits(signed: torch.Tensor, bits: int) -> torch.Tensor:
    half = 1 << bits - 1
    if signed.device.type == gpu.device_type:  # the one device on which it takes integers
        return torch.histc(signed, 2 * half, -half, half)
    return signed.new_zeros(2 * half).index_add_(0, signed.add_(half), signed.new_ones(1).expand(len(signed)))
