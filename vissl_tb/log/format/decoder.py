"""Decodes each record of a log into entries, with protobuf only where a faster way does not know it."""

import struct
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from vissl_tb.common.cache import Cache, size_of_tags
from vissl_tb.log.format.entries import (
    EMBEDDING_PREFIX,
    HPARAMS_PREFIX,
    Entry,
    ForeignFile,
    Points,
    Stepless,
    new_points,
)
from vissl_tb.log.format.events import checksum_of, hparams_note
from vissl_tb.log.format.framing import Split, split
from vissl_tb.log.format.notes import WRITER_NAME, EmbeddingNote, Note, parse_body
from vissl_tb.log.format.scalars import CLOCK_FIELD, STEP_OFFSET, ScalarLayout, read_step, split_clock

_float32_at = struct.Struct("<f").unpack_from
_float64_at = struct.Struct("<d").unpack_from


class Decoder:
    """Turns one log's payloads, in order, into entries. `unreadable` counts the payloads that are no event.

    Parsing with protobuf is slow, so it is done once for each set of tags. Later events with the same bytes
    around their numbers are unpacked directly.

    Other writers give each scalar an event. With `joins_scalars`, those of one step that follow each other
    become one `Points` with the first one's time, which is much faster to read.
    """

    def __init__(self, *, joins_scalars: bool = False) -> None:
        self.unreadable = 0
        self._joins_scalars = joins_scalars
        self._lone_tags: Cache[bytes, str] = Cache()  # for events of one scalar: by the bytes around it
        self._layouts: Cache[int, ScalarLayout] = Cache()  # for events of several: by their length
        self._scalar_tags: set[str] = set()  # writers may give a tag's metadata only once

    def split(self, data: bytes) -> Split:
        """Find the payloads in some bytes, in the form that `decode` is fastest with."""
        return split(data)

    def decode(self, payloads: Iterable[bytes]) -> Iterator[Entry]:
        lone_tag_of = self._lone_tags.get
        step = start = 0
        step_field: bytes | None = None
        wall_time, tags, values = 0.0, list[str](), list[bytes]()
        for payload in payloads:
            is_same_step = payload[STEP_OFFSET:start] == step_field and payload[0] == 0x09
            if is_same_step and tags and (tag := lone_tag_of(payload[start:-4])) is not None:
                tags.append(tag)
                values.append(payload[-4:])
                continue
            if tags:
                yield _joined(step, wall_time, tags, values)
                tags, values = [], []
            if not is_same_step:
                step, start = read_step(payload) or (0, len(payload))
                step_field = payload[STEP_OFFSET:start] if STEP_OFFSET < start < len(payload) else None
            if (tag := lone_tag_of(payload[start:-4])) is None:
                yield from self._several(payload, step, start)
            elif self._joins_scalars:
                wall_time, tags, values = _float64_at(payload, 1)[0], [tag], [payload[-4:]]
            else:
                yield new_points(step, _float64_at(payload, 1)[0], (tag,), _float32_at(payload, -4))
        if tags:
            yield _joined(step, wall_time, tags, values)

    def _several(self, payload: bytes, step: int, start: int) -> list[Entry]:
        """Decode an event that is not a known lone scalar. `start` is the offset after its step."""
        summary, clock = split_clock(payload[start:])
        if (tag := self._lone_tags.get(summary[:-4])) is not None:
            return [new_points(step, _float64_at(payload, 1)[0], (tag,), _float32_at(summary, -4), clock)]
        layout = self._layouts.get(len(summary))
        if layout is not None and (values := layout.decode(summary)):
            return [new_points(step, _float64_at(payload, 1)[0], layout.tags, values, clock)]
        return self._parse(payload, summary)

    def _parse(self, payload: bytes, summary: bytes) -> list[Entry]:
        """Decode an event with protobuf, and remember the layout of its `summary` if that is only scalars."""
        try:
            entries = list(self._interpret(Event.FromString(payload))) or [Stepless(is_content=False)]
        except (DecodeError, UnicodeDecodeError):
            self.unreadable += 1
            return [Stepless(is_content=False)]
        if len(entries) == 1 and isinstance(entries[0], Points) and entries[0].scalar:
            self._learn(entries[0].tags, summary)
        return entries

    def _learn(self, tags: tuple[str, ...], summary: bytes) -> None:
        if len(tags) > 1 and len(summary) in self._layouts:
            return
        layout = ScalarLayout(tags)
        if not layout.decode(summary):
            return
        if len(tags) == 1:
            self._lone_tags.keep(summary[:-4], tags[0], size_of_tags(tags))
        else:
            self._layouts.keep(len(summary), layout, 3 * size_of_tags(tags))

    def _interpret(self, event: Event) -> Iterator[Entry]:
        kind, is_ours = event.WhichOneof("what"), event.source_metadata.writer == WRITER_NAME
        if kind == "summary" and is_ours:
            return  # it is part of a rewind, and only TensorBoard needs it
        if points := list(self.points_of(event)):
            clock = _clock_of(event)
            yield from (it._replace(clock=clock) for it in points)
            if hparams := hparams_note(event):
                yield Note(event.step, event.wall_time, False, hparams)
        elif kind == "session_log":
            rewinds = event.session_log.status == SessionLog.START
            yield Note(event.step, event.wall_time, rewinds, parse_body(event.session_log.msg))
        elif kind == "file_version" and not is_ours:
            yield ForeignFile(event.wall_time)
        elif kind not in (None, "file_version", "summary"):
            yield Stepless(is_content=True)

    def points_of(self, event: Event) -> Iterator[Points]:
        """Yield an event's scalars, and then the checksums of its other values."""
        if event.session_log.msg and isinstance(note := parse_body(event.session_log.msg), EmbeddingNote):
            yield Points(
                event.step, event.wall_time, (EMBEDDING_PREFIX + note.tag,), (event.wall_time,), False
            )
        scalars: dict[str, float] = {}
        others: dict[str, float] = {}
        for value in event.summary.value:
            kind = value.WhichOneof("value")
            if kind == "simple_value":
                scalars[value.tag] = value.simple_value
            elif kind == "tensor" and (number := self._tensor_scalar(value)) is not None:
                scalars[value.tag] = number
            elif kind not in (None, "obsolete_old_style_histogram") or value.tag.startswith(HPARAMS_PREFIX):
                others[value.tag] = checksum_of(value)
        for found in (scalars, others):
            if found:
                yield Points(
                    event.step, event.wall_time, tuple(found), tuple(found.values()), found is scalars
                )

    def _tensor_scalar(self, value: Summary.Value) -> float | None:
        """Return the number in a scalar that was written as a tensor, or None if it is something else."""
        if value.metadata.plugin_data.plugin_name == "scalars":
            self._scalar_tags.add(value.tag)
        if value.tag not in self._scalar_tags or any(dim.size != 1 for dim in value.tensor.tensor_shape.dim):
            return None
        from tensorboard.util.tensor_util import make_ndarray  # slow to import, and seldom needed

        try:
            return float(make_ndarray(value.tensor).item())
        except (ArithmeticError, LookupError, TypeError, ValueError, struct.error):
            return None


def _clock_of(event: Event) -> int | None:
    fields = UnknownFieldSet(event)
    for field in (fields[place] for place in range(len(fields))):
        if field.field_number == CLOCK_FIELD and isinstance(field.data, int):
            return field.data - (field.data >> 63 << 64)  # protobuf gives it unsigned
    return None


def _joined(step: int, wall_time: float, tags: list[str], values: list[bytes]) -> Points:
    return new_points(step, wall_time, tuple(tags), struct.unpack(f"<{len(tags)}f", b"".join(values)))
