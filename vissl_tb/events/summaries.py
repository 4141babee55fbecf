"""Building the `Summary` messages that are not scalars."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from google.protobuf.struct_pb2 import ListValue
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

Hparam = bool | float | str


class Histogram(Protocol):
    """Bucket `i` holds `counts[i]` values up to `limits[i]`. `moments` is min, max, sum, sum of squares."""

    @property
    def limits(self) -> Sequence[float]: ...
    @property
    def counts(self) -> Sequence[float]: ...
    @property
    def moments(self) -> Sequence[float]: ...
    @property
    def non_finite(self) -> int: ...


def histogram_summary(tag: str, histogram: Histogram) -> Summary:
    low, high, total, squares = histogram.moments
    proto = HistogramProto(
        min=low,
        max=high,
        num=sum(histogram.counts),
        sum=total,
        sum_squares=squares,
        bucket_limit=histogram.limits,
        bucket=histogram.counts,
    )
    return Summary(value=[Summary.Value(tag=tag, histo=proto)])


def text_summary(tag: str, text: str) -> Summary:
    plugin = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    tensor = TensorProto(dtype=types_pb2.DT_STRING, string_val=[text.encode()])
    return Summary(value=[Summary.Value(tag=tag, metadata=plugin, tensor=tensor)])


def hparams_summaries(
    hparams: Mapping[str, Hparam], metrics: Sequence[str], domains: Mapping[str, Sequence[Hparam]]
) -> list[Summary]:
    """They hold no time and no random name, so equal hyperparameters give equal bytes."""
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
