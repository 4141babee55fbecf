"""Splits an event file into records, and frames new ones. Each record is:

    length          uint64, little-endian
    length's check  masked CRC-32C, uint32
    payload         `length` bytes, an `Event` message
    payload's check masked CRC-32C, uint32

TensorBoard gives up on a file at its first bad record.
"""

import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from google_crc32c import value as crc32c

HEADER_BYTES = 12
FOOTER_BYTES = 4
_FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
_LENGTH = struct.Struct("<Q")
_CHECK = struct.Struct("<I")
MASK_DELTA = 0xA282EAD8
_LONGEST_PAYLOAD = 1 << 31  # protobuf's own limit
_LIKE_A_HEADER = re.compile(rb"(?!\0{4})(?=(.{4}\0{4}.{4}))", re.DOTALL)  # a length below 2**32


def _check_of(data: bytes) -> bytes:
    crc = crc32c(data)
    return _CHECK.pack((((crc >> 15) | (crc << 17)) + MASK_DELTA) & 0xFFFFFFFF)


@lru_cache(maxsize=1024)
def header_of(length: int) -> bytes:
    """Return the bytes that come before a payload of this length."""
    packed = _LENGTH.pack(length)
    return packed + _check_of(packed)


def frame(payload: bytes) -> bytes:
    """Wrap a payload in its length and checksums."""
    return header_of(len(payload)) + payload + _check_of(payload)


def last_boundary(records: bytes | bytearray, limit: int) -> int:
    """Return the end of the last record that fits in `limit` bytes. The records must be well formed."""
    offset = 0
    while offset < len(records):
        end: int = offset + _LENGTH.unpack_from(records, offset)[0] + _FRAME_BYTES
        if end > limit:
            break
        offset = end
    return offset


class Split(NamedTuple):
    """The whole records up to `end`.

    There, either a record has a `fault`, or `needed` more bytes are missing.
    """

    payloads: Sequence[bytes]
    end: int
    needed: int = 0
    fault: str | None = None


def split(data: bytes, offset: int = 0) -> Split:
    """Check and extract the records in `data`, up to its end or the first bad one."""
    payloads: list[bytes] = []
    lengths: dict[bytes, int] = {}  # of headers that have been checked
    size, keep, check_at = len(data), payloads.append, _CHECK.unpack_from
    while True:
        start = offset + HEADER_BYTES
        header = data[offset:start]
        length = lengths.get(header)
        if length is None:
            if start > size:
                return Split(payloads, offset, start - size)
            (length,) = _LENGTH.unpack_from(header)
            if header != header_of(length) or length > _LONGEST_PAYLOAD:
                return Split(payloads, offset, fault="a bad record header")
            lengths[header] = length
        end = start + length
        if end + FOOTER_BYTES > size:
            return Split(payloads, offset, end + FOOTER_BYTES - size)
        payload = data[start:end]
        # As in `_check_of`, but a multiplication rotates the bits in one step.
        if (crc32c(payload) * 0x100000001 >> 15) + MASK_DELTA & 0xFFFFFFFF != check_at(data, end)[0]:
            return Split(payloads, offset, fault="a bad checksum")
        keep(payload)
        offset = end + FOOTER_BYTES


def next_header(data: bytes, offset: int) -> int | None:
    """Return the first offset from `offset` on at which a record may begin. This skips over damage."""
    for match in _LIKE_A_HEADER.finditer(data, offset):
        if match[1] == header_of(_LENGTH.unpack_from(match[1])[0]):
            return match.start()
    return None
