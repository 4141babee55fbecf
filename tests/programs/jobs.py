"""Entry points for `vissl-tb launch` and `drill`."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import vissl_tb
from vissl_tb.demo import train


def greet(cfg):
    total = torch.ones(1)
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {int(total)}")
    if cfg.get("MODE") == "raise" and dist.get_rank() == 1:
        raise KeyError("the culprit")
    if cfg.get("MODE") == "die" and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if cfg.get("MODE") in ("raise", "sleep"):
        helper = subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True
        )
        Path(cfg.CHECKPOINT.DIR, f"pids-{dist.get_rank()}").write_text(
            f"{os.getppid()} {os.getpid()} {helper.pid}"
        )
        time.sleep(300)
    dist.barrier()


def count(cfg):
    """Logs through `open_writer`, with the flaw that `MODE` names."""
    mode, saved = cfg.get("MODE"), Path(cfg.CHECKPOINT.DIR, "step")
    start = int(saved.read_text()) if saved.exists() else 0
    with vissl_tb.open_writer(cfg.CHECKPOINT.DIR, start_step=start) as writer:
        for step in range(start, 0 if mode == "silent" else 60):
            value = random.random() if mode == "random" else 1 + 1e-5 * start * (mode == "rounding")
            if mode == "bulk":
                writer.add_scalars("value", {"a": value}, step)  # not a call at which the drill kills
            else:
                writer.add_scalar("value", value, step)
            if step % 10 == 9 and mode != "unsaved":
                saved.write_text(str(step + (6 if mode == "skipping" else 1)))


def faulty(cfg):
    from support import health

    health.train(Path(cfg.CHECKPOINT.DIR), cfg.FAULT, steps=70, log_frequency=2)


def forgetful_demo(cfg):
    """The demo, with the optimizer left out of its checkpoints."""
    real = vissl_tb.AtomicCheckpointer
    vissl_tb.AtomicCheckpointer = lambda *arguments, optimizer, **parts: real(*arguments, **parts)
    train.main(cfg)


def patient_demo(cfg):
    """The demo, which in its first attempt stays at step 120 until it gets a signal."""
    waiting = Path(cfg.CHECKPOINT.DIR, "waiting")
    is_first, on_step = not waiting.exists(), vissl_tb.TensorboardHook.on_step

    def slow_on_step(hook, step, *arguments, **keywords):
        on_step(hook, step, *arguments, **keywords)
        if is_first and step == 120:
            hook.flush()
            waiting.touch()
            while not vissl_tb.PreemptionGuard._latest_signal:
                time.sleep(0.05)

    vissl_tb.TensorboardHook.on_step = slow_on_step
    dist.barrier()
    train.main(cfg)


if __name__ == "__main__":  # under torchrun
    dist.init_process_group("gloo")
    patient_demo(vissl_tb.load_config(sys.argv[1], sys.argv[2:]))
    dist.destroy_process_group()
