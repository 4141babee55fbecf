"""Defines a config key, and the parsers for the kinds of value that one can take."""

import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

KeyPath = tuple[Any, ...]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # a `Path` keeps one slash of the two
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Key(NamedTuple):
    """A key's default and its parser.

    `parse` takes a value, or the text that was typed for it. Its `ValueError` completes the words "must be".
    """

    default: Any
    parse: Callable[[Any], Any]


def flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _FLAGS:
        return _FLAGS[value.strip().lower()]
    raise ValueError("true or false")


def _finite(value: Any) -> float:
    """Return a finite number as a float. Anything else gives NaN, which fails every comparison."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, Real | str) and not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    return math.nan


def number(least: float, most: float = 1e9) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        if not least <= (found := _finite(value)) <= most:
            raise ValueError(f"a number from {least:g} to {most:g}")
        return int(found) if found.is_integer() else found

    return parse


def whole(least: int, most: int | None = None) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        found = _finite(value)
        if not (found.is_integer() and least <= found <= (most or 1 << 53)):
            raise ValueError(f"a whole number from {least} " + (f"to {most}" if most else "up"))
        return int(found)

    return parse


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or (isinstance(value, int) and not isinstance(value, bool)):
        return "" if value is None else str(value)
    if not isinstance(value, str) or re.search(r"[\x00\n\r]", value):
        raise ValueError("one line of text")
    return value


def name(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("text that is not empty")
    return text(value)


def choices(*allowed: str) -> Callable[[Any], list[str]]:
    """Make a parser for a list of some of these words. It also takes them as text, with commas between."""

    def parse(value: Any) -> list[str]:
        words = re.findall(r"[^\s,\[\]'\"]+", value) if isinstance(value, str) else value or []
        if not isinstance(words, Sequence) or not all(str(word).lower() in allowed for word in words):
            raise ValueError(f"a list from {', '.join(allowed)}")
        return list(dict.fromkeys(word.lower() for word in words))

    return parse


def folder(value: Any) -> str:
    if _URL.match(name(value)):
        raise ValueError("a folder on a mounted file system, not a URL")
    return name(value)


def refuse_url(argument: str, path: str | os.PathLike[str]) -> None:
    if _URL.match(os.fspath(path)):
        raise ValueError(f"{argument} must be on a mounted file system, not a URL; it is {path!r}")


def folder_or_default(value: Any) -> str:
    return folder(value or ".")


def or_auto(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse_or_auto(value: Any) -> Any:
        try:
            return value if value == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"auto or {error}") from None

    return parse_or_auto
