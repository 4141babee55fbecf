"""Ordinary use, with the default settings, gives the right number and loses nothing."""

import json
import random
import time
from collections import defaultdict

import numpy as np
import pytest
import torch

import vissl_tb
from vissl_tb import AtomicCheckpointer, TensorboardHook
from vissl_tb.common.records import RankScalars
from vissl_tb.log.write.step_reducer import StepReducer
from vissl_tb.testing import fake_job

from support.children import Child, on_ranks
from support.commands import command
from support.logs import csv_curve, curves, histogram_steps

REDUCTIONS = {"mean": np.average, "sum": np.sum, "min": np.min, "max": np.max}


def random_calls(seed, rank):
    """Return a rank's calls, as (step, how, metrics, weight). Each rank makes another number of them."""
    rng, calls = random.Random(f"{seed} {rank}"), []
    for step in range(23):
        for _ in range(rng.choice([1, 1, 3])):
            rare = {"rare": rng.random()} if step % 10 == 7 else {}
            calls.append((step, "on_step", {"loss": rng.random(), **rare}, rng.randint(1, 9)))
        for _ in range(rng.choice([0, 1, 4, 300]) if step % 4 == 3 else 0):
            how = rng.choice(list(REDUCTIONS))
            metrics = {f"{how}/{name}": rng.random() for name in rng.sample("abc", rng.randint(1, 3))}
            calls.append((step, how, metrics, rng.randint(0, 3)))
            calls += [(step, rng.choice(["flush", "pause"]), {}, 0)] * (rng.random() < 0.01)
    return calls


def make_calls(folder, seed, rank=0):
    with TensorboardHook(folder, csv=True, aggregate=["max"]) as hook:
        hook.on_start(0)
        for step, how, metrics, weight in random_calls(seed, rank):
            if how == "on_step":
                hook.on_step(step, metrics, batch_size=weight)
            elif how == "flush":
                hook.writer.flush()
            elif how == "pause":
                time.sleep(0.06)
            else:
                hook.log(step, metrics, weight=weight, reduce=how)


def numpy_model(seed, world_size):
    given = defaultdict(list)
    for step, _, metrics, weight in (it for rank in range(world_size) for it in random_calls(seed, rank)):
        for tag, value in metrics.items():
            given[tag, step] += [(value, weight)] * (weight > 0)
    expected, losses = defaultdict(list), []
    for (tag, step), pairs in sorted(item for item in given.items() if item[1]):
        values, weights = zip(*pairs, strict=True)
        reduction = REDUCTIONS.get(tag.partition("/")[0], np.average)
        value = reduction(values, weights=weights) if reduction is np.average else reduction(values)
        losses += [value] * (tag == "loss")
        if tag != "loss" or step in (0, 10, 20, 22):
            expected[tag].append((step, value))
    windows = {0: losses[:1], 10: losses[1:11], 20: losses[11:21], 22: losses[21:]}
    return {**expected, "loss/max": [(step, max(window)) for step, window in windows.items()]}


