"""Counts the values of tensors into histogram buckets, on their own devices and without sorting.

On a GPU that takes our Triton kernel if possible. On the CPU it goes by chunks that fit the cache.
The GPU code uses no `bincount` and no boolean index, because both wait for the device to learn a size.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from vissl_tb.common.bucket_counts import NO_VALUES, BucketCounts, joined_moments
from vissl_tb.common.records import PendingValues
from vissl_tb.device.cuda import KERNEL, gpu, require_values
from vissl_tb.device.transfer import Transfer, copy_to_host, start_transfer
from vissl_tb.device.values import NotANumberError, is_real_dtype

_CPU_CHUNK = 1 << 18  # stays in the cache over several passes
_ONES = torch.from_numpy(np.ones(_CPU_CHUNK, np.int32))  # expanding one would double the time
CHUNK_BYTES = 24 << 20  # four such are alive at once
_MOST_ROW_BYTES = 8 << 20
_KERNEL_TENSORS = 2048  # in one launch; each has 16 KB of counters
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
kernel_verified: set[torch.dtype] = set()  # the dtypes for which its first result equalled torch's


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


class _Scratch(threading.local):
    """Each thread's working memory.

    It is kept, as fresh memory costs more in page faults than the counting.
    """

    def __init__(self) -> None:
        self.buckets = np.empty(_CPU_CHUNK, np.int64)


_scratch = _Scratch()


def count_on_host(tensor: torch.Tensor) -> BucketCounts:
    """Count a CPU tensor's values, and take the moments of the finite ones."""
    form = format_of(tensor)
    counts = np.zeros(1 << form.top_bits, np.int64)
    room = _scratch.buckets
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    with np.errstate(all="ignore"):
        for piece in chunks(tensor, _CPU_CHUNK):
            chunk = _as_array(piece, form.dtype)
            chunk_squares = float(chunk @ chunk)  # first, as it is the fastest at filling the cache
            bits = chunk.view(f"u{form.width // 8}")
            buckets = np.right_shift(
                bits, form.width - form.top_bits, out=room[: len(bits)], casting="unsafe"
            )
            counts += _count_buckets(buckets, len(counts))
            if not math.isfinite(chunk_squares):
                chunk = chunk[np.isfinite(chunk)].astype(np.float64)
                chunk_squares = float(chunk @ chunk)
            if len(chunk):
                low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
                total, squares = total + float(np.einsum("i->", chunk)), squares + chunk_squares
    return BucketCounts.of(counts, [low, high, total, squares])


def _count_buckets(buckets: NDArray[np.int64], width: int) -> NDArray[Any]:
    if len(buckets) < width:
        return np.bincount(buckets, minlength=width)  # it is quick to start, but takes two passes
    counts = np.zeros(width, np.int32)  # narrow ones are faster, and hold one chunk's
    torch.from_numpy(counts).scatter_add_(0, torch.from_numpy(buckets), _ONES)
    return counts


def _as_array(piece: torch.Tensor, dtype: torch.dtype) -> NDArray[Any]:
    """View a chunk as a NumPy array, or copy it if its type must change.

    This avoids `numpy()`, which fixes a storage's size for good. FSDP frees parameters by resizing theirs.
    """
    if type(piece) is torch.Tensor and piece.dtype is dtype and not piece.is_neg():
        return np.from_dlpack(piece)
    return piece.to(dtype, copy=True).numpy(force=True)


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
