"""elastic_job.py FOLDER: under torchrun, rank 1 dies once. Each worker leaves its restart count."""

import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

import vissl_tb

folder = Path(sys.argv[1])
is_resumed = (folder / "died").exists()
# torchrun's store outlives a restart, and gloo would meet the dead workers' addresses in it.
store, rank, world_size = next(dist.rendezvous("env://"))
dist.init_process_group(
    "gloo", store=dist.PrefixStore(str(is_resumed), store), rank=rank, world_size=world_size
)
with vissl_tb.TensorboardHook(folder, log_frequency=1, timeout_sec=30) as hook:
    hook.on_start(10 * is_resumed)
    for step in range(10 * is_resumed, 20):
        hook.on_step(step, {"loss": rank + step})
        if step == 12 and not is_resumed:
            hook.flush()
            dist.barrier()
            if rank == 1:
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(300)  # until its agent restarts it, which does not count as a failure
(folder / f"finished-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
