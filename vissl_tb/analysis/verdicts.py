"""The one table that decides a job's state. It has no file, scheduler or clock.

It goes by how the process ended, by what the scheduler says of this very job, and by whether the writer
lives. A job needs attention unless the table has evidence that it does not. `docs/health.md` defines each
state.
"""

from enum import Enum, auto
from typing import NamedTuple

from vissl_tb.cluster.slurm import Standing


class Process(Enum):
    """What a job's log and its host say of the training's process."""

    UNKNOWN = auto()  # another writer wrote the log
    UNSTARTED = auto()  # it was submitted, and has left no trace
    DIED_UNOPENED = auto()  # it began, and ended before it opened its log
    ALIVE = auto()
    STALLED = auto()
    COMPLETED = auto()  # it has run all of `max_steps`, or its framework has stopped it early
    RETURNED = auto()  # it came to its end with no error, and has no `max_steps`
    FELL_SHORT = auto()  # the same, but short of `max_steps`
    EXITED = auto()  # it ended with an exit code that we could not see, and its log open
    CLOSED = auto()  # it was launched and has closed its log, as between two folds, but has left no result
    INTERRUPTED = auto()  # by Ctrl-C
    SIGNALLED = auto()
    RAISED = auto()
    KILLED = auto()


class Verdict(NamedTuple):
    state: str
    needs_attention: bool


_BY_PROCESS = {  # where the scheduler adds nothing
    Process.UNKNOWN: Verdict("unknown", False),
    Process.UNSTARTED: Verdict("queued", False),
    Process.DIED_UNOPENED: Verdict("failed", True),
    Process.ALIVE: Verdict("running", False),
    Process.STALLED: Verdict("stalled", True),
    Process.COMPLETED: Verdict("finished", False),
    Process.RETURNED: Verdict("finished", False),
    Process.FELL_SHORT: Verdict("stopped", False),
    Process.EXITED: Verdict("exited", True),
    Process.CLOSED: Verdict("killed", True),
    Process.INTERRUPTED: Verdict("signalled", False),
    Process.SIGNALLED: Verdict("signalled", True),
    Process.RAISED: Verdict("failed", True),
    Process.KILLED: Verdict("killed", True),
}
_SPEAKS_FOR_ITSELF = (Process.UNKNOWN, Process.ALIVE, Process.STALLED, Process.COMPLETED)
_UNOPENED = (Process.UNSTARTED, Process.DIED_UNOPENED)
_CLOSED_CLEANLY = (Process.RETURNED, Process.FELL_SHORT, Process.EXITED, Process.CLOSED)
_QUEUED = Verdict("queued", False)


def asks_the_scheduler(process: Process) -> bool:
    return process not in _SPEAKS_FOR_ITSELF


def verdict_of(process: Process, standing: Standing, *, has_diverged: bool = False) -> Verdict:
    """Return a job's state, and whether someone has to look at it."""
    verdict = _BY_PROCESS[process]
    if asks_the_scheduler(process):
        if standing is Standing.CANCELLED:
            return Verdict("stopped", False) if process is not Process.RETURNED else verdict
        verdict = _with_the_scheduler(process, standing) or verdict
    # The first cause counts, but a job that hangs or has raised needs that mended first.
    return (
        Verdict("diverged", True) if has_diverged and verdict.state not in ("stalled", "failed") else verdict
    )


def _with_the_scheduler(process: Process, standing: Standing) -> Verdict | None:
    match standing:
        case Standing.WAITING | Standing.RESTARTED:
            return _QUEUED
        case Standing.BLOCKED:
            return Verdict("blocked", True)
        case Standing.ACTIVE if process is Process.UNSTARTED:
            return _QUEUED
        case Standing.ACTIVE if process is Process.CLOSED:
            return Verdict("running", False)
        case Standing.NO_ANSWER if process in (Process.UNSTARTED, Process.CLOSED):
            return Verdict("unknown", True)
        case Standing.COMPLETED if process in (Process.EXITED, Process.CLOSED):
            return Verdict("finished", False)
        case Standing.STEP_COMPLETED if process in (Process.EXITED, Process.CLOSED, Process.KILLED):
            return Verdict("finished", False)
        case Standing.CUT_OFF if process in _CLOSED_CLEANLY:  # the script has a signal handler of its own
            return Verdict("signalled", True)
        case Standing.CUT_OFF if process is Process.INTERRUPTED:
            return Verdict("signalled", True)
        case Standing.FAILED if process in _CLOSED_CLEANLY:
            return Verdict("failed", True)
        case Standing.FAILED_AFTER_RESTART:
            return Verdict("failed", True)
        case Standing.NOT_ASKED | Standing.ACTIVE | Standing.NO_ANSWER:
            return None
    return Verdict("failed", True) if process in _UNOPENED else None
