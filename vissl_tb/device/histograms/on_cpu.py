"""Counts a CPU tensor's values into buckets, in chunks that fit the CPU's cache."""

import math
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vissl_tb.common.bucket_counts import BucketCounts
from vissl_tb.device.histograms.chunks import chunks, format_of

_CPU_CHUNK = 1 << 18  # stays in the cache over several passes
_ONES = torch.from_numpy(np.ones(_CPU_CHUNK, np.int32))  # expanding one would double the time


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
