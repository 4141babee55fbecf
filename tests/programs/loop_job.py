"""loop_job.py FOLDER KILL_AT accelerate|fabric: a loop of one's own, with the logger in its checkpoints."""

import os
import signal
import sys
from pathlib import Path

import torch

folder, kill_at, kind = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.manual_seed(0)
model, saved, start = torch.nn.Linear(4, 1), sorted(folder.glob("step-*")), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
if kind == "accelerate":
    from accelerate import Accelerator

    from vissl_tb.integrations.accelerate import TensorboardTracker

    logger = TensorboardTracker(folder)
    driver = Accelerator(cpu=True, log_with=logger)
    driver.register_for_checkpointing(logger)
    driver.init_trackers("project", {"lr": 0.01})
    model, optimizer = driver.prepare(model, optimizer)
    load, save, log, barrier = driver.load_state, driver.save_state, driver.log, driver.wait_for_everyone
else:
    from lightning import Fabric

    from vissl_tb.integrations.lightning import TensorboardLogger

    logger, ranks = TensorboardLogger(folder), int(os.getenv("WORLD_SIZE", "1"))
    driver = Fabric(accelerator="cpu", strategy="ddp" if ranks > 1 else "auto", devices=ranks, loggers=logger)
    driver.launch()
    model, optimizer = driver.setup(model, optimizer)
    state, log, barrier = (
        {"model": model, "optimizer": optimizer, "logger": logger},
        driver.log_dict,
        driver.barrier,
    )
    load, save = (lambda path: driver.load(path, state)), (lambda path: driver.save(path, state))

if saved:
    load(saved[-1])
    start = int(saved[-1].name[5:])
for step in range(start + 1, 31):
    optimizer.zero_grad()
    driver.backward(loss := (model(torch.ones(4)) - 1).square().sum())
    optimizer.step()
    if step % 2 == 0:
        log({"loss": loss.item(), **({"odd": 1.0} if step == kill_at - 1 else {})}, step)
    if step % 10 == 0:
        save(folder / f"step-{step}")
    if step == kill_at:
        logger.state_dict()  # so that the abandoned steps are on disk
        barrier()
        os.kill(os.getpid(), signal.SIGKILL)
driver.end_training() if kind == "accelerate" else logger.finalize("success")
