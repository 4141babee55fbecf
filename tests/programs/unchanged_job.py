"""unchanged_job.py torch|tensorboardX [FOLDER]: killed once at step 55, and resumed from step 40."""

import os
import signal
import sys
import time
from pathlib import Path

if sys.argv[1] == "torch":
    from torch.utils.tensorboard import SummaryWriter
else:
    from tensorboardX import SummaryWriter

folder = Path("runs", sys.argv[2] if sys.argv[2:] else str(time.time()))
train, valid = SummaryWriter(str(folder / "train")), SummaryWriter(str(folder / "valid"))
attempt = int(Path("saved").exists())
for step in range(40 * attempt + 1, 81 if os.getenv("RANK", "0") == "0" else 0):
    for tag in ("loss", "lr"):
        train.add_scalar(tag, step + attempt / 10, step)
    if step % 10 == 0:
        train.add_scalar("val", step // 10 + attempt / 10, step // 10)
        valid.add_scalar("acc", 1.0, step // 10)
    if step == 40:
        Path("saved").touch()
    if step == 55 and not attempt:
        time.sleep(1)  # with no flush
        os.kill(os.getpid(), signal.SIGKILL)
train.close()
valid.close()
