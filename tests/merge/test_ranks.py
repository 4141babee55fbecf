"""Merging across real gloo processes."""

import contextlib
import math
import os
import shlex
import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import vissl_tb
from vissl_tb import TensorboardHook, gather_and_merge
from vissl_tb.cluster.ranks import group_store
from vissl_tb.merge import merger

from support import children
from support.children import die, on_ranks
from support.internals import break_store_connection, impatient, set_exchange_full
from support.logs import csv_curve, curves, event_files, raw_points
from support.processes import PROGRAMS, free_port, isolated, run, wait_for


def with_hooks(folder, world_size, body, codes=None, **options):
    """Runs `body(hook, rank)` on each rank, and returns each rank's warnings."""

    def main(rank):
        with TensorboardHook(folder, **{"log_frequency": 1, "timeout_sec": 30, **options}) as hook:
            hook.on_start(0)
            body(hook, rank)
        return children.warnings

    return on_ranks(world_size, main, codes)


@pytest.mark.slow
def test_four_ranks_merge_into_one_file(tmp_path, log_dir):
    def body(hook, rank):
        for step in range(3):
            hook.on_step(step, {"last_stage": 2.0} if rank == 3 else None, tokens=10)
            hook.log(step, {"mean": [1, 5, 100, math.nan][rank]}, weight=[1, 3, 0, 0][rank])
            for reduce in ("sum", "min", "max", None):
                hook.log(step, {f"as_{reduce}": torch.tensor(rank + 1)}, reduce=reduce)
            hook.log(step, [{"a": 1, "b": 2}, {"a": 3, "c": 4}, {}, {}][rank])
            hook.log(step, {"float64": 1 + rank * 2.0**-40})
            if rank == 0:
                hook.log(step, {"only_0": 7})

    assert with_hooks(tmp_path, 4, body, csv=True) == [[]] * 4
    expected = {"last_stage": 2, "mean": 4, "as_sum": 10, "as_min": 1, "as_max": 4, "as_None": 1}
    expected |= {"a": 2, "b": 2, "c": 4, "only_0": 7, "float64": 1}
    assert curves(log_dir) == {tag: [(step, value) for step in range(3)] for tag, value in expected.items()}
    assert csv_curve(log_dir, "float64")[0] == (0, 1 + 1.5 * 2.0**-40)
    assert len(csv_curve(log_dir, "Speed/tokens_per_sec")) == 3
    assert len(event_files(log_dir)) == 1
    assert [path.name for path in (tmp_path / "tb_logs").iterdir()] == ["local"]


@pytest.mark.parametrize("saver", [0, 1])
@pytest.mark.slow
def test_a_flush_on_any_one_rank_covers_the_last_stages_loss(tmp_path, log_dir, saver):
    def body(hook, rank):
        for step in range(5):
            time.sleep(0.1 * (rank == 2))
            hook.on_step(step, {"loss": step} if rank == 2 else None)
            hook.log(step, {"all": rank})
        if rank == saver:
            hook.state_dict()
            assert not children.warnings
        dist.barrier() if saver else time.sleep(3 * bool(rank))
        die()

    with_hooks(tmp_path, 3, body, codes=[-signal.SIGKILL] * 3)
    assert curves(log_dir) == {"loss": [(s, s) for s in range(5)], "all": [(s, 1) for s in range(5)]}


@pytest.mark.slow
def test_a_slow_rank_is_merely_late_and_a_flush_does_not_end_the_step(tmp_path, log_dir):
    def body(hook, rank):
        hook.on_step(0)
        hook.flush()
        if rank == 0:
            hook.log(0, {"accuracy": 0.0})
            with impatient(hook, 2):
                hook.flush()
            assert curves(log_dir) == {}
            hook.on_step(1)
        dist.barrier()
        if rank == 1:
            time.sleep(3)
            hook.log(0, {"accuracy": 1.0})
        dist.barrier()

    warnings = with_hooks(tmp_path, 2, body)
    assert curves(log_dir) == {"accuracy": [(0, 0.5)]}
    assert "'accuracy'" in warnings[0][0] and "rank 1" in warnings[0][0]


@pytest.mark.slow
def test_scoring_old_steps_waits_for_every_rank(tmp_path, log_dir):
    def body(hook, rank):
        for step in (300, 200, 100):
            hook.log(step, {"score": rank})
            time.sleep(0.3 * rank)

    with_hooks(tmp_path, 2, body)
    assert vissl_tb.read_scalars(log_dir)["score"] == [(100, 0.5), (200, 0.5), (300, 0.5)]


