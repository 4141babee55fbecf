"""Splits and decodes thousands of scalar events at once, with NumPy, into a column for each tag.

torch's writer makes one record for each point, so a Python loop over the records would be most of a read.

An event's *skeleton* is its summary with zeros for values. A log has few different skeletons, and only those
are parsed. `scalars.py` shows the bytes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from vissl_tb.common.cache import Cache, size_of_tags
from vissl_tb.log.format.decoder import Decoder
from vissl_tb.log.format.entries import Column, Entry, ScalarColumns
from vissl_tb.log.format.framing import FOOTER_BYTES, HEADER_BYTES, MASK_DELTA, Split, header_of, split
from vissl_tb.log.format.scalars import CLOCK_BYTES, CLOCK_KEY, STEP_OFFSET, ScalarLayout, layout_of

Indices = NDArray[np.int64]
_FIRST_BYTE = 0x09  # every writer's events begin with their wall time, whose field has this code
_FEWEST_RECORDS = 64  # for fewer, the loop is faster
_LONGEST_STEP_BYTES = 9  # a negative step has ten, and is left to the plain decoder
_SHORTEST_PAYLOAD = STEP_OFFSET + 1 + _LONGEST_STEP_BYTES
# With fewer events than these, the plain decoder is faster.
_FEWEST_OF_A_LENGTH, _FEWEST_IN_A_ROW = 4, 64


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


class _FoundPoints(NamedTuple):
    """Each point's record, the number of its tag, and its value."""

    records: Indices
    tag_numbers: Indices
    values: NDArray[np.float32]

    def at(self, places: slice | Indices) -> "_FoundPoints":
        return _FoundPoints(self.records[places], self.tag_numbers[places], self.values[places])


class BulkDecoder(Decoder):
    """A `Decoder` that gives one `ScalarColumns` for each long stretch of scalar events."""

    def __init__(self, *, joins_scalars: bool = False) -> None:
        super().__init__(joins_scalars=joins_scalars)
        self._skeletons: Cache[bytes, ScalarLayout | None] = Cache()

    def split(self, data: bytes) -> Split:
        return split_in_bulk(data)

    def decode(self, payloads: Iterable[bytes]) -> Iterator[Entry]:
        if not isinstance(payloads, PackedPayloads):
            yield from super().decode(payloads)
            return
        steps, summary_starts = _read_steps(payloads)
        tag_numbers: dict[str, int] = {}
        points = self._find_points(payloads, summary_starts, tag_numbers)
        wall_times = at_every_offset(payloads.data, "<f8")[payloads.starts + 1]
        done, tags = 0, list(tag_numbers)
        for first, end in _long_stretches(points.records, len(payloads)):
            yield from super().decode(payloads[done:first])
            inside = slice(*np.searchsorted(points.records, [first, end]))
            yield _columns(points.at(inside), tags, steps, wall_times)
            done = end
        yield from super().decode(payloads[done:])

    def _find_points(
        self, payloads: PackedPayloads, summary_starts: Indices, tag_numbers: dict[str, int]
    ) -> _FoundPoints:
        """Return the points of all events that hold only scalars, in order. New tags get a number."""
        found = [_FoundPoints(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))]
        ends = payloads.starts + payloads.lengths
        has_clock = at_every_offset(payloads.data, "S2")[ends - CLOCK_BYTES] == CLOCK_KEY
        sizes = ends - CLOCK_BYTES * has_clock - summary_starts
        distinct, counts = np.unique(sizes, return_counts=True)
        for size in distinct[(distinct > 0) & (counts >= _FEWEST_OF_A_LENGTH)].tolist():
            records = np.flatnonzero(sizes == size)
            summaries = at_every_offset(payloads.data, f"V{size}")[summary_starts[records]]
            if (layout := _layout_of_summary(summaries[0].tobytes())) is not None:
                found.append(self._points_of(records, summaries, layout, tag_numbers))
        joined = _FoundPoints(*map(np.concatenate, zip(*found, strict=True)))
        return joined.at(np.argsort(joined.records, kind="stable"))

    def _points_of(
        self, records: Indices, summaries: NDArray[np.void], like: ScalarLayout, tag_numbers: dict[str, int]
    ) -> _FoundPoints:
        """Return the points of those summaries that have their values at the same offsets as `like`."""
        rows = summaries.view(np.uint8).reshape(len(records), -1)
        value_bytes = np.add.outer(like.value_offsets, range(4)).ravel()
        values = rows.take(value_bytes, axis=1).view("<f4")
        rows[:, value_bytes] = 0
        places: dict[bytes, int] = defaultdict(count().__next__)  # numbers each new skeleton
        place_of_each = np.fromiter(map(places.__getitem__, summaries.tolist()), np.int64, len(records))
        tags_by_place = np.full((len(places), len(like.tags)), -1)
        for skeleton, place in places.items():
            layout = self._layout_of_skeleton(skeleton)
            if layout is not None and layout.value_offsets == like.value_offsets:
                tags_by_place[place] = [tag_numbers.setdefault(tag, len(tag_numbers)) for tag in layout.tags]
        tags = tags_by_place[place_of_each]
        fits = tags[:, 0] >= 0
        return _FoundPoints(records[fits].repeat(len(like.tags)), tags[fits].ravel(), values[fits].ravel())

    def _layout_of_skeleton(self, skeleton: bytes) -> ScalarLayout | None:
        if skeleton in self._skeletons:
            return self._skeletons[skeleton]
        layout = _layout_of_summary(skeleton)
        size = len(skeleton) + 3 * size_of_tags(layout.tags if layout else ())
        return self._skeletons.keep(skeleton, layout, size)


