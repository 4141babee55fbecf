"""Declares the hook's options, and the parsers for the kinds of value that a key can take.

One line here makes the argument, the config key, the default and the check.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from typing import Any, NamedTuple, TypeVar

from vissl_tb.common.text import nearest

KeyPath = tuple[Any, ...]
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # a `Path` keeps one slash of the two
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
TENSORBOARD_SETUP = ("HOOKS", "TENSORBOARD_SETUP")
_SAME = object()
_F = TypeVar("_F", bound=Callable[..., Any])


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


def _option(default: Any, parse: Callable[[Any], Any], *, at: KeyPath = (), in_config: Any = _SAME) -> Any:
    """Declare an option. Its config key is `at`, or else its name in upper case under `TENSORBOARD_SETUP`.

    `in_config` is the key's default, if that differs. Where the option's default is None, it stands for None.
    """
    key = Key(default if in_config is _SAME else in_config, parse)
    return field(default=default, metadata={"key": key, "at": at})


@dataclass(kw_only=True)
class Options:
    """The checked options of a hook. The docstring of `TensorboardHook` explains each."""

    checkpoint_dir: str = _option(".", folder, at=("CHECKPOINT", "DIR"))
    enabled: bool = _option(True, flag, at=(*TENSORBOARD_SETUP, "USE_TENSORBOARD"), in_config=False)
    log_frequency: int = _option(10, whole(1), at=("LOG_FREQUENCY",))
    log_params: bool = _option(True, flag)
    log_params_gradients: bool = _option(True, flag)
    log_params_every_n_iters: int = _option(310, whole(-1))
    log_norms_every_n_iters: int = _option(0, whole(0))
    aggregate: Sequence[str] = _option((), choices("mean", "min", "max"), in_config=[])
    log_totals: bool = _option(False, flag)
    peak_tflops: float | None = _option(None, or_auto(number(1e-9)), in_config="auto")
    log_system_every_sec: float = _option(60, number(0))
    stall_after_sec: float | None = _option(None, or_auto(number(0)), in_config="auto")
    activations_every_n_iters: int = _option(0, whole(0), at=("MONITORING", "MONITOR_ACTIVATION_STATISTICS"))
    flush_every_n_min: float = _option(5, number(0))
    log_root: str | None = _option(None, folder_or_default, at=(*TENSORBOARD_SETUP, "LOG_DIR"), in_config=".")
    job_id: str | None = _option(None, name, in_config="auto")
    job_resolver: str | None = _option(None, name, in_config="auto")
    follow_checkpoint: bool = _option(False, flag)
    run_name: str | None = _option(None, text, in_config="")
    branch: str | None = _option(None, text, in_config="")
    ordered: bool = _option(True, flag)
    standalone: bool = _option(False, flag)
    append: bool = _option(True, flag)
    csv: bool = _option(False, flag)
    timeout_sec: float = _option(10, number(0.001))
    strict: bool = _option(False, flag)

    def __post_init__(self) -> None:
        for option in fields(self):
            setattr(self, option.name, _parsed(option, getattr(self, option.name)))
        # Made absolute now, since programs change their directory.
        self.checkpoint_dir = absolute(self.checkpoint_dir)
        self.log_root = self.log_root and absolute(self.log_root)

    @property
    def identity(self) -> tuple[str | None, ...]:
        """Return the options that decide which log a job writes."""
        return self.checkpoint_dir, self.log_root, self.job_id, self.job_resolver, self.run_name, self.branch

    @classmethod
    def of(cls, **given: Any) -> "Options":
        """Make options, as the constructor does, but suggest the right name for a misspelt one."""
        for unknown in given.keys() - KEY_OF.keys():
            raise TypeError(f"there is no option {unknown!r}; did you mean {nearest(unknown, KEY_OF)}?")
        return cls(**given)


def takes_options(function: _F) -> _F:
    """Spell out a function's `**options` in its signature, for `help` and for LightningCLI's parser."""
    signature = inspect.signature(function)
    own = [it for it in signature.parameters.values() if it.kind is not it.VAR_KEYWORD]
    options = [it for it in inspect.signature(Options).parameters.values() if it.name != "checkpoint_dir"]
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return function


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _parsed(option: "Field[Any]", value: Any) -> Any:
    key: Key = option.metadata["key"]
    if option.default is None and (value is None or value == key.default):
        return None
    try:
        return key.parse(value)
    except ValueError as error:
        raise ValueError(f"{option.name} must be {error}; it is {value!r}") from None


KEY_OF = {it.name: it.metadata["at"] or (*TENSORBOARD_SETUP, it.name.upper()) for it in fields(Options)}
HOOK_KEYS: dict[KeyPath, Key] = {
    **{KEY_OF[it.name]: it.metadata["key"] for it in fields(Options)},
    (*TENSORBOARD_SETUP, "EXPERIMENT_LOG_DIR"): Key("tensorboard", text),  # VISSL's; unused there too
}