@pytest.mark.parametrize("room", [10**6, 5000], ids=["at close", "overflow"])
@pytest.mark.slow
def test_a_dead_rank_costs_a_warning_and_never_gives_a_partial_result(tmp_path, log_dir, room):
    def main(rank):
        merger.ROOM_BYTES, merger.ROOM_BYTES_PER_RANK = room, 0
        with TensorboardHook(tmp_path, log_frequency=1, timeout_sec=3) as hook:
            hook.on_start(0)
            dist.barrier()
            for step in range(100):
                hook.on_step(step, {"loss": rank})
                if step == 1:
                    hook.flush()
                if step == 1 and rank == 2:
                    die()
        return children.warnings

    warnings = on_ranks(3, main, [0, 0, -signal.SIGKILL])
    assert curves(log_dir) == {"loss": [(0, 1.0), (1, 1.0)]}
    assert warnings[0] and all("2 did not report" in warning for warning in warnings[0])


@pytest.mark.slow
def test_the_others_outlive_rank_0(tmp_path):
    def body(hook, rank):
        hook.on_step(0, {"loss": 1})
        hook.flush()
        dist.barrier()
        if rank == 0:
            die()
        time.sleep(0.5)
        for step in range(1, 10):
            hook.on_step(step, {"loss": 1})
            hook.flush()

    (warning,) = with_hooks(tmp_path, 2, body, [-signal.SIGKILL, 0], timeout_sec=3)[1]
    assert "no longer reach" in warning


@pytest.mark.slow
def test_values_that_a_rank_had_to_drop_are_not_merged_without_it(tmp_path, log_dir):
    def body(hook, rank):
        if rank == 0:  # so that all steps are pending at once
            dist.barrier()
        for step in range(9):
            if rank == 1:
                set_exchange_full(hook, step in (2, 3, 7))
            hook.on_step(step, {"loss": rank})
        if rank == 1:
            dist.barrier()

    warnings = with_hooks(tmp_path, 2, body)
    assert curves(log_dir) == {"loss": [(step, 0.5) for step in (0, 1, 4, 5, 6, 8)]}
    assert "rank 1 dropped" in warnings[0][0]


@pytest.mark.slow
def test_ranks_with_no_hook_are_left_out_after_one_warning(tmp_path, log_dir):
    def main(rank):
        if rank == 0:
            with TensorboardHook(tmp_path, timeout_sec=8) as hook:  # the disk gets only the last of it
                hook.on_start(0)
                for step in range(3):
                    hook.log(step, {"loss": 1})
                    hook.flush()
                    assert len(curves(log_dir)["loss"]) == step + 1
        dist.barrier()
        return children.warnings

    (warning,) = on_ranks(3, main)[0]
    assert "ranks 1, 2 started no hook" in warning


@pytest.mark.slow
def test_the_store_does_not_grow_and_the_training_thread_joins_no_collective(tmp_path, log_dir):
    def main(rank):
        store, sizes = group_store(), []
        for start in (0, 1000):  # the second hook must not read the first one's messages
            with TensorboardHook(tmp_path, log_frequency=1, timeout_sec=30) as hook:
                hook.on_start(start)
                for step in range(start, start + 1000):
                    if rank == 1 and step == 0:  # rank 0 runs ahead alone
                        wait_for((tmp_path / "ahead").exists)
                    hook.on_step(step, {"loss": step + rank})
                    if step >= 1000 and step % 200 == 0:
                        hook.flush()
                        dist.barrier()
                        sizes.append(store.num_keys())
                (tmp_path / "ahead").touch()
        return sizes, children.warnings

    sizes, warnings = on_ranks(2, main)[0]
    assert (len(set(sizes)), warnings) == (1, [])
    assert curves(log_dir) == {"loss": [(step, step + 0.5) for step in range(2000)]}


@pytest.mark.slow
def test_ranks_that_end_without_close_after_destroying_the_group(tmp_path, log_dir):
    def main(rank):
        hook = TensorboardHook(tmp_path)
        hook.on_start(0)
        time.sleep(rank)
        hook.log(0, {"loss": rank})
        dist.destroy_process_group()

    on_ranks(2, main)
    assert curves(log_dir) == {"loss": [(0, 0.5)]}


