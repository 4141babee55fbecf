"""Builds the protobuf events that mark a file's start, a note and a rewind, and reads hyperparameters."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog, SourceMetadata
from tensorboard.compat.proto.summary_pb2 import Summary

from vissl_tb.common.records import INT64_LIMIT, Hparam
from vissl_tb.common.secrets import masked_values
from vissl_tb.log.format.entries import HPARAMS_TAG, Points
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import WRITER_NAME, ArgsNote, HparamsNote, Note, format_body

_LONGEST_ARGS = 1 << 16
_PLAIN_KINDS = ("bool_value", "number_value", "string_value")
_OURS = SourceMetadata(writer=WRITER_NAME)


def version_event(wall_time: float, version: int = 2) -> Event:
    """Make the event that every event file begins with."""
    return Event(wall_time=wall_time, file_version=f"brain.Event:{version}", source_metadata=_OURS)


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
    return Event(wall_time=wall_time, step=step, summary=Summary(value=values), source_metadata=_OURS)


def repeated_point_event(tag: str, point: Points) -> Event:
    """Make an event that rewinds a scalar tag by giving its last kept point again.

    Unlike a placeholder, it does not mislead a script that walks the records.
    """
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=point.values[point.tags.index(tag)])])
    return Event(wall_time=point.wall_time, step=point.step, summary=summary, source_metadata=_OURS)


def rewinding_own_tags(events: Sequence[Event], wall_time: float) -> list[Event]:
    """Wrap some events so that each rewinds its own tags in TensorBoard's Python readers too.

    While the last version that they saw is 1, those take a falling step for a rewind of that event's tags
    alone. So each event follows an empty summary at a higher step.
    """
    wrapped = [version_event(wall_time, version=1)]
    for event in events:
        wrapped += [
            Event(wall_time=wall_time, step=min(event.step + 1, INT64_LIMIT - 1), summary=Summary()),
            event,
        ]
    return [*wrapped, version_event(wall_time)] if events else []


def checksum_of(value: Summary.Value) -> float:
    """Return a number that stands for a value which is not a scalar, to tell repeats of it."""
    return float(crc32c(value.SerializeToString(deterministic=True)))


def hparams_note(event: Event) -> HparamsNote | ArgsNote | None:
    """Return the hyperparameters that an event holds, or None."""
    for text in (it.tensor.string_val[:1] for it in event.summary.value if it.tag == "args/text_summary"):
        return ArgsNote(b"".join(text)[:_LONGEST_ARGS].decode(errors="replace"))
    value = next((value for value in event.summary.value if value.tag == HPARAMS_TAG), None)
    if value is None:
        return None
    return HparamsNote(json.dumps(_plain_hparams(_plugin_data(value)), sort_keys=True))


def mask_hparams(event: Event) -> None:
    """Mask the secrets among the hyperparameters of an event that another library has built."""
    for value in (it for it in event.summary.value if it.tag == HPARAMS_TAG):
        with suppress(DecodeError):  # then it is some other data under that tag
            data = _plugin_data(value)
            given = _plain_hparams(data)
            for name, shown in masked_values(given).items():
                if shown is not given[name] and shown != given[name]:
                    data.session_start_info.hparams[name].string_value = shown
            value.metadata.plugin_data.content = data.SerializeToString(deterministic=True)


def _plugin_data(value: Summary.Value) -> Any:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # seldom needed

    return HParamsPluginData.FromString(value.metadata.plugin_data.content)


def _plain_hparams(data: Any) -> dict[str, Hparam]:
    given = data.session_start_info.hparams
    kinds = {name: it.WhichOneof("kind") for name, it in given.items()}
    return {name: getattr(given[name], kind) for name, kind in kinds.items() if kind in _PLAIN_KINDS}
