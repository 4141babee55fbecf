"""Converts dataclasses and NamedTuples to JSON and back, and checks each field's type on the way back.

A dataclass is stored as an object with its fields' names as keys, and a NamedTuple as a list. So these
names and positions are part of the format on disk. To rename a field, keep its key with `stored_as`.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from inspect import get_annotations
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

_T = TypeVar("_T")
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def stored_as(key: str, **options: Any) -> Any:
    """Declare a dataclass field whose JSON key is not its name. `options` go to `dataclasses.field`."""
    return dataclasses.field(metadata={"key": key}, **options)


def to_json(instance: Any) -> Any:
    """Return a dataclass's fields as a dict. Pass this as `default` to `json.dumps` for nested ones."""
    names = _field_names(type(instance))  # type: ignore[arg-type]
    # A private field is read through its property, which may first bring it up to date.
    return {key: getattr(instance, name.lstrip("_")) for key, name in names.items()}


@cache
def _field_names(kind: Any) -> dict[str, str]:
    """Map each JSON key of a dataclass to the name of its field."""
    return {field.metadata.get("key", field.name): field.name for field in dataclasses.fields(kind)}


def from_json(saved: Any, kind: type[_T]) -> _T | None:
    """Build a `kind` from parsed JSON, or return None if the JSON does not fit its types.

    Missing fields get their defaults and unknown ones are ignored, so releases can read each other's files.
    """
    try:
        return _reader(kind)(saved)  # type: ignore[arg-type, no-any-return]
    except _WRONG_SHAPE:
        return None


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return a function that turns parsed JSON into this type, and raises if it does not fit."""
    origin = get_origin(kind)
    parts = [_reader(argument) for argument in get_args(kind)]
    if origin is UnionType:  # always `X | None`
        return lambda saved: None if saved is None else parts[0](saved)
    if origin is list:
        return lambda saved: [parts[0](item) for item in _checked(saved, list)]
    if origin is dict:
        return lambda saved: {key: parts[1](item) for key, item in saved.items()}
    if origin is tuple:
        return lambda saved: tuple([read(item) for read, item in zip(parts, saved, strict=True)])
    hints = [get_annotations(base) for base in reversed(kind.__mro__)]
    fields = {name: _reader(hint) for own in hints for name, hint in own.items()}
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        own = _field_names(kind)
        return lambda saved: kind(
            **{own[key]: fields[own[key]](it) for key, it in saved.items() if key in own}
        )
    if fields:
        return lambda saved: kind(*[read(it) for read, it in zip(fields.values(), saved, strict=False)])
    return lambda saved: _checked(saved, kind)


def _checked(saved: Any, kind: type) -> Any:
    if kind is float and type(saved) is int:
        return float(saved)
    if type(saved) is not kind or (type(saved) is int and abs(saved) > 1 << 64):
        raise TypeError(kind)
    return saved
