"""A researcher's project, to launch sweeps from."""

import subprocess

from vissl_tb import read_dataframe

CONFIG = """\
ENTRYPOINT: train:main
LOG_FREQUENCY: 1
CHECKPOINT: {DIR: out}
HOOKS: {TENSORBOARD_SETUP: {USE_TENSORBOARD: true}}
LR: 0.1
SEED: 0
STEPS: 20
NOTE: none
HF_TOKEN: hunter2-is-a-secret
"""
MODEL = "def loss(step, lr, seed):\n    return (seed + 1) / (1 + lr * step)\n"
# A file `crash-LR-SEED` makes that job raise at step 12, and while `hold` exists, all wait at step 7.
TRAIN = """\
import time
from pathlib import Path

import vissl_tb
from model import loss


def main(cfg):
    saved = Path(cfg.CHECKPOINT.DIR, "step")
    start = int(saved.read_text()) if saved.exists() else 0
    with vissl_tb.TensorboardHook.from_config(cfg) as hook:
        hook.on_start(start, max_steps=cfg.STEPS)
        for step in range(start, cfg.STEPS):
            while step == 7 and Path("hold").exists():
                Path(cfg.CHECKPOINT.DIR, "waiting").touch()
                time.sleep(0.1)
            if step == 12 and Path(f"crash-{cfg.LR}-{cfg.SEED}").exists():
                raise MemoryError("no room")
            hook.on_step(step, {"loss": loss(step, cfg.LR, cfg.SEED)})
            if step % 5 == 4:
                hook.flush()
                saved.write_text(str(step + 1))
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make_project(folder):
    write(folder, {"job.yaml": CONFIG, "model.py": MODEL, "train.py": TRAIN})
    return folder


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(
        ["git", "-C", folder, *identity, *words], check=True, capture_output=True, text=True
    ).stdout


def commit_all(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "all")
    return git(folder, "rev-parse", "HEAD").strip()


def unbroken_loss(lr, seed, steps=20):
    return [(seed + 1) / (1 + lr * step) for step in range(steps)]


def loss_by_experiment(folder):
    frame = read_dataframe(folder)
    frame = frame[frame.tag == "loss"].sort_values("step")
    return {name: list(rows.value) for name, rows in frame.groupby("experiment", observed=True)}