@pytest.mark.parametrize("world_size", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_random_calls_give_what_numpy_gives(tmp_path, world_size):
    seeds = range(8)

    def main(rank):
        for seed in seeds:
            make_calls(tmp_path / str(seed), seed, rank)

    main(0) if world_size == 1 else on_ranks(world_size, main)
    for seed in seeds:
        log = tmp_path / str(seed) / "tb_logs" / "local"
        expected, readers = numpy_model(seed, world_size), (curves(log), vissl_tb.read_scalars(log))
        assert len(expected) > 2
        for tag, curve in expected.items():
            for found in (*(it[tag] for it in readers), csv_curve(log, tag)):
                np.testing.assert_allclose(found, curve, rtol=1e-6, err_msg=f"{tag} of seed {seed}")


def test_a_steps_calls_take_no_room():
    reducer = StepReducer()
    for number in range(10_000):
        assert reducer.add([RankScalars(3, 0.0, ("a",), (float(number),))], now=0.0) == []
    (record,) = reducer.release()
    assert record.values == [pytest.approx(4999.5)]


def test_with_no_reduction_the_last_value_counts(started, log_dir, warned):
    with started() as hook:
        for value in (1, 2, 3):
            hook.log(0, {"a": value}, reduce=None)
            hook.flush()
    assert (curves(log_dir), warned()) == ({"a": [(0, 3)]}, [])


def test_jumping_steps_and_rare_tags_are_written_alike_after_a_resume(tmp_path):
    def train(folder, first, end, state=None):
        hook = TensorboardHook(folder, log_frequency=1000)
        hook.load_state_dict(state or hook.state_dict())
        with pytest.raises(MemoryError), hook:
            hook.on_start(first * 384)
            for batch in range(first, end):
                hook.on_step(batch * 384, {"loss": 1.0, **({"rare": 2.0} if batch % 4 == 0 else {})})
                state = hook.state_dict() if batch == 15 else state
            raise MemoryError
        return state

    train(tmp_path / "unbroken", 0, 40)
    train(tmp_path / "resumed", 16, 40, train(tmp_path / "resumed", 0, 25))
    unbroken, resumed = (curves(tmp_path / name / "tb_logs" / "local") for name in ("unbroken", "resumed"))
    assert [step // 1000 for step, _ in unbroken["loss"]] == list(range(15)) and len(unbroken["rare"]) > 6
    assert resumed == unbroken


@pytest.mark.parametrize("order", ["on_step last", "on_step first", "first step skipped"])
def test_the_rate_and_the_gradients_are_those_that_the_optimizer_used(tmp_path, log_dir, warned, order):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    with TensorboardHook(tmp_path, log_frequency=1, log_norms_every_n_iters=1) as hook:
        hook.on_start(0, model=model, optimizer=optimizer)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.tensor([step + 1.0])).sum().backward()
            if order == "on_step first":
                hook.on_step(step)
            if step or order != "first step skipped":
                optimizer.step()
                optimizer.param_groups[0]["lr"] /= 2
                optimizer.zero_grad()
            if order != "on_step first":
                hook.on_step(step)
    found, rates = (
        curves(log_dir),
        [1, 1, 0.5, 0.25] if order == "first step skipped" else [1, 0.5, 0.25, 0.125],
    )
    assert found["Training/Learning_rate"] == list(enumerate(rates))
    assert found["Training/Gradient_norm"] == [(step, step + 1) for step in range(4)]
    assert (histogram_steps(log_dir, "Gradients/weight"), warned()) == ([0], [])
    assert not optimizer._optimizer_step_pre_hooks


def test_the_gradients_of_a_closure_are_those_of_its_own_step(tmp_path, log_dir):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def closure():
        optimizer.zero_grad()
        model(torch.tensor([step + 1.0])).sum().backward()

    with TensorboardHook(tmp_path, log_frequency=1, log_norms_every_n_iters=1) as hook:
        hook.on_start(0, model=model, optimizer=optimizer)
        for step in range(4):
            optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)
            hook.on_step(step)
    assert curves(log_dir)["Training/Gradient_norm"] == [(step, step + 1) for step in range(4)]


def test_changed_hyperparameters_are_shown_with_their_step(started, tmp_path, warned):
    for rate, steps in ((0.1, range(10)), (0.001, range(10, 20))):
        with started(steps[0]) as hook:
            hook.log_hparams({"lr": rate})
            hook.log_hparams({"depth": 3})
            for step in steps:
                hook.on_step(step)
    assert json.loads(command("runs", tmp_path, "--json"))[0]["hparams"] == {"lr": 0.001, "depth": 3}
    told = command("why", tmp_path)
    assert told.count("changed at") == told.count("changed at step 10: lr from 0.1 to 0.001\n") == 1
    assert not warned()


@pytest.mark.parametrize("job_ids", ["111", "123"])
def test_hyperparameters_that_no_step_has_used_do_not_count(tmp_path, job_ids):
    for job_id, rate, steps in zip(
        job_ids, (1, 2, 3), (range(10), range(10, 20), range(20, 20)), strict=True
    ):
        with TensorboardHook(tmp_path, job_id=job_id) as hook:
            hook.log_hparams({"lr": rate})
            hook.on_start(steps.start)
            for step in steps:
                hook.on_step(step, {"loss": 1.0})
    (group,) = json.loads(command("runs", tmp_path, "--group-by=lr", "--json"))
    assert group["group"] == {"lr": 2}
    assert "at step 10: lr from 1 to 2\n" in command("why", tmp_path)


