"""The keys that this library reads: their defaults, and what each accepts."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

KeyPath = tuple[Any, ...]

TENSORBOARD_SETUP = ("HOOKS", "TENSORBOARD_SETUP")
SLURM = ("SLURM",)
CLOSED_SECTIONS = (TENSORBOARD_SETUP, SLURM)  # no key but ours may be in these
SBATCH_OPTIONS = (*SLURM, "ADDITIONAL_PARAMETERS")

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ConfigError(ValueError):
    """A config that cannot be used. The message is one line, and names the file and the key."""


class Key(NamedTuple):
    """`parse` takes a value or the text that was typed for it. Its `ValueError` says what it takes."""

    default: Any
    parse: Callable[[Any], Any]


def flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _FLAGS:
        return _FLAGS[value.strip().lower()]
    raise ValueError("true or false")


def _finite(value: Any) -> float:
    """NaN, which fails every comparison, for anything else."""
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


def folder(value: Any) -> str:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", name(value)):
        raise ValueError("a folder on a mounted file system, not a URL")
    return name(value)


def _entry_point(value: Any) -> str:
    if text(value) and not re.fullmatch(r"[\w.]+:[\w.]+", text(value)):
        raise ValueError("of the form package.module:function")
    return text(value)


def _backend(value: Any) -> str:
    one = r"(\w+:)?(gloo|mpi|ucc|\w+ccl)"
    if not re.fullmatch(f"auto|{one}(,{one})*", text(value).lower(), re.ASCII):
        raise ValueError("auto, gloo, nccl or another backend of torch.distributed")
    return text(value).lower()


def _shell_lines(value: Any) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value or []
    if not isinstance(lines, Sequence) or not all(isinstance(line, str) for line in lines):
        raise ValueError("a list of shell commands")
    return list(lines)


def _sbatch_options(value: Any) -> dict[str, str | bool]:
    if not isinstance(value or {}, Mapping):
        raise ValueError("a mapping of sbatch options")
    options: dict[str, str | bool] = {}
    for option, setting in (value or {}).items():
        if not re.fullmatch(r"[A-Za-z][\w-]*", str(option)):
            raise ValueError("a mapping of sbatch options, named without their leading dashes")
        if option == "array":
            raise ValueError("free of `array`, as a launch is one job (use an sbatch script for arrays)")
        options[option] = setting if isinstance(setting, bool) else name(setting)
    return options


def _section(path: KeyPath, **keys: Key) -> dict[KeyPath, Key]:
    return {(*path, key_name): key for key_name, key in keys.items()}


HOOK_KEYS = {
    ("LOG_FREQUENCY",): Key(10, whole(1)),
    ("CHECKPOINT", "DIR"): Key(".", folder),
    ("MONITORING", "MONITOR_ACTIVATION_STATISTICS"): Key(0, whole(0)),
    **_section(
        TENSORBOARD_SETUP,
        USE_TENSORBOARD=Key(False, flag),
        LOG_DIR=Key(".", lambda value: folder(value or ".")),
        EXPERIMENT_LOG_DIR=Key("tensorboard", text),
        FLUSH_EVERY_N_MIN=Key(5, number(0)),
        LOG_PARAMS=Key(True, flag),
        LOG_PARAMS_GRADIENTS=Key(True, flag),
        LOG_PARAMS_EVERY_N_ITERS=Key(310, whole(-1)),
        JOB_ID=Key("auto", name),
        JOB_RESOLVER=Key("auto", name),
        FOLLOW_CHECKPOINT=Key(False, flag),
        RUN_NAME=Key("", text),
        STANDALONE=Key(False, flag),
        APPEND=Key(True, flag),
        CSV=Key(False, flag),
        TIMEOUT_SEC=Key(10, number(0.001)),
        STRICT=Key(False, flag),
    ),
}

KEYS = {
    **HOOK_KEYS,
    ("ENTRYPOINT",): Key("", _entry_point),
    **_section(
        ("DISTRIBUTED",),
        BACKEND=Key("auto", _backend),
        NUM_NODES=Key(1, whole(1)),
        NUM_PROC_PER_NODE=Key(1, whole(1)),
    ),
    **_section(
        SLURM,
        USE_SLURM=Key(False, flag),
        NAME=Key("vissl_tb", name),
        COMMENT=Key("", text),
        PARTITION=Key("", text),
        ACCOUNT=Key("", text),
        QOS=Key("", text),
        CONSTRAINT=Key("", text),
        LOG_FOLDER=Key(".", lambda value: folder(value or ".")),
        TIME_HOURS=Key(72, number(0)),
        TIME_MINUTES=Key(0, number(0)),
        MEM_GB=Key(0, number(0)),
        NUM_CPU_PER_PROC=Key(0, whole(0)),
        GPUS_PER_NODE=Key("auto", lambda value: value if value == "auto" else whole(0)(value)),
        PORT_ID=Key(0, whole(0, 65535)),
        SIGNAL_DELAY_SEC=Key(120, whole(1, 65535)),
        MAX_REQUEUES=Key(20, whole(0)),
        SETUP=Key([], _shell_lines),
        ADDITIONAL_PARAMETERS=Key({}, _sbatch_options),
    ),
}


def dotted(path: KeyPath) -> str:
    return ".".join(str(part) if str(part).isprintable() else repr(part) for part in path)
