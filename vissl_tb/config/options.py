"""Declares the hook's options.

One line here makes the argument, the config key, the default and the check.
"""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

from vissl_tb.common.text import nearest
from vissl_tb.config.keys import (
    Key,
    KeyPath,
    choices,
    flag,
    folder,
    folder_or_default,
    name,
    number,
    or_auto,
    text,
    whole,
)

TENSORBOARD_SETUP = ("HOOKS", "TENSORBOARD_SETUP")

_SAME = object()
_F = TypeVar("_F", bound=Callable[..., Any])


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
