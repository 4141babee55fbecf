"""requeued_job.py FOLDER crash|exit|wait: a job that fails in one way, with no guard."""

import os
import sys
import time
from pathlib import Path

import vissl_tb

folder, mode, restarts = Path(sys.argv[1]), sys.argv[2], int(os.getenv("SLURM_RESTART_COUNT", 0))
hook = vissl_tb.TensorboardHook(folder, log_frequency=1)
hook.on_start(start := 3 * restarts if mode == "wait" else 0)
for step in range(start, start + 5):
    hook.on_step(step, {"loss": 1.0})
hook.flush()
(folder / f"started-{restarts}").touch()
if mode == "exit":
    sys.exit(3)
if mode == "crash" and restarts < 4:
    raise ValueError("a bad sample")
time.sleep(300)