@pytest.mark.slow
def test_gather_and_merge():
    def main(rank):
        own = {
            "a": torch.tensor(rank),
            "deep": {rank % 2: [rank, "é"]},
            **({"c": math.inf} if rank == 2 else {}),
        }
        merged = gather_and_merge(own), gather_and_merge({"n": rank}, sum)
        with pytest.raises(ValueError, match="'x/y' is a dict on rank 1 but a value on rank 0"):
            gather_and_merge({"x": {"y": {"z": 1} if rank == 1 else 1}})
        with pytest.raises(TypeError, match=r"on rank 2: 'x' is a object"):
            gather_and_merge({"x": object() if rank == 2 else 1})
        return merged

    lists = {"a": [0, 1, 2], "deep": {0: [[0, "é"], [2, "é"]], 1: [[1, "é"]]}, "c": [math.inf]}
    assert on_ranks(3, main) == [(lists, {"n": 3})] * 3


def test_gather_and_merge_with_no_group():
    assert gather_and_merge({"a": {"b": torch.tensor(0.5)}}) == {"a": {"b": [0.5]}}


def train(folder, rank, steps=5, tags=("loss",), **options):
    with TensorboardHook(folder, **{"log_frequency": 1, "timeout_sec": 60, **options}) as hook:
        hook.on_start(0)
        for step in range(steps):
            hook.on_step(step, dict.fromkeys(tags, float(rank + step)))


def means(steps=5, world_size=2):
    return [(step, step + (world_size - 1) / 2) for step in range(steps)]


@pytest.mark.parametrize(("loner", "others_wait"), [(0, True), (0, False), (1, True)])
@pytest.mark.slow
def test_one_rank_starts_and_closes_a_hook_by_itself_first(tmp_path, log_dir, loner, others_wait):
    def main(rank):
        if rank == loner:
            with TensorboardHook(tmp_path, timeout_sec=1) as hook:
                hook.on_start(0)
        if others_wait:
            dist.barrier()
        with TensorboardHook(tmp_path, log_frequency=1, timeout_sec=30) as hook:
            hook.on_start(0)
            for step in range(5):
                hook.on_step(step, {"loss": rank + step})
                dist.barrier()

    on_ranks(2, main)
    assert curves(log_dir) == {"loss": means()}


@pytest.mark.slow
def test_hooks_that_differ_only_in_job_id_are_kept_apart(tmp_path):
    def main(rank):
        hooks = {name: TensorboardHook(tmp_path, job_id=name) for name in "ab"}
        for name in "ba" if rank else "ab":
            hooks[name].on_start(0)
        for name, scale in (("a", 1), ("b", 100)):
            hooks[name].log(0, {"loss": scale * rank})
            hooks[name].close()

    on_ranks(2, main)
    assert [curves(tmp_path / "tb_logs" / name)["loss"] for name in "ab"] == [[(0, 0.5)], [(0, 50)]]


@pytest.mark.slow
def test_a_hook_that_was_never_closed_gives_way_and_one_that_rewinds_nothing_does_not_take_over(
    tmp_path, log_dir
):
    def main(rank):
        forgotten = TensorboardHook(tmp_path)
        forgotten.on_start(0)
        forgotten.log(0, {"loss": -1})
        forgotten.flush()
        with TensorboardHook(tmp_path, log_frequency=1) as hook:
            hook.on_start(0)
            for step in range(5):
                hook.on_step(step, {"loss": rank + step})
                if step == 2:
                    hook.flush()
                    with TensorboardHook(tmp_path) as inner:
                        inner.on_start(None)
                        inner.log(2, {"score": rank})

    on_ranks(2, main)
    found = vissl_tb.read_scalars(log_dir)
    assert (found["loss"], found["score"]) == (means(), [(2, 0.5)])


@pytest.mark.parametrize(("late", "steps", "tag_count"), [(0, 1500, 300), (1, 30, 20_000)])
@pytest.mark.slow
def test_many_tags_and_a_late_rank(tmp_path, log_dir, late, steps, tag_count):
    tags = [f"Training/metric_{index}" for index in range(tag_count)]

    def main(rank):
        merger.ROOM_BYTES, merger.ROOM_BYTES_PER_RANK = 4 << 20, 0  # as full as many more ranks would make it
        time.sleep(2 * (rank == late))
        train(tmp_path, rank, steps, tags)
        return children.warnings

    assert on_ranks(3, main) == [[]] * 3
    found = vissl_tb.read_scalars(log_dir)
    assert all(found[tag] == means(steps, 3) for tag in tags)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.slow
