"""Finds a run's hyperparameters in its events, Lightning's file, Hugging Face's text or its path."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from vissl_tb.common.reporting import logger
from vissl_tb.common.secrets import masked_value
from vissl_tb.log.read.overview import LogOverview

Hparams = dict[str, bool | float | str]

_LIGHTNING_FILE = "hparams.yaml"
_LARGEST_YAML, _MOST_HPARAMS = 1 << 20, 10_000
_SETTINGS = re.compile(r"[\w.]+=[^,=]*(,[\w.]+=[^,=]*)*")


def hparams_of(log: Path, overview: LogOverview) -> Hparams:
    found = (
        _from_json(overview.hparams_json)
        or _from_yaml(log / _LIGHTNING_FILE)
        or _from_json(overview.args_json)
    )
    return {key: masked_value(key, value) for key, value in found.items()}


def parse_hparams(stored: str | None) -> Hparams:
    """Turn the JSON of a `HparamsNote` into hyperparameters."""
    return {key: masked_value(key, value) for key, value in _from_json(stored).items()}


def hparams_in_path(folder: Path) -> Hparams:
    """Return those that folders such as `lr=0.1,seed=0` state."""
    parts = [part for part in folder.parts if _SETTINGS.fullmatch(part)]
    pairs = [setting.split("=") for part in parts for setting in part.split(",")]
    return {key: masked_value(key, parse_value(text)) for key, text in pairs}


def parse_value(text: str) -> bool | float | str:
    """Read a value as a person has typed it."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError):
        return _plain(float(text)) if re.search(r"\d", text) else text  # `nan` and `inf` are words
    return text


def _from_json(stored: str | None) -> Hparams:
    with suppress(AttributeError, RecursionError, ValueError):
        return {key: _plain(value) for key, value in json.loads(stored or "{}").items()}
    return {}


def _from_yaml(path: Path) -> Hparams:
    if path.is_symlink() or not path.is_file():
        return {}
    import yaml  # slow to import, and seldom needed

    class Loader(yaml.SafeLoader):
        """Reads Python's objects as the names of their types, and so runs no code."""

    def as_list(loader: Loader, node: Any) -> Any:
        return loader.construct_sequence(node)

    Loader.add_constructor("tag:yaml.org,2002:python/tuple", as_list)
    Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda _, name, node: name.rpartition(":")[2])
    nodes: list[tuple[str, Any]] = []
    with suppress(OSError, RecursionError, ValueError, yaml.YAMLError):
        is_small = path.stat().st_size <= _LARGEST_YAML
        if is_small and isinstance(tree := yaml.load(path.read_bytes(), Loader), Mapping):
            nodes = list(islice(_nodes(tree, ""), _MOST_HPARAMS + 1))
        if is_small and len(nodes) <= _MOST_HPARAMS:
            return {name: _plain(value) for name, value in nodes if not isinstance(value, Mapping)}
    logger.warning("vissl_tb: skipping %s, which is too large or is no plain YAML", path)
    return {}


def _nodes(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the sections too, since aliases can make countless ones with no leaf."""
    for key, value in tree.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _nodes(value, f"{prefix}{key}/")


_repr = reprlib.Repr()
_repr.maxlist = _repr.maxdict = 32
_repr.maxlevel = 2


def _plain(value: Any) -> bool | float | str:
    """Return a whole number as an int, since TensorBoard stores a batch size of 32 as 32.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return int(value)
    return value if isinstance(value, bool | int | float | str) else _repr.repr(value)
