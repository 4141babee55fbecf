"""The table of verdicts, for every way that a process ends and every answer that SLURM gives."""

from itertools import product

import pytest

from vissl_tb.analysis.story import _BY_STATE
from vissl_tb.analysis.verdicts import Process, verdict_of
from vissl_tb.cluster.slurm import FORGOTTEN, NO_ANSWER, SlurmRecord, Standing

from support.processes import ROOT

# From the man pages of squeue and sacct, sorted by hand.
WILL_RUN = [
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_FED",
    "SUSPENDED",
    "STOPPED",
    "EXPEDITING",
    "POWER_UP_NODE",
]
HELD = ["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"]
ACTIVE = [
    "RUNNING",
    "COMPLETING",
    "RESIZING",
    "SIGNALING",
    "STAGE_OUT",
    "UPDATE_DB",
    "RECONFIG_FAIL",
    "NEVER_HEARD_OF",
]
BAD_ENDS = [
    "BOOT_FAIL",
    "DEADLINE",
    "FAILED",
    "LAUNCH_FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
]
STATES = [*WILL_RUN, *HELD, *ACTIVE, *BAD_ENDS, "CANCELLED", "COMPLETED", FORGOTTEN, NO_ANSWER]


def verdict(process, state, **fields):
    return verdict_of(process, SlurmRecord(state, started=100, ended=200, **fields).standing(101, 200, "0"))


def has_evidence_of_health(process, state):
    """State the invariant a second time, without the table."""
    if process in (Process.UNKNOWN, Process.ALIVE, Process.COMPLETED, Process.STALLED):
        return process is not Process.STALLED
    if state in (*WILL_RUN, "CANCELLED", *HELD):
        return state not in HELD
    if process is Process.INTERRUPTED:
        return state not in ("DEADLINE", "NODE_FAIL", "PREEMPTED", "TIMEOUT")
    if process in (Process.RETURNED, Process.FELL_SHORT):
        return state not in BAD_ENDS
    if process is Process.CLOSED:
        return state in (*ACTIVE, "COMPLETED")
    return (process, state) == (Process.EXITED, "COMPLETED") or (
        process is Process.UNSTARTED and state in ACTIVE
    )


@pytest.mark.parametrize("process", Process)
def test_a_job_needs_attention_unless_there_is_evidence_that_it_does_not(process):
    quiet = {state for state in STATES if not verdict(process, state).needs_attention}
    assert quiet == {state for state in STATES if has_evidence_of_health(process, state)}


@pytest.mark.parametrize("reason", ["DependencyNeverSatisfied", "JobHeldUser", "PartitionTimeLimit"])
def test_a_job_that_can_never_start_is_blocked(reason):
    assert verdict(Process.UNSTARTED, "PENDING", reason=reason) == ("blocked", True)


def test_no_answer_is_not_gone_and_a_stranger_is_not_the_owner():
    assert verdict(Process.UNSTARTED, NO_ANSWER).state == "unknown"
    assert verdict(Process.UNSTARTED, FORGOTTEN).state == "failed"
    assert verdict(Process.KILLED, "CANCELLED", cancelled_by_other=True) == ("killed", True)


def test_each_state_has_advice_and_a_definition():
    states = {
        verdict_of(*it, has_diverged=nan).state for *it, nan in product(Process, Standing, (False, True))
    }
    manual = (ROOT / "docs/health.md").read_text()
    assert states == set(_BY_STATE) and all(f"| `{state}` |" in manual for state in states)
