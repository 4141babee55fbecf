"""Reads the environment variables of schedulers and launchers, and changes variables for a while."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from vissl_tb.common.reporting import InputError

Env = Mapping[str, str]


def checked(env: Env, name: str, pattern: str, expected: str) -> str | None:
    """Return a variable's value, or None if it is unset or blank. It must match `pattern`."""
    value = env.get(name, "").strip()
    if value and not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"the variable {name} must be {expected}; it is {value!r}")
    return value or None


def count(env: Env, *names: str) -> int | None:
    """Return the whole number in the first of these variables that is set, or None."""
    for name in names:
        if (value := checked(env, name, r"\d{1,18}", "a whole number")) is not None:
            return int(value)
    return None


class WatchedEnv(Mapping[str, str]):
    """An environment that remembers what was read from it, so that `vissl-tb env` can explain an answer."""

    def __init__(self, env: Env) -> None:
        self.found: dict[str, str] = {}
        self._env = env

    def __getitem__(self, name: str) -> str:
        self.found[name] = self._env[name]
        return self.found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._env)

    def __len__(self) -> int:
        return len(self._env)


@contextmanager
def changed_environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for the length of the block. None unsets one."""
    before = {name: os.environ.get(name) for name in changes}
    try:
        _apply(changes)
        yield
    finally:
        _apply(before)


def _apply(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


# `launch` and its ranks tell the log what they know of the job.
LAUNCH_COMMAND_VARIABLE = "VISSL_TB_LAUNCH_COMMAND"
STDERR_VARIABLE = "VISSL_TB_STDERR"
SUBMITTED_IN_VARIABLE = "VISSL_TB_SUBMITTED_IN"  # the folder that has the job's `Submission`
COMMIT_VARIABLE = "VISSL_TB_COMMIT"  # of the snapshot, with a `+` if that has other changes
