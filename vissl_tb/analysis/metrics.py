"""Gets a run's hyperparameters, and a tag's last or best value, from its index wherever that is exact."""

import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from vissl_tb.common.secrets import masked_value
from vissl_tb.log.format.scalars import to_float32
from vissl_tb.log.read.overview import LogOverview

Hparams = dict[str, bool | float | str]

_LIGHTNING_FILE = "hparams.yaml"
_LARGEST_YAML, _MOST_HPARAMS = 1 << 20, 10_000


def split_metric(name: str) -> tuple[str, str]:
    """Split `TAG:min` into the tag and `last`, `min` or `max`."""
    tag, _, statistic = name.rpartition(":")
    return (tag, statistic) if tag and statistic in ("last", "min", "max") else (name, "last")


def metric_value(log: Path, overview: LogOverview, name: str) -> float | None:
    """Return a tag's last surviving value, or its lowest or highest finite one, or None if it has none."""
    tag, statistic = (name, "last") if name in overview.latest else split_metric(name)
    summary = overview.summaries.get(tag)
    if tag not in overview.latest or tag in overview.non_scalar_tags:
        return None
    latest = overview.latest[tag]
    if statistic == "last" and latest is not None:
        return latest[1]
    if summary is not None and statistic == "min" and summary.is_minimum_exact:
        return to_float32(summary.minimum) if summary.has_been_finite else None
    if summary is not None and statistic == "max" and summary.is_maximum_exact:
        return to_float32(summary.maximum) if summary.has_been_finite else None
    # A rewind may have taken the point that the index knows of, so only the curve can tell.
    from vissl_tb.analysis.curves import read_columns  # NumPy is slow to import, and this is seldom needed

    column = read_columns(log, tag.__eq__).get(tag)
    if column is None:
        return None
    if statistic == "last":
        return column.values[-1]
    return (min if statistic == "min" else max)(filter(math.isfinite, column.values), default=None)


def hparams_of(log: Path, overview: LogOverview) -> Hparams:
    """Return the hyperparameters in a run's event files, or else those in the file that Lightning writes."""
    return parse_hparams(log, overview.hparams_json)


def parse_hparams(log: Path, stored: str | None) -> Hparams:
    """Turn the JSON of a `HparamsNote` into hyperparameters. With none, look for Lightning's file."""
    found = {}
    with suppress(AttributeError, RecursionError, ValueError):
        found = {key: _plain(value) for key, value in json.loads(stored or "{}").items()}
    found = found or _from_yaml(log / _LIGHTNING_FILE)
    return {key: masked_value(key, value) for key, value in found.items()}


def _from_yaml(path: Path) -> Hparams:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_YAML:
        return {}
    import yaml  # slow to import, and seldom needed

    class Loader(yaml.SafeLoader):
        """Reads Python's objects as the names of their types, and so runs no code."""

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda _, name, node: name.rpartition(":")[2])
    with suppress(OSError, RecursionError, ValueError, yaml.YAMLError):
        if isinstance(tree := yaml.load(path.read_bytes(), Loader), Mapping):
            return dict(islice(_leaves(tree, ""), _MOST_HPARAMS))
    return {}


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, bool | float | str]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", _plain(value)


def _plain(value: Any) -> bool | float | str:
    """Return a whole number as an int, since TensorBoard stores a batch size of 32 as 32.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return value if isinstance(value, bool | int | float | str) else reprlib.repr(value)
