"""counting_job.py FOLDER: counts to 60, and in its first attempt stays at step 27 until a signal comes."""

import sys
import time
from pathlib import Path

import torch

import vissl_tb

folder = Path(sys.argv[1])
hook = vissl_tb.TensorboardHook(folder, log_frequency=1, log_params=False, csv=True)
checkpointer = vissl_tb.AtomicCheckpointer(torch.nn.Identity(), folder, hook=hook)
start_step, is_first = checkpointer.resume_or_load("").get("next_step", 0), not (folder / "waiting").exists()

with vissl_tb.PreemptionGuard() as guard, hook:
    hook.on_start(start_step)
    for step in range(start_step, 60):
        hook.on_step(step, {"loss": step})
        if is_first and step == 27:
            hook.flush()
            (folder / "waiting").touch()
            while not guard.should_stop():
                time.sleep(0.05)
        if (stop := guard.should_stop()) or step % 10 == 9:
            checkpointer.save("latest", next_step=step + 1)
        if stop:
            break
(folder / "finished").touch()
