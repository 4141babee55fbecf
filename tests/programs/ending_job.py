"""ending_job.py WAY FOLDER: logs a few points in one way, and ends as $ENDING says."""

import contextlib
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch

import vissl_tb

way, ending = sys.argv[1], os.environ["ENDING"]
folder = Path(sys.argv[2], ending)


class EarlyStopping(Exception):
    pass


def open_log():
    """Return a context manager, and functions that log a step, flush and close."""
    if way == "hook":
        hook = vissl_tb.TensorboardHook(folder)
        hook.on_start(0)
        return hook, lambda step: hook.log(step, {"loss": 1.0}), hook.flush, hook.close
    if way == "accelerate":
        from vissl_tb.integrations.accelerate import TensorboardTracker

        tracker = TensorboardTracker(folder)
        stack = contextlib.ExitStack()
        stack.callback(tracker.finish)
        return stack, lambda step: tracker.log({"loss": 1.0}, step), tracker.state_dict, tracker.finish
    if way == "tensorboardX":
        from tensorboardX import SummaryWriter
    elif way == "torch":
        from torch.utils.tensorboard import SummaryWriter
    else:
        from vissl_tb import SummaryWriter
    writer = SummaryWriter(str(folder))
    return writer, lambda step: writer.add_scalar("loss", 1.0, step), writer.flush, writer.close


def end():
    if ending.startswith("raise"):
        raise ValueError("bad sample")
    if ending.startswith("sys.exit"):
        sys.exit(3)
    if ending == "early stopping":
        raise EarlyStopping
    numbers = {"ctrl-c": signal.SIGINT, "term": signal.SIGTERM, "kill": signal.SIGKILL}
    if number := numbers.get(ending.removeprefix("guarded ")):
        signal.raise_signal(number)


def train(*rank):
    block, log, flush, close = open_log()
    for step in range(3):
        log(step)
    flush()
    if ending in ("with", "raise in with", "inside an except"):
        with block:
            end()
    elif ending.endswith("finally"):
        try:
            end()
        finally:
            close()
    elif ending == "early stopping":
        try:
            end()
        except EarlyStopping:
            close()
    elif ending == "guarded term":
        with vissl_tb.PreemptionGuard():
            end()
    else:
        end()
        if ending == "close":
            close()


signal.signal(signal.SIGINT, signal.default_int_handler)
if ending == "raise in a child":
    (child := multiprocessing.get_context("fork").Process(target=train)).start()
    child.join()
elif ending == "raise under spawn":
    torch.multiprocessing.start_processes(train, start_method="fork")
elif ending == "inside an except":
    try:
        torch.load(folder / "missing")
    except FileNotFoundError:
        train()
else:
    train()
