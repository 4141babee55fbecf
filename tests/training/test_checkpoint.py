import itertools
import os
import pickle
import signal
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from vissl_tb import AtomicCheckpointer, SampleTable, TensorboardHook, load_config
from vissl_tb.testing import fake_job

from support.children import Child, die_at_call, on_ranks
from support.processes import DEMO_CONFIG
from support.sharding import fully_shard


def save(folder, number, name, die_at=None):
    die_at_call(die_at, (os, "fsync"), (os, "replace"), (torch, "save"))
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.weight, number)
    AtomicCheckpointer(model, folder, hook=TensorboardHook(folder)).save(name, number=number)
    return True


@pytest.mark.slow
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
    assert not list(tmp_path.glob(".*"))


def test_only_rank_0_saves(tmp_path):
    with fake_job(rank=1, world_size=2):
        AtomicCheckpointer(torch.nn.Linear(1, 1), tmp_path).save("model")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sharded_model_is_refused_at_once(tmp_path):
    def main(rank):
        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ValueError, match=r"weight is sharded.*torch\.distributed\.checkpoint"):
            AtomicCheckpointer(model, tmp_path)

    on_ranks(2, main)


def test_numpys_values_and_our_own_config_load(tmp_path, warned):
    def checkpointer():
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step + 1))
        return AtomicCheckpointer(model, tmp_path, optimizer=optimizer, schedule=schedule)

    cfg = load_config(DEMO_CONFIG)
    checkpointer().save("latest", generator=np.random.get_state(), cfg=cfg, best=np.float32(0.5))
    extra = checkpointer().resume_or_load("")
    assert (extra["cfg"], extra["cfg"].DEMO.STEPS, extra["best"]) == (cfg, 600, 0.5)
    assert extra["generator"][1].tolist() == np.random.get_state()[1].tolist()
    assert not warned() and np.ndarray not in torch.serialization.get_safe_globals()


def test_what_could_not_be_loaded_is_reported_when_it_is_saved(tmp_path, warned):
    checkpointer = AtomicCheckpointer(torch.nn.Linear(1, 1), tmp_path)
    checkpointer.save("latest", odd=Fraction(1, 3))
    assert warned("fractions.Fraction")
    with pytest.raises(pickle.UnpicklingError):
        checkpointer.resume_or_load("")


@pytest.mark.slow
def test_two_processes_that_save_one_name_publish_one_whole_checkpoint(tmp_path):
    def save_often(number):
        for _ in range(15):
            AtomicCheckpointer(torch.nn.Identity(), tmp_path).save(
                "latest", data=torch.full((1 << 20,), number)
            )
            assert len(torch.load(tmp_path / "latest.pth", weights_only=True)["data"].unique()) == 1

    for child in [Child(save_often, number) for number in (1, 2)]:
        child.result()


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("s3://bucket/x")])
@pytest.mark.parametrize(
    "make", [TensorboardHook, SampleTable, partial(AtomicCheckpointer, torch.nn.Identity())]
)
def test_a_url_is_refused(make, url):
    with pytest.raises(ValueError, match="not a URL"):
        make(url)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 cannot remove single safe globals")
def test_a_save_never_takes_away_the_types_that_the_program_has_allowed(tmp_path):
    def main():
        def look(frame, event, argument):  # as another thread might, between any two calls
            seen.add(Fraction in torch.serialization.get_safe_globals())

        seen, checkpointer = set(), AtomicCheckpointer(torch.nn.Identity(), tmp_path)
        torch.serialization.add_safe_globals([Fraction, np.ndarray])
        sys.setprofile(look)
        checkpointer.save("latest")
        sys.setprofile(None)
        return seen, np.ndarray in torch.serialization.get_safe_globals()

    assert Child(main).result() == ({True}, True)


@pytest.mark.parametrize("resume_point", [True, False])
def test_a_copy_of_the_best_model_need_not_be_a_resume_point(tmp_path, warned, resume_point):
    AtomicCheckpointer(torch.nn.Identity(), tmp_path).save("latest", next_step=5)
    checkpointer = AtomicCheckpointer(torch.nn.Identity(), tmp_path)
    checkpointer.resume_or_load("")
    checkpointer.save("best", resume_point=resume_point)
    assert checkpointer.resume_or_load("") == ({} if resume_point else {"next_step": 5})
    assert (tmp_path / "best.pth").exists() and len(warned("lacks next_step")) == resume_point
