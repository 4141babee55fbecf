"""Counts ordinary CUDA tensors on their GPU: with our Triton kernel if possible, and otherwise with torch.

It uses no `bincount` and no boolean index, because both wait for the device to learn a size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from vissl_tb.common.bucket_counts import BucketCounts, joined_moments
from vissl_tb.device.cuda import KERNEL
from vissl_tb.device.histograms.chunks import chunks, format_of, in_memory_order
from vissl_tb.device.transfer import Transfer, start_transfer

CHUNK_BYTES = 24 << 20  # four such are alive at once
_MOST_ROW_BYTES = 8 << 20
_KERNEL_TENSORS = 2048  # in one launch; each has 16 KB of counters
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

kernel_verified: set[torch.dtype] = set()  # the dtypes for which its first result equalled torch's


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
        if all(map(counts_agree, found, expected)):
            kernel_verified.add(self.dtype)
        else:
            KERNEL.turn_off("its result differs from torch's")
        return expected


def start_counting(tensors: list[torch.Tensor]) -> Iterator[tuple[Sequence[int], PendingCount]]:
    """Start to count tensors that have one device and dtype and are not empty.

    Yields each count that was started, with the indices of the tensors that it covers.
    """
    dtype, others = tensors[0].dtype, dict(enumerate(tensors))
    if dtype in _KERNEL_DTYPES:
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
    if not KERNEL.is_on:
        return None
    try:
        from vissl_tb.device.histogram_kernel import count  # Triton is optional, and slow to import

        counts, moments, pieces = count(tensors)
    except torch.cuda.OutOfMemoryError:  # no fault of the kernel's, and torch's way needs more
        raise
    except Exception as error:
        KERNEL.turn_off(error)
        return None
    rows = _Rows(start_transfer(counts), start_transfer(moments), pieces)
    return rows if dtype in kernel_verified else _KernelTrial(dtype, rows, list(_by_torch(tensors)))


def counts_agree(first: BucketCounts, second: BucketCounts) -> bool:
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
    if torch.__version__ >= "2.8" or not torch.are_deterministic_algorithms_enabled():
        return torch.histc(signed, 2 * half, -half, half)
    # Older versions refuse `histc` in deterministic mode, although counting integers is exact.
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        return torch.histc(signed, 2 * half, -half, half)
    finally:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
