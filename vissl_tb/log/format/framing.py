"""The framing of an event file, which is a sequence of records:

    length          uint64, little-endian
    length's check  masked CRC-32C, uint32
    payload         `length` bytes, an `Event` message
    payload's check masked CRC-32C, uint32

TensorBoard gives up on a file at its first bad record, and so does `RecordReader`.
"""

import os
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from google_crc32c import value as crc32c

HEADER_BYTES = 12
FOOTER_BYTES = 4
_FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES
_LENGTH = struct.Struct("<Q")
_CHECK = struct.Struct("<I")
_MASK_DELTA = 0xA282EAD8
_LONGEST_PAYLOAD = 1 << 31  # protobuf's own limit


def _check_of(data: bytes) -> bytes:
    crc = crc32c(data)
    return _CHECK.pack((((crc >> 15) | (crc << 17)) + _MASK_DELTA) & 0xFFFFFFFF)


@lru_cache(maxsize=1024)
def _header_of(length: int) -> bytes:
    packed = _LENGTH.pack(length)
    return packed + _check_of(packed)


def frame(payload: bytes) -> bytes:
    return _header_of(len(payload)) + payload + _check_of(payload)


def last_boundary(records: bytes | bytearray, limit: int) -> int:
    """The end of the last of these well-formed records that fits in `limit` bytes."""
    offset = 0
    while offset < len(records):
        end: int = offset + _LENGTH.unpack_from(records, offset)[0] + _FRAME_BYTES
        if end > limit:
            break
        offset = end
    return offset


class RecordReader:
    """Yields the payloads of one file from `offset` on, up to the size that it had when opened.

    `offset` is always the end of the last whole record, and `damage` says why reading stopped early.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.size = offset
        self.damage: str | None = None

    def __iter__(self) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=1 << 18) as file:
            self.size = size = os.fstat(file.fileno()).st_size
            file.seek(self.offset)
            read, pack, offset = file.read, _CHECK.pack, self.offset
            lengths: dict[bytes, int] = {}  # of headers that have been checked
            while offset < size:
                header = read(HEADER_BYTES)
                length = lengths.get(header)
                if length is None:
                    if len(header) < HEADER_BYTES:
                        self.damage = "an incomplete record"
                        return
                    (length,) = _LENGTH.unpack_from(header)
                    if header != _header_of(length) or length > _LONGEST_PAYLOAD:
                        self.damage = "a bad record header"
                        return
                    lengths[header] = length
                offset += length + _FRAME_BYTES
                if offset > size:
                    self.damage = "an incomplete record"
                    return
                payload = read(length)
                # As in `_check_of`, but a multiplication rotates the bits in one step.
                if read(FOOTER_BYTES) != pack(
                    (crc32c(payload) * 0x100000001 >> 15) + _MASK_DELTA & 0xFFFFFFFF
                ):
                    self.damage = "a bad checksum"
                    return
                self.offset = offset
                yield payload
