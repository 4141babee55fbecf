"""Decodes each record into an entry: some points, a note, the start of another writer's file, or the rest.

It also builds the events that mark a file's start and a rewind.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog, SourceMetadata
from tensorboard.compat.proto.summary_pb2 import Summary

from vissl_tb.common.cache import Cache, size_of_tags
from vissl_tb.log.format.framing import Split, frame, split
from vissl_tb.log.format.notes import WRITER_NAME, HparamsNote, Note, format_body, parse_body
from vissl_tb.log.format.scalars import STEP_OFFSET, ScalarLayout, read_step

HPARAMS_PREFIX = "_hparams_/"
HPARAMS_TAG = f"{HPARAMS_PREFIX}session_start_info"
ALERTS_TAG = "Job/alerts"
TIMED_PREFIXES = ("Job/", "System/")  # our tags that are written by the clock, at the main axis's latest step
_LAST_STEP = (1 << 63) - 1


class Points(NamedTuple):
    """The values of some tags at one step.

    If `scalar` is false, they are checksums of images, texts and such.
    """

    step: int
    wall_time: float
    tags: tuple[str, ...]
    values: Sequence[float]
    scalar: bool = True


class Column(NamedTuple):
    """Some points of one tag."""

    steps: Sequence[int]
    values: Sequence[float]
    wall_times: Sequence[float]


class ScalarColumns(NamedTuple):
    """The points of many scalar events in a row, with the first one's time. `BulkDecoder` gives these."""

    wall_time: float
    by_tag: dict[str, Column]


class ForeignFile(NamedTuple):
    """The first record of a file that another writer began, such as torch's."""

    wall_time: float


class Stepless(NamedTuple):
    """A record with no points.

    It `is_content` if it is a graph or the like, and not a version or placeholder.
    """

    is_content: bool


Entry = Points | ScalarColumns | Note | ForeignFile | Stepless

_new_tuple = tuple.__new__  # a NamedTuple's own constructor is written in Python
_float32_at = struct.Struct("<f").unpack_from
_float64_at = struct.Struct("<d").unpack_from


def new_points(step: int, wall_time: float, tags: tuple[str, ...], values: Sequence[float]) -> Points:
    """Make `Points` of scalars. This is for hot loops: it takes half the time of the constructor."""
    return _new_tuple(Points, (step, wall_time, tags, values, True))


def version_event(wall_time: float, version: int = 2) -> Event:
    """Make the event that every event file begins with."""
    writer = SourceMetadata(writer=WRITER_NAME)
    return Event(wall_time=wall_time, file_version=f"brain.Event:{version}", source_metadata=writer)


def framed(event: Event) -> bytes:
    """Return an event as the bytes of a whole record."""
    return frame(event.SerializeToString())


def note_event(note: Note) -> Event:
    status = SessionLog.START if note.rewinds else SessionLog.STATUS_UNSPECIFIED
    message = "" if note.body is None else format_body(note.body)
    return Event(wall_time=note.wall_time, step=note.step, session_log=SessionLog(status=status, msg=message))


def placeholder_event(step: int, wall_time: float, tags: Sequence[str]) -> Event:
    """Make an event that rewinds `tags` in TensorBoard's Rust server, which ignores notes.

    That server drops a tag's tail when the tag is written again, and then discards this value as unreadable.
    The Python readers never show it. The server also fixes a tag's type by its first record, so a
    placeholder for a tag with no earlier record would hide that tag for good.
    """
    values = [Summary.Value(tag=tag, obsolete_old_style_histogram=b"x") for tag in tags]
    return Event(wall_time=wall_time, step=step, summary=Summary(value=values))


def tag_rewind_events(by_tag: Mapping[str, int], wall_time: float) -> list[Event]:
    """Make the events that rewind each tag to its own step in all of TensorBoard's readers.

    While the last version that they saw is 1, the Python readers take a falling step for a rewind of that
    event's tags alone. So each placeholder follows an empty summary at a higher step.
    """
    tags_by_step: dict[int, list[str]] = {}
    for tag, step in by_tag.items():
        tags_by_step.setdefault(step, []).append(tag)
    events = [version_event(wall_time, version=1)]
    for step, tags in tags_by_step.items():
        events.append(Event(wall_time=wall_time, step=min(step + 1, _LAST_STEP), summary=Summary()))
        events.append(placeholder_event(step, wall_time, tags))
    return [*events, version_event(wall_time)] if by_tag else []


def checksum_of(value: Summary.Value) -> float:
    """Return a number that stands for a value which is not a scalar, to tell repeats of it."""
    return float(crc32c(value.SerializeToString(deterministic=True)))


def hparams_note(event: Event) -> HparamsNote | None:
    """Return the hyperparameters that an event holds, or None."""
    value = next((value for value in event.summary.value if value.tag == HPARAMS_TAG), None)
    if value is None:
        return None
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # seldom needed

    given = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
    kinds = {name: it.WhichOneof("kind") for name, it in given.items()}
    plain = [name for name, kind in kinds.items() if kind in ("bool_value", "number_value", "string_value")]
    return HparamsNote(json.dumps({name: getattr(given[name], kinds[name]) for name in sorted(plain)}))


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
        layout = self._layouts.get(len(payload) - start)
        if layout is not None and (values := layout.decode(payload[start:])):
            return [new_points(step, _float64_at(payload, 1)[0], layout.tags, values)]
        return self._parse(payload, start)

    def _parse(self, payload: bytes, start: int) -> list[Entry]:
        """Decode an event with protobuf, and remember its layout if it holds only scalars."""
        try:
            entries = list(self._interpret(Event.FromString(payload))) or [Stepless(is_content=False)]
        except (DecodeError, UnicodeDecodeError):
            self.unreadable += 1
            return [Stepless(is_content=False)]
        if len(entries) == 1 and isinstance(entries[0], Points) and entries[0].scalar:
            self._learn(entries[0].tags, payload[start:])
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
        kind = event.WhichOneof("what")
        if kind == "summary":
            yield from self.points_of(event)
            if hparams := hparams_note(event):
                yield Note(event.step, event.wall_time, False, hparams)
        elif kind == "session_log":
            rewinds = event.session_log.status == SessionLog.START
            yield Note(event.step, event.wall_time, rewinds, parse_body(event.session_log.msg))
        elif kind == "file_version" and event.source_metadata.writer != WRITER_NAME:
            yield ForeignFile(event.wall_time)
        elif kind not in (None, "file_version"):
            yield Stepless(is_content=True)

    def points_of(self, event: Event) -> Iterator[Points]:
        """Yield an event's scalars, and then the checksums of its other values."""
        scalars: dict[str, float] = {}
        others: dict[str, float] = {}
        for value in event.summary.value:
            kind = value.WhichOneof("value")
            if kind == "simple_value":
                scalars[value.tag] = value.simple_value
            elif kind == "tensor" and (number := self._tensor_scalar(value)) is not None:
                scalars[value.tag] = number
            elif kind not in (None, "obsolete_old_style_histogram"):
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


def _joined(step: int, wall_time: float, tags: list[str], values: list[bytes]) -> Points:
    return new_points(step, wall_time, tuple(tags), struct.unpack(f"<{len(tags)}f", b"".join(values)))