def test_a_broken_connection_to_the_store_is_made_again(tmp_path, log_dir, victim):
    def body(hook, rank):
        for step in range(5):
            hook.on_step(step, {"loss": rank + step})
            hook.flush()
            if (rank, step) == (victim, 2):
                break_store_connection(hook)

    assert with_hooks(tmp_path, 2, body) == [[], []]
    assert curves(log_dir) == {"loss": means()}


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.slow
def test_a_rank_that_raises_leaves_no_partial_step(tmp_path, log_dir, culprit):
    def main(rank):
        with contextlib.suppress(KeyError), TensorboardHook(tmp_path, log_frequency=1) as hook:
            hook.on_start(0)
            dist.barrier()
            for step in range(10):
                if (rank, step) == (culprit, 9):
                    raise KeyError
                hook.on_step(step, {"loss": rank + step})
        return children.warnings

    alert, dropped = sorted(on_ranks(2, main)[0], key=lambda it: "steps 9 to 9" in it)
    assert f"rank {culprit}" in alert and "KeyError" in alert
    assert f"steps 9 to 9: rank 0 is closing, and rank {culprit} did not" in dropped
    assert curves(log_dir) == {"loss": means(9)}


@pytest.mark.slow
def test_two_torchrun_agents_log_the_mean_after_a_restart(tmp_path, log_dir):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=3",
        "--rdzv-id=job",
    ]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    command += ["--monitor-interval=0.5", str(PROGRAMS / "elastic_job.py"), str(tmp_path)]
    agent = shlex.join(command)
    script = f"{agent} & first=$!; {agent} && wait $first"
    run(*isolated(), "sh", "-c", script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert sorted(path.name for path in tmp_path.glob("finished-*")) == ["finished-0", "finished-1"]
    assert curves(log_dir) == {"loss": means(20)}


def test_a_gather_uses_the_device_that_its_group_is_bound_to(monkeypatch):
    def note(parts, tensor):
        raise KeyError(tensor.device.type)

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "all_gather", note)
    group = SimpleNamespace(bound_device_id=torch.device("meta"), size=lambda: 2)
    monkeypatch.setattr("vissl_tb.training.gather.process_group", lambda: group)
    with pytest.raises(KeyError, match="meta"):
        gather_and_merge({"a": 1})


@pytest.mark.slow
def test_a_store_in_a_file_does_not_grow(tmp_path, log_dir):
    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.barrier()
        size = (tmp_path / "store").stat().st_size
        train(tmp_path, rank, steps=200)
        grown = (tmp_path / "store").stat().st_size - size
        dist.barrier()
        return grown, children.warnings

    assert [child.result() for child in [children.Child(main, rank) for rank in range(2)]] == [(0, [])] * 2
    assert curves(log_dir) == {"loss": means(200)} and (tmp_path / ".store.vissl_tb").stat().st_size < 2000


@pytest.mark.slow
def test_threads_that_log_one_step_at_different_times_get_the_mean(tmp_path, log_dir):
    def body(hook, rank):
        for step in range(20):
            hook.on_step(step, {"loss": 1.0})
            if step == 2 + 15 * rank:
                (scorer := threading.Thread(target=hook.log, args=(1, {"accuracy": rank}))).start()
                scorer.join()
            time.sleep(0.03)
            dist.barrier()

    assert with_hooks(tmp_path, 2, body) == [[], []]
    assert raw_points(log_dir, "accuracy") == [(1, 0.5)]


@pytest.mark.slow
@pytest.mark.parametrize("others", ["save too", "wait", "go on"])
def test_a_point_of_rank_0_alone_is_kept_or_the_save_names_the_remedy(tmp_path, log_dir, others):
    def main(rank):
        hook = TensorboardHook(tmp_path, log_frequency=1, timeout_sec=3)
        hook.on_start(0)
        hook.on_step(0, {"loss": 1.0})
        if rank == 0:
            hook.log(0, {"accuracy": 0.5})
        if rank == 0 or others == "save too":
            hook.state_dict()
        elif others == "go on":
            hook.on_step(1, {"loss": 1.0})
        is_kept = rank or "accuracy" in curves(log_dir)
        dist.barrier()
        return is_kept or any("reduce=None" in warning for warning in children.warnings)

    assert all(on_ranks(2, main))
