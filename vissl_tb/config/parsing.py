"""Reads YAML as people type it into plain values.

PyYAML alone reads the job id `0123` as 83, the time limit `1:30:00` as 5400 and `1e-3` as text. So
our keys get the text that was typed, for the schema to parse, and other keys get YAML 1.2's floats.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from vissl_tb.config.options import KeyPath
from vissl_tb.config.schema import CLOSED_SECTIONS, DEEPEST, KEYS, ROOT, SBATCH_OPTIONS, ConfigError, dotted

_LARGEST_FILE = 1 << 20
_MOST_VALUES = 200_000
_TAG = "tag:yaml.org,2002:"
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_NO_BREAK_SPACE = re.compile(r"^ *([A-Za-z_]\w*:)?\xa0", re.MULTILINE)


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{path}: larger than 1 MB, so it is no config")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text; save it as UTF-8") from None


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level > DEEPEST:  # the scanner takes quadratic time over these
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)


class Document:
    """The parsed `value` of one file, or with `at` of one override. It remembers each key's line."""

    def __init__(self, source: str, origin: str, at: KeyPath = ()) -> None:
        self._origin = origin
        self._numbered = not at
        self._lines: dict[KeyPath, int] = {}
        self._budget = _MOST_VALUES
        if pasted := _NO_BREAK_SPACE.search(source):  # YAML would take it for part of a key
            raise self._error(source.count("\n", 0, pasted.end()), "a no-break space; type a plain one")
        try:
            self._loader = _Loader(source)
            node = self._loader.get_single_node()
            self.value = None if node is None else self._build(node, at)
        except RecursionError:
            raise ConfigError(f"{origin}: nests too deeply, or refers to itself") from None
        except yaml.MarkedYAMLError as error:
            problem = " ".join(filter(None, [error.problem, error.context and f"({error.context})"]))
            problem = "a tab, where YAML takes only spaces" if "'\\t'" in problem else problem
            raise self._error(error.problem_mark.line if error.problem_mark else 0, problem) from None
        except yaml.reader.ReaderError as error:
            line = source.count("\n", 0, error.position)
            raise self._error(line, f"the character {chr(error.character)!r} is not allowed") from None

    def where(self, path: KeyPath) -> str:
        """Return a key's file and line, for a message."""
        return self._at(self._lines[path]) if path in self._lines else self._origin

    def _at(self, line: int) -> str:
        return f"{self._origin}:{line + 1}" if self._numbered else self._origin

    def _error(self, line: int, problem: str) -> ConfigError:
        return ConfigError(f"{self._at(line)}: {problem}")

    def _build(self, node: yaml.Node, path: KeyPath) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise ConfigError(f"{self._origin}: expands to more than {_MOST_VALUES} values")
        if len(path) > DEEPEST:
            raise RecursionError
        if not node.tag.startswith(_TAG) or node.tag.startswith((f"{_TAG}python", f"{_TAG}binary")):
            raise self._error(node.start_mark.line, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*path, index)) for index, item in enumerate(node.value)]
        return self._scalar(node, _without_root(path))

    def _mapping(self, node: yaml.MappingNode, parent: KeyPath) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line
            if key_node.tag == f"{_TAG}merge":
                sources = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                if not all(isinstance(source, yaml.MappingNode) for source in sources):
                    raise self._error(line, "`<<` takes a section, or a list of them")
                for source in sources:
                    merged = {**self._build(source, parent), **merged}
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(line, "a key must be a name")
            key = self._scalar(key_node, ())
            path = _without_root((*parent, key))
            if key in own and _hides_ours(path, own[key]):
                raise self._error(line, f"{dotted(path)} is repeated")
            self._lines[path] = line
            own[key] = self._build(value_node, (*parent, key))
        return {**merged, **own}

    def _scalar(self, node: Any, path: KeyPath) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind == "null":
            return None
        if path in KEYS or (path[:-1] == SBATCH_OPTIONS and kind != "bool"):
            return node.value
        if kind == "str" and node.style is None and _FLOAT.fullmatch(node.value):
            return float(node.value)
        if kind not in ("bool", "int", "float") or ":" in node.value:
            return node.value
        try:
            return self._loader.construct_object(node)
        except (LookupError, ValueError):
            raise self._error(node.start_mark.line, f"{node.value[:40]!r} is no valid {kind}") from None


def _without_root(path: KeyPath) -> KeyPath:
    return path[1:] if path[:1] == (ROOT,) and path[1:] and str(path[1]).isupper() else path


def _hides_ours(path: KeyPath, earlier: Any) -> bool:
    """Return whether repeating this key would silently drop a setting from one of our own sections."""
    if any(path[: len(section)] == section for section in CLOSED_SECTIONS):
        return True
    children = earlier.items() if isinstance(earlier, dict) else ()
    return any(_hides_ours(_without_root((*path, key)), child) for key, child in children)
