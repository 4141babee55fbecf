"""Builds TensorBoard's `Summary` messages for histograms, text and hyperparameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.struct_pb2 import ListValue
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from vissl_tb.common.bucket_counts import Histogram
from vissl_tb.common.records import Hparam
from vissl_tb.log.format.scalars import varint

_BUCKET_LIMIT_KEY, _BUCKET_KEY = b"\x32", b"\x3a"  # fields 6 and 7 of HistogramProto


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
