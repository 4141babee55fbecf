"""Running a group on the working tree and on a git revision, in turns."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
USE_PRIVATE_NAMES = {"merge"}  # so the revision runs its own version of these
_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


def side_by_side(group, revision, turns):
    """Each side's median row, with the revision's figure in a last column."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(["git", "archive", revision], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x"], cwd=scratch, input=archive.stdout, check=True)
        if group not in USE_PRIVATE_NAMES:
            # Its own `tests/support` stays, since that knows the revision's private names.
            subprocess.run(["cp", "-r", ROOT / "benchmarks", scratch], check=True)
        ours, theirs = zip(
            *[(_run(group, ROOT), _run(group, Path(scratch))) for _ in range(turns)], strict=True
        )
    for work in ours[0]:
        own = _median(ours, work)
        if work not in theirs[0]:
            yield *own, "-"
            continue
        other = _median(theirs, work)[1]
        ratio = f" ({_seconds(other) / _seconds(own[1]):.2f}x ours)" if _seconds(other) else ""
        yield *own, other + ratio


def _run(group, tree):
    """The rows that it printed before it ended: a revision may lack what a group needs."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tree), str(tree / "tests")])}
    command = [sys.executable, "-m", "benchmarks", group]
    errors = None if tree == ROOT else subprocess.DEVNULL
    done = subprocess.run(command, cwd=tree, env=env, text=True, stdout=subprocess.PIPE, stderr=errors)
    assert tree != ROOT or not done.returncode
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()[2:]]
    return {row[0]: row for row in rows}


def _median(runs, work):
    return sorted((run[work] for run in runs), key=lambda row: _seconds(row[1]))[len(runs) // 2]


def _seconds(cell):
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(r"([\d.e+]+) (s|ms|µs)\b", cell))
