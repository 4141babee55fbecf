"""Comparing the scalar curves of two jobs."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from vissl_tb.analysis.curves import Curves, find_logs, read_scalars

MAY_DIFFER = ("Speed/*", "Memory/*", "Job/*")


class Difference(NamedTuple):
    """A value of None means that the job has no such point."""

    step: int
    tag: str
    first: float | None
    second: float | None

    def describe(self, first_name: str, second_name: str) -> str:
        first, second = ("no point" if value is None else repr(value) for value in (self.first, self.second))
        return f"{self.tag} at step {self.step}: {first} in {first_name}, {second} in {second_name}"


def matches(tag: str, patterns: Sequence[str]) -> bool:
    return any(tag == pattern or fnmatchcase(tag, pattern) for pattern in patterns)


def job_curves(job: Path, ignore: Sequence[str] = ()) -> Curves:
    """The curves that a resume must not change. Those of a sub-run are named `<sub-run>: <tag>`."""
    return {
        tag if log == job else f"{log.relative_to(job)}: {tag}": curve
        for log in find_logs(job)
        for tag, curve in read_scalars(log).items()
        if not matches(tag, (*MAY_DIFFER, *ignore))
    }


def differences(first: Curves, second: Curves, rtol: float = 0.0) -> list[Difference]:
    """The first one in each tag, earliest first."""
    found = []
    for tag in first.keys() | second.keys():
        left, right = dict(first.get(tag, ())), dict(second.get(tag, ()))
        for step in sorted(left.keys() | right.keys()):
            if not _agree(left.get(step), right.get(step), rtol):
                found.append(Difference(step, tag, left.get(step), right.get(step)))
                break
    return sorted(found, key=lambda difference: difference[:2])


def _agree(first: float | None, second: float | None, rtol: float) -> bool:
    if first is None or second is None:
        return False
    return math.isclose(first, second, rel_tol=rtol) or (math.isnan(first) and math.isnan(second))
