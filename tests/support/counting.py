"""Judging `programs/counting_job.py`."""

import json

from support.commands import command
from support.logs import csv_curve, curves, event_files
from support.processes import PROGRAMS, wait_for
from support.ramps import ramp

PROGRAM = PROGRAMS / "counting_job.py"


def assert_resumed(folder, cause):
    """With no `cause`, it had no warning, and fell back on its checkpoint."""
    wait_for((folder / "finished").exists, 200)
    (log_dir,) = (folder / "tb_logs").iterdir()
    assert curves(log_dir)["loss"] == csv_curve(log_dir, "loss") == ramp(60)
    assert len(event_files(log_dir)) == 1
    (job,) = json.loads(command("runs", folder, "--json"))
    attempts = [(it["start_step"], it["ended"], it["cause"]) for it in job["attempts"]]
    assert attempts == [(0, "signalled" if cause else "killed", cause), (28 if cause else 20, "closed", "")]
    return log_dir.name