def _layout_of_summary(summary: bytes) -> ScalarLayout | None:
    """Return the layout of an event's summary field, or None unless it is just scalars of different tags."""
    try:
        tags = tuple(value.tag for value in Event.FromString(summary).summary.value)
    except (DecodeError, UnicodeDecodeError):
        return None
    layout = layout_of(tags) if tags else None
    return layout if layout and not layout.has_repeats and layout.decode(summary) else None


def _read_steps(payloads: PackedPayloads) -> tuple[Indices, Indices]:
    """Return each event's step, and the offset of what follows it. This is `read_step` for all at once."""
    data = np.frombuffer(payloads.data, np.uint8)
    steps, ends = np.zeros(len(payloads), np.int64), payloads.starts + payloads.lengths
    is_long_enough = payloads.lengths >= _SHORTEST_PAYLOAD
    offsets = np.where(is_long_enough, payloads.starts + STEP_OFFSET, ends)
    unfinished = np.flatnonzero(is_long_enough & (data[offsets] == 0x10))  # step 0 may be left out
    offsets[unfinished] += 1
    for shift in range(0, 7 * _LONGEST_STEP_BYTES, 7):
        digits = data[offsets[unfinished]].astype(np.int64)
        steps[unfinished] |= (digits & 0x7F) << shift
        offsets[unfinished] += 1
        unfinished = unfinished[digits > 0x7F]
    offsets[unfinished] = ends[unfinished]
    return steps, offsets


def _long_stretches(records: Indices, total: int) -> list[tuple[int, int]]:
    """Return the first and the end of each long stretch of these records, out of `total` in all."""
    is_given = np.zeros(total + 2, np.int8)
    is_given[records + 1] = 1
    edges = np.flatnonzero(np.diff(is_given)).reshape(-1, 2)
    return [(first, end) for first, end in edges.tolist() if end - first >= _FEWEST_IN_A_ROW]


def _columns(
    points: _FoundPoints, tags: list[str], steps: Indices, wall_times: NDArray[np.float64]
) -> ScalarColumns:
    """Sort points by tag. The tags stay in the order in which they first appear."""
    narrow = points.tag_numbers.astype(np.min_scalar_type(len(tags)))  # NumPy sorts those by counting
    order = np.argsort(narrow, kind="stable")
    records, numbers, values = points.at(order)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        arrays = steps[records], values.astype(np.float64), wall_times[records]
    edges = pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)])
    by_tag = {
        tags[numbers[first]]: Column(*(it[first:end].data for it in arrays))
        for first, end in sorted(edges, key=lambda edge: order[edge[0]])
    }
    return ScalarColumns(float(wall_times[points.records[0]]), by_tag)
