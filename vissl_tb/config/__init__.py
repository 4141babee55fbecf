"""Loads a config: the defaults, then `_BASE_` files, then the file itself, and then overrides."""

import copy
import os
import re
from collections.abc import Iterable
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from fvcore.common.config import BASE_KEY, CfgNode

from vissl_tb.common.text import nearest
from vissl_tb.config.options import KeyPath
from vissl_tb.config.parsing import Document, read_text
from vissl_tb.config.schema import (
    INTERPOLATED,
    KEYS,
    ROOT,
    SBATCH_OPTIONS,
    ConfigError,
    checked_values,
    dotted,
    filled_in,
    key_paths,
    unrooted,
    warn_if_never_turned_on,
)

__all__ = ["ConfigError", "load_config"]

_MOST_FILES = 64


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> CfgNode:
    """Read a YAML config, and check the keys that this library knows. Other keys pass through.

    Args:
        path: The file. Its `_BASE_` key may name other files to start from.
        overrides: Changes to apply afterwards, each as `KEY=VALUE`, such as `SLURM.PARTITION=gpu`.

    Returns:
        The config as an fvcore `CfgNode`, with all of our defaults filled in.

    Raises:
        ConfigError: If the file cannot be read, or a key is misspelt or has a bad value.
    """
    tree = read_config(path, overrides)
    values = {at: filled_in(reduce(getitem, at, tree), tree, at) for at in INTERPOLATED}
    _merge(tree, _nested(values))
    return CfgNode(tree)


def read_config(path: str | os.PathLike[str], overrides: Iterable[str]) -> dict[Any, Any]:
    """Return a config as plain values, with each `${KEY}` as it was written."""
    tree = _nested({key_path: copy.deepcopy(key.default) for key_path, key in KEYS.items()})
    given = _load(Path(path), [], [])
    _merge(tree, copy.deepcopy(given))
    for override in [overrides] if isinstance(overrides, str) else overrides:
        change = _override(override, tree, str(path))
        _merge(tree, change)
        _merge(given, copy.deepcopy(change))
    warn_if_never_turned_on(given, str(path))
    return tree


def _load(path: Path, chain: list[str], loaded: list[Path]) -> dict[Any, Any]:
    """Load a file on top of its bases. `chain` has the files that led here, and `loaded` all so far."""
    loaded.append(path)
    if len(loaded) > _MOST_FILES:
        raise ConfigError(f"{loaded[0]}: {BASE_KEY} leads to more than {_MOST_FILES} files")
    document = Document(read_text(path), str(path))
    chain = [*chain, os.path.realpath(path)]
    own = {} if document.value is None else document.value
    if not isinstance(own, dict):
        raise ConfigError(f"{path}: must hold `KEY: value` lines, not a {type(own).__name__}")
    own = dict(unrooted(own))
    bases = own.pop(BASE_KEY, None) or []
    where = document.where((BASE_KEY,))
    tree: dict[Any, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str) or not base.isprintable():
            raise ConfigError(f"{where}: {BASE_KEY} must be a file name, or a list of them")
        base_path = path.parent / os.path.expanduser(base)
        if os.path.realpath(base_path) in chain:
            raise ConfigError(f"{where}: {BASE_KEY} makes a cycle through {base_path}")
        if not os.path.exists(base_path):
            raise ConfigError(f"{where}: {BASE_KEY} names {base_path}, which does not exist")
        _merge(tree, _load(base_path, chain, loaded))
    _merge(tree, _checked(own, document))
    return tree


def _override(override: str, tree: dict[Any, Any], file: str) -> dict[Any, Any]:
    """Parse one `KEY=VALUE` into a tree that has only that key."""
    origin = f"{file}: override {override!r}"
    name, equals, source = override.partition("=")
    if not equals:
        raise ConfigError(f"{origin}: must have the form KEY=VALUE")
    known = {dotted(path): path for path in key_paths(tree)}
    name = name.strip() if name.strip() in known else name.strip().removeprefix(f"{ROOT}.")
    path = known.get(name, tuple(name.split(".")))
    if name not in known and path[:-1] != SBATCH_OPTIONS:
        by_last_name = {str(path[-1]): full for full, path in known.items()}
        right = by_last_name.get(path[-1].upper()) or nearest(name, known)
        raise ConfigError(f"{origin}: no such key; did you mean {right}?")
    # The shell has done the quoting, so that `COMMENT=run #2: lr` is text and not YAML.
    is_text = path in KEYS and isinstance(KEYS[path].default, str)
    if name in known and isinstance(reduce(getitem, path, tree), str) and re.search(r":\s|\s#", source):
        is_text = path in KEYS or not source.startswith(("{", "["))
    is_text = is_text and not source.startswith(("'", '"'))
    document = Document("" if is_text else source, origin, path)
    return _checked(_nested({path: source if is_text else document.value}), document)


def _checked(tree: dict[Any, Any], document: Document) -> dict[Any, Any]:
    _merge(tree, _nested(checked_values(tree, KEYS, document.where)))
    return tree


def _nested(values: dict[KeyPath, Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for path, value in values.items():
        section = tree
        for name in path[:-1]:
            section = section.setdefault(name, {})
        section[path[-1]] = value
    return tree


def _merge(tree: dict[Any, Any], changes: dict[Any, Any]) -> None:
    for key, value in changes.items():
        if isinstance(tree.get(key), dict) and (value is None or isinstance(value, dict)):
            _merge(tree[key], value or {})  # an empty section changes nothing
        else:
            tree[key] = value
