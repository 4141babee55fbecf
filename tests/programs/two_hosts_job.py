"""two_hosts_job.py hang|kill|cable: rank 2 has this fault at step 20. It logs to the current folder."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import vissl_tb

fault = sys.argv[1]
dist.init_process_group("gloo", timeout=timedelta(seconds=30))
with vissl_tb.TensorboardHook(".") as hook:
    hook.on_start(0)
    for step in range(200):
        time.sleep(0.05)
        if (dist.get_rank(), step) == (2, 20):
            Path("struck").touch()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            while fault == "hang" and not Path("go").exists():
                time.sleep(1)
        dist.all_reduce(torch.ones(1))
        hook.on_step(step, {"loss": 1.0})
