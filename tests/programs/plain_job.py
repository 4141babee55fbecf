"""plain_job.py FOLDER [MODE]: a script as people have them. Without `stock` in MODE, one import is ours."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from vissl_tb import SummaryWriter

mode = " ".join(sys.argv[2:])
if "stock" in mode:
    from torch.utils.tensorboard import SummaryWriter

folder, is_primary = Path(sys.argv[1]), os.getenv("RANK", "0") == "0"
helper = [sys.executable, "-c", "import time; time.sleep(300)", str(folder)]
# A drill must not leave it behind. `accelerate launch` would wait for the end of an inherited stderr.
subprocess.Popen(helper, start_new_session=True, stderr=subprocess.DEVNULL)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
start = 0
if (folder / "saved").exists():
    start, weights, momenta = torch.load(folder / "saved", weights_only=True)
    model.load_state_dict(weights)
    if "forgetful" not in mode:
        optimizer.load_state_dict(momenta)

if "stock" in mode:
    writer = SummaryWriter(folder / f"logs-{time.time()}")
else:
    writer = SummaryWriter(folder / "logs", purge_step=start)
for step in range(start, 60 * is_primary):
    optimizer.zero_grad()
    (loss := (model(torch.ones(4)) - 1).square()).backward()
    optimizer.step()
    writer.add_scalar("loss", loss, step - start * ("recounting" in mode))
    if "clock" in mode:
        writer.add_scalar("lap", step, step - start)
    if "late" in mode and step % 10 == 0 and step > start:  # for the step that was saved
        writer.add_scalar("val", step, step // 10)
    if step % 10 == 9:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), folder / "saving")
        os.replace(folder / "saving", folder / "saved")  # another rank may be reading it just now
writer.close()
