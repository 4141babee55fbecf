"""What `why` learns from a real `slurmdbd`."""

import json
import sys

import pytest

from support.processes import PROGRAMS, wait_for
from support.slurm import Slurm

VISSL_TB = (sys.executable, "-m", "vissl_tb")


@pytest.fixture(scope="module")
def slurm():
    private = Slurm()
    try:
        private.start(accounting=True)
        yield private
    finally:
        private.stop()


def submit(slurm, folder, mode, *options):
    command = f"--wrap=srun {sys.executable} {PROGRAMS / 'requeued_job.py'} {folder} {mode}"
    job = slurm.sbatch(*options, command, cwd=folder)
    wait_for((folder / "started-0").exists)
    return job


def told(slurm, folder, job, text):
    """Return the job's state and what `why` says, once that has this text."""
    story = wait_for(
        lambda: text in (it := slurm.run(*VISSL_TB, "why", job, cwd=folder).stdout) and it, 150, 1
    )
    return json.loads(slurm.run(*VISSL_TB, "runs", folder, "--json").stdout)[0]["state"], story


def test_an_exit_code(slurm, tmp_path):
    job = submit(slurm, tmp_path, "exit")
    state, story = told(slurm, tmp_path, job, "it failed, with exit code 3")
    assert state == "failed" and f"Stderr: {tmp_path}/slurm-{job}.out" in story


def test_a_preemption_and_then_its_owners_scancel(slurm, tmp_path):
    job = submit(slurm, tmp_path, "wait", "--requeue")
    slurm.preempt()
    wait_for((tmp_path / "started-1").exists, 120)
    slurm.run("scancel", job)
    state, story = told(slurm, tmp_path, job, "SLURM says that it was cancelled")
    assert state == "stopped" and "it was preempted" in story.partition("Attempt 2")[0]
    slurm.run(*VISSL_TB, "runs", tmp_path, "--check")


def test_a_time_limit(slurm, tmp_path):
    job = submit(slurm, tmp_path, "wait", "--time=1")
    state, story = told(slurm, tmp_path, job, "it reached its time limit")
    assert state == "killed" and "a longer time limit" in story


def test_a_node_failure(slurm, tmp_path):
    job = submit(slurm, tmp_path, "wait", "--no-requeue", "--nodelist=127.0.0.2")
    slurm.run("scontrol", "update", "NodeName=127.0.0.2", "State=DOWN", "Reason=test")
    assert wait_for(lambda: told(slurm, tmp_path, job, "a node failed")[0] == "killed")
