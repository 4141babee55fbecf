"""Builds TensorBoard's protobuf messages: a file's start, notes, rewinds, histograms, text and hparams."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.struct_pb2 import ListValue
from google_crc32c import value as crc32c
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog, SourceMetadata
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from vissl_tb.common.bucket_counts import Histogram
from vissl_tb.common.records import Hparam
from vissl_tb.log.format.entries import HPARAMS_TAG, Points
from vissl_tb.log.format.framing import frame
from vissl_tb.log.format.notes import WRITER_NAME, ArgsNote, HparamsNote, Note, format_body
from vissl_tb.log.format.scalars import varint

_LAST_STEP = (1 << 63) - 1
_LONGEST_ARGS = 1 << 16
_OURS = SourceMetadata(writer=WRITER_NAME)
_BUCKET_LIMIT_KEY, _BUCKET_KEY = b"\x32", b"\x3a"  # fields 6 and 7 of HistogramProto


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
            Event(wall_time=wall_time, step=min(event.step + 1, _LAST_STEP), summary=Summary()),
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
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # seldom needed

    given = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info.hparams
    kinds = {name: it.WhichOneof("kind") for name, it in given.items()}
    plain = [name for name, kind in kinds.items() if kind in ("bool_value", "number_value", "string_value")]
    return HparamsNote(json.dumps({name: getattr(given[name], kinds[name]) for name in sorted(plain)}))


def histogram_summary(tag: str, histogram: Histogram) -> Summary:
    low, high, total, squares = histogram.moments
    summary = Summary()
    proto = summary.value.add(tag=tag).histo
    proto.min, proto.max, proto.sum, proto.sum_squares = low, high, total, squares
    proto.num = histogram.counts.sum()
    # As packed fields, since protobuf takes ten times as long to copy numbers one by one.
    for key, numbers in ((_BUCKET_LIMIT_KEY, histogram.limits), (_BUCKET_KEY, histogram.counts)):
        proto.MergeFromString(key + varint(8 * len(numbers)) + numbers.astype("<f8").tobytes())
    return summary


def text_summary(tag: str, text: str) -> Summary:
    plugin = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    tensor = TensorProto(dtype=types_pb2.DT_STRING, string_val=[text.encode()])
    return Summary(value=[Summary.Value(tag=tag, metadata=plugin, tensor=tensor)])


def hparams_summaries(
    hparams: Mapping[str, Hparam], metrics: Sequence[str], domains: Mapping[str, Sequence[Hparam]]
) -> list[Summary]:
    """Build the summaries that the HParams tab reads.

    They hold no time and no random name, so equal hyperparameters give equal bytes.
    """
    session = plugin_data_pb2.SessionStartInfo()
    experiment = api_pb2.Experiment()
    for name, value in sorted(hparams.items()):
        if isinstance(value, bool):
            session.hparams[name].bool_value, kind = value, api_pb2.DATA_TYPE_BOOL
        elif isinstance(value, str):
            session.hparams[name].string_value, kind = value, api_pb2.DATA_TYPE_STRING
        else:
            session.hparams[name].number_value, kind = value, api_pb2.DATA_TYPE_FLOAT64
        info = experiment.hparam_infos.add(name=name, type=kind)
        if name in domains:
            domain = ListValue()
            domain.extend(domains[name])
            info.domain_discrete.CopyFrom(domain)
    for tag in metrics:
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag))
    summaries = [_hparams_summary(metadata.SESSION_START_INFO_TAG, session_start_info=session)]
    if metrics:  # with no experiment, TensorBoard offers every scalar tag as a metric
        summaries.append(_hparams_summary(metadata.EXPERIMENT_TAG, experiment=experiment))
    return summaries


def _hparams_summary(tag: str, **content: Any) -> Summary:
    data = plugin_data_pb2.HParamsPluginData(version=metadata.PLUGIN_DATA_VERSION, **content)
    plugin = SummaryMetadata.PluginData(
        plugin_name=metadata.PLUGIN_NAME, content=data.SerializeToString(deterministic=True)
    )
    value = Summary.Value(tag=tag, metadata=SummaryMetadata(plugin_data=plugin), tensor=metadata.NULL_TENSOR)
    return Summary(value=[value])
