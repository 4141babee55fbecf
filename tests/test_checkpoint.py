import itertools
import os
import signal

import torch

from vissl_tb import AtomicCheckpointer, TensorboardHook
from vissl_tb.testing import fake_job

from support.children import Child, die_at_call


def save(folder, number, name, die_at=None):
    die_at_call(die_at, (os, "fsync"), (os, "replace"), (torch, "save"))
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.weight, number)
    AtomicCheckpointer(model, folder, hook=TensorboardHook(folder)).save(name, number=number)
    return True


def test_a_kill_at_any_point_leaves_a_whole_checkpoint(tmp_path):
    for name in ("first", "second"):
        outcomes = set()
        for die_at in itertools.count():
            Child(save, tmp_path, 1, "first").result()
            child = Child(save, tmp_path, 2, name, die_at)
            if child.result(code=None):
                break
            assert child.process.exitcode == -signal.SIGKILL
            model = torch.nn.Linear(1, 1)
            extra = AtomicCheckpointer(model, tmp_path, hook=TensorboardHook(tmp_path)).resume_or_load("")
            assert model.weight.item() == extra["number"]
            outcomes.add(extra["number"])
        assert outcomes == {1, 2}


def test_only_rank_0_saves(tmp_path):
    with fake_job(rank=1, world_size=2):
        AtomicCheckpointer(torch.nn.Linear(1, 1), tmp_path).save("model")
    assert not list(tmp_path.iterdir())
