"""Counting a tensor's values into the buckets of a `Tally`, without copying or sorting it."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vissl_tb.core.device import Transfer, whole_tensor
from vissl_tb.core.records import Arriving
from vissl_tb.core.tally import Tally

_CPU_CHUNK = 1 << 18  # stays in the cache over several passes
_DEVICE_CHUNK = 1 << 22
_ONES = torch.from_numpy(np.ones(_CPU_CHUNK, np.int64))  # expanding one would double the time


class _Scratch(threading.local):
    """Kept between calls, as fresh memory costs more in page faults than the counting does."""

    def __init__(self) -> None:
        self.buckets = np.empty(_CPU_CHUNK, np.int64)


_scratch = _Scratch()


class _Format(NamedTuple):
    dtype: torch.dtype
    integer: torch.dtype
    width: int
    top_bits: int


_SINGLE = _Format(torch.float32, torch.int32, 32, 12)
_DOUBLE = _Format(torch.float64, torch.int64, 64, 15)


class _Counted(NamedTuple):
    """A tensor's counts by bucket and its moments, as they come from its device."""

    counts: Transfer
    moments: Transfer
    zeros: int  # those that a sparse tensor leaves out


class _Tallies(Arriving[Tally]):
    __slots__ = ("_parts",)

    def __init__(self, parts: list[Tally | _Counted]) -> None:
        self._parts = parts

    def fill(self) -> bool:
        for part in self._parts[len(self) :]:
            if isinstance(part, _Counted):
                counts, moments = part.counts.result(), part.moments.result()
                if counts is None or moments is None:
                    return False
                part = Tally.of(counts.numpy(), moments.tolist(), part.zeros)
            self.append(part)
        return True


def count_values(tensors: Iterable[Any]) -> Sequence[Tally]:
    """Count now, on each tensor's own device."""
    return _Tallies([_count(values) for values in tensors])


def _count(values: Any) -> Tally | _Counted:
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"a histogram needs real numbers, not {array.dtype}")
        values = torch.from_numpy(np.require(array, "f4" if array.dtype == "f4" else "f8", ["C", "W"]))
    tensor = whole_tensor(values)
    if tensor is None:
        raise ValueError("a histogram needs a whole tensor, not a DTensor's shard; pass its full_tensor()")
    tensor, size = tensor.detach(), tensor.numel()
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    zeros = size - tensor.numel()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor, zeros = torch.view_as_real(tensor.resolve_conj()), 2 * zeros
    form = _SINGLE if tensor.is_floating_point() and tensor.dtype is not torch.float64 else _DOUBLE
    if tensor.is_cpu:
        return Tally.of(*_count_on_cpu(tensor, form), zeros)
    counts, moments = _count_on_device(tensor, form)
    return _Counted(Transfer(counts), Transfer(moments), zeros)


def _chunks(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """Flat pieces, in any order. They are views, unless the tensor's memory has gaps."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.numel() <= size:
        yield from [tensor.reshape(-1)] if tensor.numel() else ()
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(size)
    else:
        for rows in tensor.split(max(1, size * len(tensor) // tensor.numel())):
            yield from _chunks(rows.squeeze(0), size)


def _count_on_cpu(tensor: torch.Tensor, form: _Format) -> tuple[NDArray[np.int64], list[float]]:
    counts = torch.from_numpy(np.zeros(1 << form.top_bits, np.int64))
    room = _scratch.buckets
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    with np.errstate(all="ignore"):
        for piece in _chunks(tensor, _CPU_CHUNK):
            chunk = (piece if piece.dtype is form.dtype else piece.to(form.dtype)).numpy(force=True)
            chunk_squares = float(chunk @ chunk)  # first, as it is the fastest at filling the cache
            bits = chunk.view(f"u{form.width // 8}")
            buckets = np.right_shift(
                bits, form.width - form.top_bits, out=room[: len(bits)], casting="unsafe"
            )
            counts.scatter_add_(0, torch.from_numpy(buckets), _ONES)  # `bincount` takes two passes
            if not math.isfinite(chunk_squares):
                chunk = chunk[np.isfinite(chunk)].astype(np.float64)
                chunk_squares = float(chunk @ chunk)
            if len(chunk):
                low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
                total, squares = total + float(np.einsum("i->", chunk)), squares + chunk_squares
    return counts.numpy(), [low, high, total, squares]


def _count_on_device(tensor: torch.Tensor, form: _Format) -> tuple[torch.Tensor, torch.Tensor]:
    """No `bincount` and no boolean index: both wait for the device, to learn a size."""
    if tensor.device.type == "mps":  # it has no float64
        form = _SINGLE
    counts = tensor.new_zeros(1 << form.top_bits, dtype=torch.int64)
    one = counts.new_ones(1)
    low, high, total, squares = (
        tensor.new_full((), x, dtype=form.dtype) for x in (math.inf, -math.inf, 0, 0)
    )
    for piece in _chunks(tensor, _DEVICE_CHUNK):
        chunk = piece.to(form.dtype)
        buckets = (chunk.view(form.integer) >> (form.width - form.top_bits)) & (len(counts) - 1)
        counts.index_add_(0, buckets, one.expand(len(buckets)))
        low = low.minimum(chunk.nan_to_num(math.inf, math.inf, math.inf).min())
        high = high.maximum(chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max())
        finite = chunk.nan_to_num(0, 0, 0)
        total, squares = total + finite.sum(), squares + finite.square().sum()
    return counts, torch.stack([low, high, total, squares])