def test_a_rate_that_a_resume_has_reset_is_told(started, tmp_path, warned):
    for steps in (range(30), range(20, 25)):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1.0)
        with TensorboardHook(tmp_path) as hook:
            hook.on_start(steps[0], optimizer=optimizer)
            for step in steps:
                hook.on_step(step, {"loss": 1.0})
                optimizer.param_groups[0]["lr"] *= 0.9
    assert len(warned("'Training/Learning_rate' is 1 at step 20")) == 1


def test_a_branch_keeps_its_checkpoints_apart(tmp_path):
    def train(end, weight, source="", branch=""):
        model, hook = torch.nn.Linear(1, 1), TensorboardHook(tmp_path, branch=branch)
        checkpointer = AtomicCheckpointer(model, tmp_path, hook=hook)
        start = checkpointer.resume_or_load(source).get("next_step", 0)
        for step in range(start + 1, end + 1):
            torch.nn.init.constant_(model.weight, weight)
            checkpointer.save(f"step{step}", next_step=step)
        return start, model.weight.item()

    source = str(tmp_path / "step2.pth")
    assert [train(5, 1), train(4, 2, source, "a/b"), train(0, 0, source, "a/b")] == [(0, 1), (2, 2), (4, 2)]
    assert [train(0, 0), train(0, 0, branch="new")] == [(5, 1), (5, 1)]
    assert sorted(path.name for path in tmp_path.glob("branches/*/*.pth")) == ["step3.pth", "step4.pth"]


def test_a_task_with_a_folder_of_its_own_logs_there_and_resumes(tmp_path):
    def task(rank, folder, start):
        with fake_job(rank=rank, world_size=3), TensorboardHook(tmp_path / folder) as hook:
            checkpointer = AtomicCheckpointer(torch.nn.Linear(1, 1), tmp_path / folder, hook=hook)
            assert checkpointer.resume_or_load("").get("next_step", 0) == start
            hook.on_start(start)
            hook.log(start, {"rank": rank})
            checkpointer.save(f"rank{rank}", next_step=start + 1)

    for arguments in ((0, "shared", 0), (2, "shared", 1), (1, "own", 0), (1, "own", 1)):
        Child(task, *arguments).result()
    assert curves(tmp_path / "shared/tb_logs/1234") == {"rank": [(0, 0)]}
    assert curves(tmp_path / "own/tb_logs/1234") == {"rank": [(0, 1), (1, 1)]}
    assert {str(it.relative_to(tmp_path)) for it in tmp_path.glob("*/*.pth")} == {
        "shared/rank0.pth",
        "own/rank1.pth",
    }


@pytest.mark.slow
def test_a_process_group_that_is_made_after_on_start_is_joined(tmp_path, log_dir):
    def main(rank):
        import os

        os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
        with TensorboardHook(tmp_path) as hook:
            hook.log_hparams({"lr": 1})
            hook.on_start(0)
            torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
            hook.on_step(0, {"loss": rank})

    for child in [Child(main, rank) for rank in range(2)]:
        child.result()
    assert curves(log_dir) == {"loss": [(0, 0.5)]}
    (job,) = json.loads(command("runs", tmp_path, "--json"))
    assert (job["restarts"], job["hparams"]) == (0, {"lr": 1})


def test_keys_are_filled_into_folders(tmp_path):
    text = "ROOT: a/b\nMODEL: {NAME: org/net}\nLR: 0.1\nCHECKPOINT:\n  DIR: ${ROOT}/${MODEL.NAME}/lr=${%s}\n"
    (tmp_path / "a.yaml").write_text(text % "LR")
    assert vissl_tb.load_config(tmp_path / "a.yaml", ["LR=0.5"]).CHECKPOINT.DIR == "a/b/org%2Fnet/lr=0.5"
    for key, complaint in (("RL", "no such key"), ("MODEL", "a section"), ("CHECKPOINT.DIR", "leads back")):
        (tmp_path / "a.yaml").write_text(text % key)
        with pytest.raises(vissl_tb.ConfigError, match=complaint):
            vissl_tb.load_config(tmp_path / "a.yaml")
