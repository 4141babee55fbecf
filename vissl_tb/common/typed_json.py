"""Typed records to JSON and back, with every field checked on the way back."""

import dataclasses
from collections.abc import Callable
from functools import cache
from inspect import get_annotations
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

_T = TypeVar("_T")
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def as_json(record: Any) -> Any:
    """For the `default` of `json.dumps`. A dataclass is an object, and a NamedTuple is a list."""
    return {name: getattr(record, name) for name in _names_of(type(record))}  # type: ignore[arg-type]


@cache
def _names_of(kind: Any) -> dict[str, str]:
    """A field's name in JSON has no leading underscore, and is read through the property of that name."""
    return {field.name.lstrip("_"): field.name for field in dataclasses.fields(kind)}


def restored(saved: Any, kind: type[_T]) -> _T | None:
    """None if it has another shape. Fields that it lacks get their defaults; unknown ones are ignored."""
    try:
        return _reader(kind)(saved)  # type: ignore[arg-type, no-any-return]
    except _WRONG_SHAPE:
        return None


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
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
        own = _names_of(kind)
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
