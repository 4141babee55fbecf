"""One task of an array. The one that has the array's own id gets a time-limit warning, once."""

import os
import signal
import sys
import time
from pathlib import Path

import vissl_tb

task = int(os.environ["SLURM_ARRAY_TASK_ID"])
is_leader = os.environ["SLURM_JOB_ID"] == os.environ["SLURM_ARRAY_JOB_ID"]
attempt = vissl_tb.detect_job().restart_count
resumed = Path(sys.argv[1], "resumed")

with vissl_tb.PreemptionGuard() as guard, vissl_tb.TensorboardHook(sys.argv[1]) as hook:
    hook.on_start(attempt)
    hook.log(attempt, {"task": task})
    if is_leader and attempt:
        resumed.touch()
    elif is_leader:
        signal.raise_signal(signal.SIGUSR2)
    while not (guard.should_stop() or resumed.exists()):
        time.sleep(0.1)
