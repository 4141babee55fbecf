"""Encodes and decodes events that hold only scalars, without the protobuf library. Their bytes are:

    09 <wall time, float64>  10 <step, varint>  2a <length>      the Event
    0a <length>  0a <length> <tag>  15 <value, float32>          each Summary.Value
    c1 3e <clock, int64>                                         our own field, if the step is not the clock

Everything but the time, the step and the values is fixed by the tags, so one `struct` call packs
or unpacks a whole step.
"""

import math
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from vissl_tb.common.cache import Cache, size_of_tags

STEP_OFFSET = 9

_HEAD = struct.Struct("<BdB")
_FLOAT32 = struct.Struct("<f")
_CLOCK = struct.Struct("<2sq")
CLOCK_FIELD, CLOCK_KEY, CLOCK_BYTES = 1000, b"\xc1\x3e", _CLOCK.size  # no UTF-8 text has the byte c1


def varint(number: int) -> bytes:
    """Encode a 64-bit integer as protobuf does."""
    number &= 0xFFFFFFFFFFFFFFFF
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def with_clock(payload: bytes, clock: int | None) -> bytes:
    """Append the clock to a serialized event, if there is one. TensorBoard skips the field."""
    return payload if clock is None else payload + _CLOCK.pack(CLOCK_KEY, clock)


def split_clock(payload: bytes) -> tuple[bytes, int | None]:
    """Undo `with_clock` for an event of scalars. Another event's last bytes may merely look like a clock."""
    if payload[-CLOCK_BYTES : 2 - CLOCK_BYTES] != CLOCK_KEY:
        return payload, None
    return payload[:-CLOCK_BYTES], _CLOCK.unpack_from(payload, len(payload) - CLOCK_BYTES)[1]


def to_float32(value: float) -> float:
    """Round a value as an event file does. One that is too large becomes infinite."""
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


class ScalarLayout:
    """Packs and unpacks the events that hold these tags, in this order."""

    def __init__(self, tags: tuple[str, ...]) -> None:
        self.tags = tags
        self.has_repeats = len(set(tags)) < len(tags)
        prefixes = []
        for tag in tags:
            name = tag.encode()
            fields = b"\x0a" + varint(len(name)) + name + b"\x15"
            prefixes.append(b"\x0a" + varint(len(fields) + 4) + fields)
        prefixes[0] = b"\x2a" + varint(sum(map(len, prefixes)) + 4 * len(tags)) + prefixes[0]
        self._prefixes = tuple(prefixes)
        self.value_offsets = [end - 4 for end in accumulate(len(prefix) + 4 for prefix in prefixes)]
        self._struct = struct.Struct("<" + "".join(f"{len(prefix)}sf" for prefix in prefixes))
        self._fields: list[Any] = [field for prefix in prefixes for field in (prefix, 0.0)]

    def encode(self, step: int, wall_time: float, values: Sequence[float]) -> bytes:
        """Return a serialized `Event`."""
        fields = self._fields.copy()
        fields[1::2] = values
        try:
            summary = self._struct.pack(*fields)
        except OverflowError:
            fields[1::2] = map(to_float32, values)
            summary = self._struct.pack(*fields)
        return _HEAD.pack(0x09, wall_time, 0x10) + varint(step) + summary

    def decode(self, summary: bytes) -> tuple[float, ...] | None:
        """Return the values in an event's summary field, or None if it has another layout."""
        if len(summary) != self._struct.size:
            return None
        fields = self._struct.unpack(summary)
        return fields[1::2] if fields[::2] == self._prefixes else None


_layouts: Cache[tuple[str, ...], ScalarLayout] = Cache()


def layout_of(tags: tuple[str, ...]) -> ScalarLayout:
    """Return the layout for these tags, from a cache."""
    return _layouts.get(tags) or _layouts.keep(tags, ScalarLayout(tags), 3 * size_of_tags(tags))


def read_step(payload: bytes) -> tuple[int, int] | None:
    """Return an event's step and the offset after it. Return None if the event does not start as shown above.

    A negative step also gives None.
    """
    if len(payload) < 19 or payload[0] != 0x09:
        return None
    if payload[STEP_OFFSET] != 0x10:  # other writers leave step 0 out
        return 0, STEP_OFFSET
    step = 0
    for index, byte in enumerate(payload[10:19]):
        step |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return step, 11 + index
    return None
