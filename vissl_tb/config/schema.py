"""Lists every config key that this library reads, and checks a tree of settings against that list."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vissl_tb.common.reporting import InputError, logger
from vissl_tb.common.text import folder_name, nearest
from vissl_tb.config.options import (
    HOOK_KEYS,
    KEY_OF,
    TENSORBOARD_SETUP,
    Key,
    KeyPath,
    Options,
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
ROOT = "config"  # VISSL's files keep everything under this key
DEEPEST = 64
# With one of these in the wrong place, a job would run with no log, or on the login node.
_SWITCHES = {path[-1]: path for path in (TENSORBOARD_SETUP, (*TENSORBOARD_SETUP, "USE_TENSORBOARD"))}
_SWITCHES["USE_SLURM"] = (*SLURM, "USE_SLURM")
_ABSENT = object()
_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")
INTERPOLATED = {KEY_OF["checkpoint_dir"], KEY_OF["log_root"], (*SLURM, "NAME")}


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


def checked_values(
    tree: Mapping[Any, Any], keys: Mapping[KeyPath, Key], where: Callable[[KeyPath], str]
) -> dict[KeyPath, Any]:
    """Return the parsed value of each of `keys` that `tree` has. `where` names a key's file and line."""
    by_folded = {dotted(path).casefold(): path for path in keys}
    paths = dict.fromkeys(key_paths(tree))
    for path in paths:
        right = by_folded.get(dotted(path).casefold())
        if complaint := _complaint(path, keys, None if right in paths else right):
            raise ConfigError(f"{where(path)}: {complaint}")
        if (meant := _near_miss(path, keys)) is not None and meant not in paths:
            logger.warning(
                "vissl_tb: %s: %s has no effect here; did you mean %s?",
                where(path),
                *map(dotted, (path, meant)),
            )
    values = {}
    for path, key in keys.items():
        if (value := _value_at(tree, path, where)) is not _ABSENT:
            try:
                values[path] = key.parse(value)
            except ValueError as error:
                found = "empty" if value is None else reprlib.repr(value)
                raise ConfigError(f"{where(path)}: {dotted(path)} must be {error}; it is {found}") from None
    return values


def settings_of(cfg: Mapping[Any, Any], keys: Mapping[KeyPath, Key] = KEYS) -> dict[str, Any]:
    """Return the value or default of each of `keys`, by its last name. `cfg` may be any kind of mapping."""
    if not isinstance(cfg, Mapping):
        raise ConfigError(f"a config must be a mapping, such as load_config returns; got {reprlib.repr(cfg)}")
    values = checked_values(unrooted(cfg), keys, lambda _: "config")
    values |= {path: filled_in(values[path], unrooted(cfg), path) for path in values.keys() & INTERPOLATED}
    return {path[-1]: values.get(path, key.default) for path, key in keys.items()}


def filled_in(text: Any, tree: Mapping[Any, Any], at: KeyPath, chain: tuple[KeyPath, ...] = ()) -> Any:
    """Replace each `${KEY}` in the value of the key `at`. Only one at its very start may hold a folder."""

    def value_of(match: "re.Match[str]") -> str:
        known = {dotted(path): path for path in key_paths(tree)}
        path = known.get(match[1]) or known.get(match[1].removeprefix(f"{ROOT}."))
        if path is None:
            hint = f"; did you mean {nearest(match[1], known)}?"
            raise ConfigError(f"{dotted(at)} has {match[0]}, but there is no such key{hint}")
        value = _value_at(tree, path, lambda _: "config")
        if isinstance(value, Mapping) or path in (*chain, at):
            raise ConfigError(f"{dotted(at)} has {match[0]}, which is a section or leads back to it")
        value = str(filled_in(value, tree, path, (*chain, at)))
        return value if match.start() == 0 else folder_name(value)

    return _PLACEHOLDER.sub(value_of, text) if isinstance(text, str) else text


def options_of(cfg: Mapping[Any, Any]) -> Options:
    """Return the hook's options as a config sets them."""
    settings = settings_of(cfg, HOOK_KEYS)
    warn_if_never_turned_on(unrooted(cfg), "config")
    return Options(**{option: settings[path[-1]] for option, path in KEY_OF.items()})


