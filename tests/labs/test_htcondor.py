"""Run under debian13.sh and htcondor.sh."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from support.counting import PROGRAM, assert_resumed
from support.processes import run, wait_for

AS_USER = ("runuser", "-u", "daemon", "--")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as scratch:
        shutil.chown(scratch, "daemon")
        yield Path(scratch)
        print(*(path.read_text() for path in Path(scratch).glob("*.err")))


def submit(folder, arguments, *lines):
    common = [f"executable = {sys.executable}", f"arguments = {arguments}", "error = $(Node:0).err"]
    common += ["should_transfer_files = NO", "transfer_executable = false", f"environment = HOME={folder}"]
    (folder / "job.sub").write_text("\n".join([*common, *lines, "queue"]))
    return run(*AS_USER, "condor_submit", "-terse", "job.sub", cwd=folder).stdout.split()[0]


@pytest.mark.parametrize(("options", "cause"), [([], "SIGTERM"), (["-fast"], "")])
def test_a_vacated_job_resumes(folder, options, cause):
    job = submit(folder, f"{PROGRAM} {folder}")
    wait_for((folder / "waiting").exists, 100)
    run(*AS_USER, "condor_vacate_job", *options, job)
    assert f"%23{job}%23" in assert_resumed(folder, cause)


def test_the_parallel_universe_has_ranks(folder):
    lines = ["universe = parallel", "machine_count = 2", "output = $(Node).out"]
    submit(folder, "-m vissl_tb env", *lines, '+ParallelShutdownPolicy = "WAIT_FOR_ALL"')
    for node in range(2):
        shown = folder / f"{node}.out"
        assert f"{node} of 2" in wait_for(lambda shown=shown: shown.exists() and shown.read_text(), 100)
