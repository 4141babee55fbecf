"""Lists every config key that this library reads, with its default and its parser."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vissl_tb.common.reporting import InputError
from vissl_tb.config.options import (
    HOOK_KEYS,
    TENSORBOARD_SETUP,
    Key,
    KeyPath,
    flag,
    folder_or_default,
    name,
    number,
    or_auto,
    text,
    whole,
)

SLURM = ("SLURM",)
CLOSED_SECTIONS = (TENSORBOARD_SETUP, SLURM)  # no key but ours may be in these
SBATCH_OPTIONS = (*SLURM, "ADDITIONAL_PARAMETERS")


class ConfigError(InputError):
    """A config that cannot be used. The message is one line, and names the file and the key."""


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
            raise ValueError("free of `array`, as `launch --multirun` makes the array")
        options[option] = setting if isinstance(setting, bool) else name(setting)
    return options


def _section(path: KeyPath, **keys: Key) -> dict[KeyPath, Key]:
    return {(*path, key_name): key for key_name, key in keys.items()}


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
        LOG_FOLDER=Key(".", folder_or_default),
        TIME_HOURS=Key(72, number(0)),
        TIME_MINUTES=Key(0, number(0)),
        MEM_GB=Key(0, number(0)),
        NUM_CPU_PER_PROC=Key(0, whole(0)),
        GPUS_PER_NODE=Key("auto", or_auto(whole(0))),
        PORT_ID=Key(0, whole(0, 65535)),
        SIGNAL_DELAY_SEC=Key(120, whole(1, 65535)),
        MAX_REQUEUES=Key(20, whole(0)),
        ARRAY_PARALLELISM=Key(256, whole(1)),
        SNAPSHOT=Key(True, flag),
        SETUP=Key([], _shell_lines),
        ADDITIONAL_PARAMETERS=Key({}, _sbatch_options),
    ),
}


def dotted(path: KeyPath) -> str:
    return ".".join(str(part) if str(part).isprintable() else repr(part) for part in path)
