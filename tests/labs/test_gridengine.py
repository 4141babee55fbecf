"""Run under gridengine.sh."""

import sys

import pytest

from support.counting import PROGRAM, assert_resumed
from support.processes import run, wait_for


@pytest.mark.parametrize(
    ("options", "action", "cause"),
    [
        ([], "-rj", ""),
        (["-notify"], "-rj", "SIGUSR2"),
        (["-notify"], "-sj", "SIGUSR1"),
        (["-l", "s_rt=0:0:25"], None, "SIGUSR1"),
    ],
    ids=["rescheduled", "rescheduled with notice", "suspended", "soft limit"],
)
def test_a_job_resumes(tmp_path, options, action, cause):
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\nexec {sys.executable} {PROGRAM} {tmp_path}\n")
    job = run("qsub", "-terse", "-cwd", "-j", "y", *options, "job.sh", cwd=tmp_path).stdout.strip()
    wait_for((tmp_path / "waiting").exists, 100)
    if action:
        run("qmod", action, job)
    if action == "-sj":  # the requeued job is still marked as suspended
        wait_for(lambda: run("qmod", "-usj", job, code=None) and (tmp_path / "finished").exists(), 100, 10)
    assert assert_resumed(tmp_path, cause) == job
