"""Splits a megabyte of records at once, with NumPy. It gives what `framing.split` gives, far sooner.

torch's writer makes one record for each point, so a Python loop over the records would be most of a read.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from vissl_tb.log.format.framing import FOOTER_BYTES, HEADER_BYTES, MASK_DELTA, Split, header_of, split

Indices = NDArray[np.int64]

_FIRST_BYTE = 0x09  # every writer's events begin with their wall time, whose field has this code
_FEWEST_RECORDS = 64  # for fewer, the loop is faster


class PackedPayloads(Sequence[bytes]):
    """The payloads of some records, as places in the bytes that were read."""

    def __init__(self, data: bytes, starts: Indices, lengths: Indices) -> None:
        self.data, self.starts, self.lengths = data, starts, lengths

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.data[self.starts[index] : self.starts[index] + self.lengths[index]]
        places = zip(self.starts[index].tolist(), self.lengths[index].tolist(), strict=True)
        return [self.data[start : start + length] for start, length in places]


def at_every_offset(data: bytes | bytearray, dtype: str) -> NDArray[Any]:
    """View bytes so that `view[i]` is the value of this type that begins at byte `i`."""
    count = max(0, len(data) - np.dtype(dtype).itemsize + 1)
    return np.ndarray(count, dtype, data, strides=(1,))


def split_in_bulk(data: bytes) -> Split:
    """Check and extract the records in `data`. Anything unusual, such as damage, is left to `split`."""
    starts, lengths = _find_payloads(data)
    ends = starts + lengths + FOOTER_BYTES
    has_gaps = not np.array_equal(starts - HEADER_BYTES, np.append(0, ends[:-1]))
    if len(starts) < _FEWEST_RECORDS or has_gaps:
        return split(data)
    rest = split(data, int(ends[-1]))
    if rest.payloads or not _have_right_checksums(memoryview(data)[: ends[-1]], starts, lengths):
        return split(data)
    return rest._replace(payloads=PackedPayloads(data, starts, lengths))


def _find_payloads(data: bytes) -> tuple[Indices, Indices]:
    """Return the start and the length of each event that follows a valid header and ends within `data`."""
    headers = np.flatnonzero(np.frombuffer(data, np.uint8)[HEADER_BYTES:] == _FIRST_BYTE)
    lengths = at_every_offset(data, "<i8")[headers]
    fits = (lengths > 0) & (lengths <= len(data) - headers - HEADER_BYTES - FOOTER_BYTES)
    headers, lengths = headers[fits], lengths[fits]
    distinct, which = _distinct(lengths)
    right = np.array([header_of(length) for length in distinct.tolist()], f"V{HEADER_BYTES}")
    is_header = at_every_offset(data, "<u4")[headers + 8] == right.view("<u4")[2::3][which]
    return headers[is_header] + HEADER_BYTES, lengths[is_header]


def _distinct(lengths: Indices) -> tuple[Indices, Indices]:
    """Return the different lengths, and each one's place among them. `return_inverse` is far slower."""
    distinct = np.unique(lengths)
    return distinct, np.searchsorted(distinct, lengths)


def _have_right_checksums(data: memoryview, starts: Indices, lengths: Indices) -> bool:
    """Check all payloads with one checksum of the whole, in place of one for each.

    A CRC is linear. Follow a payload with its CRC, XORed with the CRC of as many zeros, and those bytes add
    nothing to a longer CRC: they act as zeros do. So if all payloads are right, the whole acts as zeros do.
    """
    whole, footers = bytearray(data), starts + lengths
    words = at_every_offset(whole, "<u4")
    rotated = words[footers] - np.uint32(MASK_DELTA)
    unmasked = (rotated << 15) | (rotated >> 17)
    distinct, which = _distinct(lengths)
    of_zeros = np.array([crc32c(bytes(length)) for length in distinct.tolist()], np.uint32)
    words[footers] = unmasked ^ of_zeros[which]
    at_every_offset(whole, f"V{HEADER_BYTES}")[starts - HEADER_BYTES] = bytes(HEADER_BYTES)  # checked already
    return bool(crc32c(bytes(whole)) == crc32c(bytes(len(whole))))
