"""Ends launched jobs in each way on a real SLURM, while the real `watch` sends to a webhook on loopback."""

import json
import sys

import pytest

from support.processes import PROGRAMS, wait_for
from support.projects import make_project, write
from support.slurm import Slurm

VISSL_TB = (sys.executable, "-m", "vissl_tb")
# It trains on until a file has its name, and then hangs, crashes or returns.
TRAIN = """\
import itertools, pathlib, time
import vissl_tb

def main(cfg):
    folder = pathlib.Path(cfg.CHECKPOINT.DIR)
    with vissl_tb.TensorboardHook.from_config(cfg) as hook:
        hook.on_start(0)
        (folder / f"started-{vissl_tb.detect_job().restart_count}").touch()
        for step in itertools.count():
            hook.on_step(step, {"loss": 1.0})
            time.sleep(1000 if (folder / "hang").exists() else 0.2)
            assert not (folder / "crash").exists()
            if (folder / "return").exists():
                return
"""
EXPECTED = {
    "requeued": ["finished"],
    "preempted": ["killed"],
    "healthy": ["finished"],
    "crashed": ["failed"],
    "held": ["blocked"],
    "never": ["blocked"],
    "hung": ["stalled"],
    "timed out": ["killed"],
    "node down": ["killed"],
}  # and nothing of the job that its owner cancels


@pytest.fixture(params=[False, True], ids=["no accounting", "accounting"])
def slurm(request):
    private = Slurm()
    try:
        private.start(accounting=request.param)
        yield private
    finally:
        private.stop()


@pytest.mark.timeout(900)
def test_each_ending_gets_one_right_message(slurm, tmp_path):
    write(make_project(tmp_path), {"train.py": TRAIN, "out/.keep": "", "hook/.keep": "", "events": ""})

    def launch(name, *overrides, **sbatch):
        words = [f"SLURM.ADDITIONAL_PARAMETERS.{key}={value}" for key, value in sbatch.items()]
        words += ["SLURM.USE_SLURM=true", f"CHECKPOINT.DIR=out/{name}", *overrides]
        return slurm.run(*VISSL_TB, "launch", "job.yaml", *words, cwd=tmp_path).stdout.split()[2]

    def once_started(name, file=None, restart=0):
        wait_for((tmp_path / "out" / name / f"started-{restart}").exists, 200)
        if file:
            (tmp_path / "out" / name / file).touch()

    def told():
        found = {}
        for event in map(json.loads, (tmp_path / "events").read_text().splitlines()):
            found.setdefault(event["run"].partition("/")[0], []).append(event["kind"])
        return found

    slurm.popen(sys.executable, PROGRAMS / "webhook.py", tmp_path / "hook")
    url = wait_for(lambda: (tmp_path / "hook/messages").exists() and (tmp_path / "hook/url").read_text())
    options = ["--every=2", "--grace=70", "--state", tmp_path / "state", "--notify", url]
    options += ["--command", f"cat >> {tmp_path}/events"]
    slurm.popen("env", "no_proxy=127.0.0.1", *VISSL_TB, "watch", tmp_path / "out", *options)

    launch("requeued"), launch("preempted", requeue="false", **{"no-requeue": "true"})
    once_started("requeued"), once_started("preempted")
    slurm.preempt()
    once_started("requeued", "return", restart=1)

    on_first = {"nodelist": "127.0.0.1"}
    launch("timed out", "SLURM.MAX_REQUEUES=0", time=1, **on_first)
    launch("hung", "HOOKS.TENSORBOARD_SETUP.STALL_AFTER_SEC=8", **on_first)
    launch("healthy", **on_first), launch("held", hold="true")
    launch("never", dependency=f"afterok:{launch('crashed', **on_first)}")
    cancelled = launch("cancelled", **on_first)
    launch("node down", nodelist="127.0.0.2", requeue="false", **{"no-requeue": "true"})
    for name, file in (("hung", "hang"), ("healthy", "return"), ("crashed", "crash"), ("cancelled", None)):
        once_started(name, file)
    slurm.run("scancel", cancelled)
    once_started("node down")
    slurm.run("scontrol", "update", "NodeName=127.0.0.2", "State=DOWN", "Reason=test")

    wait_for(lambda: told().keys() >= EXPECTED.keys(), 400, 1)
    assert told() == EXPECTED
    messages = wait_for(lambda: "time limit" in (it := (tmp_path / "hook/messages").read_text()) and it)
    assert all(text in messages for text in ("preempted", "node failed", "DependencyNeverSatisfied"))