def warn_if_never_turned_on(tree: Mapping[Any, Any], origin: str) -> None:
    """Warn of a `TENSORBOARD_SETUP` section that has settings, but no `USE_TENSORBOARD`."""
    section = _value_at(tree, TENSORBOARD_SETUP, lambda _: origin)
    if isinstance(section, Mapping) and len(section) and "USE_TENSORBOARD" not in section:
        logger.warning(
            "vissl_tb: %s: HOOKS.TENSORBOARD_SETUP has no USE_TENSORBOARD, so nothing will be logged. "
            "Set it to true, or to false if that is meant.",
            origin,
        )


def unrooted(tree: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Lift what is under `config` to the top. If it has only lower-case keys, it is the user's, and stays."""
    root = child_of(tree, ROOT)
    if not isinstance(root, Mapping) or not any(str(key).isupper() for key in root):
        return tree
    return {key: child_of(part, key) for part in (tree, root) for key in part if part is root or key != ROOT}


def key_paths(tree: Mapping[Any, Any], parent: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path of every key and section in a tree."""
    for key in tree:
        yield (*parent, key)
        if isinstance(child := child_of(tree, key), Mapping) and len(parent) < DEEPEST:
            yield from key_paths(child, (*parent, key))


def child_of(tree: Mapping[Any, Any], key: Any) -> Any:
    try:
        return tree.get(key)
    except Exception:  # an OmegaConf value that cannot be resolved yet, and that may not be ours
        return None


def _complaint(path: KeyPath, keys: Mapping[KeyPath, Key], other_case: KeyPath | None) -> str | None:
    """Return the error message for a key that is certainly a mistake, or None."""
    parent, name = path[:-1], str(path[-1])
    if parent in CLOSED_SECTIONS and path not in keys:
        known = [key[-1] for key in keys if key[:-1] == parent]
        elsewhere = [key for key in keys if key[-1] == name and key[:-1] not in CLOSED_SECTIONS]
        if known and elsewhere:
            where = f"under {dotted(elsewhere[0][:-1])}" if elsewhere[0][:-1] else "at the top of the config"
            return f"{name} does not go under {dotted(parent)}, but {where}"
        if known and name not in _SWITCHES:
            return f"unknown key {dotted(path)}; did you mean {nearest(name, known)}?"
    switch = nearest(name, _SWITCHES, cutoff=0.88) if len(name) < 24 else None
    # In lower case and away from HOOKS, `use_slurm` and the like are the user's own keys.
    if switch and path != _SWITCHES[switch] and (not name.islower() or parent == ("HOOKS",)):
        return f"{dotted(path)} is misspelt or misplaced; did you mean {dotted(_SWITCHES[switch])}?"
    if other_case is not None:
        return f"{dotted(path)} has the wrong case; did you mean {dotted(other_case)}?"
    return None


def _near_miss(path: KeyPath, keys: Mapping[KeyPath, Key]) -> KeyPath | None:
    """Return the key of ours that this one resembles. It may be the user's own, so it only gets a warning."""
    parent, name = path[:-1], str(path[-1])
    if path in keys or not name.isupper() or len(path) > 2 or len(name) > 40:
        return None
    if parent == ("HOOKS",) and (*TENSORBOARD_SETUP, name) in keys:
        return (*TENSORBOARD_SETUP, name)
    siblings = [key[-1] for key in keys if key[:-1] == parent]
    swapped = (sibling for sibling in siblings if sorted(sibling) == sorted(name))
    meant = nearest(name, siblings, cutoff=0.9) or next(swapped, None)
    return None if meant is None else (*parent, meant)


def _value_at(tree: Any, path: KeyPath, where: Callable[[KeyPath], str]) -> Any:
    for depth, key in enumerate(path):
        if tree is None:  # an empty section
            return _ABSENT
        if not isinstance(tree, Mapping):
            section = path[:depth]
            raise ConfigError(
                f"{where(section)}: {dotted(section)} must be a section; it is {reprlib.repr(tree)}"
            )
        if key not in tree:
            return _ABSENT
        tree = tree[key]
    return tree
