"""A training loop with one fault on rank 1, for real ranks and for a real scheduler."""

import json
import math
import time

import torch
import torch.distributed as dist

import vissl_tb
from vissl_tb.health import slow_ranks

from support.children import die
from support.commands import command


def stuck_in_the_loader(folder):
    while not (folder / "go").exists():
        time.sleep(0.5)


def evaluate(seconds):
    model, deadline = torch.nn.TransformerEncoderLayer(32, 2, 32), time.monotonic() + seconds
    while time.monotonic() < deadline:
        model(torch.ones(64, 4, 32))


def train(folder, fault, steps=40, **options):
    rank, slow_ranks.SLOW_FOR_SEC = dist.get_rank(), 1.5
    with vissl_tb.TensorboardHook(folder, **{"stall_after_sec": 4, **options}) as hook:
        hook.on_start(0, max_steps=steps)
        loss = 1.0
        for step in range(steps):
            strikes = (rank, step) == (1, 13)
            with hook.section("data"):
                time.sleep(0.1 if (fault, rank) == ("slow", 1) else 0.02)
                if strikes and fault == "hang":
                    stuck_in_the_loader(folder)
            if strikes and fault == "exception":
                raise MemoryError("out of **memory** \x1b[31m<b>")
            if step == 13 and fault == "shared bug":
                raise MemoryError
            if strikes and fault == "return":
                return
            if strikes and fault == "kill":
                die()
            if (rank, step, fault) == (0, 13, "evaluation"):
                evaluate(7)
            own = math.nan if strikes and fault == "nan" else loss
            dist.all_reduce(total := torch.tensor(own))
            hook.on_step(step, {"loss": own})
            loss = total.item() / dist.get_world_size()


def job_in(folder):
    return json.loads(command("runs", folder, "--json"))[0]


def blamed(folder):
    return [(alert["kind"], alert["ranks"]) for alert in job_in(folder)["alerts"]]
