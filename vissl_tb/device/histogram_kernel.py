"""A Triton kernel that counts the values of any number of tensors into buckets, in one launch.

Each program instance takes one piece of a tensor. A table gives it the piece's address and length, and the
row of counters to add to.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

_BLOCK, _LOOPS = 1024, 32
_PIECES_PER_ROW = 16  # at least; pieces that share a row of counters queue up for them
MOST_SHARED_ROWS = 2048  # beside one for each tensor


@triton.jit  # type: ignore[untyped-decorator]
def _count(pieces, rows, moments, like, BLOCK: tl.constexpr, LOOPS: tl.constexpr):  # type: ignore[no-untyped-def]
    piece = tl.program_id(0)
    values = tl.load(pieces + 3 * piece).to(like.dtype)  # `like` only gives the type of the pointers
    length = tl.load(pieces + 3 * piece + 1)
    row = rows + tl.load(pieces + 3 * piece + 2) * 4096
    low = tl.full([BLOCK], float("inf"), tl.float32)
    high, total, squares = -low, tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for loop in range(LOOPS):
        at = loop * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(values + at, mask=at < length, other=0.0).to(tl.float32)
        tl.atomic_add(row + ((x.to(tl.int32, bitcast=True) >> 20) & 4095), 1, mask=at < length, sem="relaxed")
        finite = (at < length) & (tl.abs(x) < float("inf"))
        low = tl.minimum(low, tl.where(finite, x, float("inf")))
        high = tl.maximum(high, tl.where(finite, x, -float("inf")))
        x = tl.where(finite, x, 0.0)
        total, squares = total + x, squares + x * x
    out = moments + 4 * piece  # no float atomics, so that the moments are the same in every run
    tl.store(out, tl.min(low))
    tl.store(out + 1, tl.max(high))
    tl.store(out + 2, tl.sum(total))
    tl.store(out + 3, tl.sum(squares))


def count(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, list[int]]:
    """Return a row of counts for each tensor, a row of moments for each piece, and each tensor's piece count.

    The tensors must be ordinary, contiguous, not empty, and of one device and dtype.
    """
    device, span = tensors[0].device, _BLOCK * _LOOPS
    address, length = np.array([[it.data_ptr() for it in tensors], [it.numel() for it in tensors]])
    pieces = -(-length // span)
    rows = -(-pieces // max(_PIECES_PER_ROW, -(-pieces.sum() // MOST_SHARED_ROWS)))
    owner = np.arange(len(tensors)).repeat(pieces)
    index = np.arange(len(owner)) - (pieces.cumsum() - pieces)[owner]
    table = [
        address[owner] + index * span * tensors[0].element_size(),
        np.minimum(length[owner] - index * span, span),
        (rows.cumsum() - rows)[owner] + index % rows[owner],
    ]
    counters = torch.zeros(rows.sum(), 4096, dtype=torch.int32, device=device)
    moments = torch.empty(len(owner), 4, dtype=torch.float32, device=device)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        on_device = _sent(np.stack(table, 1), device)
        _count[(len(owner),)](on_device, counters, moments, tensors[0], _BLOCK, _LOOPS)
    counts = torch.zeros(len(tensors), 4096, dtype=torch.int32, device=device)
    counts.index_add_(0, _sent(np.arange(len(tensors)).repeat(rows), device), counters)
    return counts, moments, pieces.tolist()


def _sent(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array to the device through pinned memory.

    A copy from ordinary memory would wait for the device.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
