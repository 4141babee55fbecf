import copy
import json
import math
import pickle
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from vissl_tb import TensorboardHook, read_scalars
from vissl_tb.testing import fake_job

from support.commands import command
from support.logs import csv_curve, curves, event_files


def test_construction_touches_nothing_and_pickles(tmp_path):
    threads = threading.active_count()
    hook = pickle.loads(pickle.dumps(TensorboardHook(tmp_path / "new")))
    assert list(hook.state_dict()) == ["state"]
    assert threading.active_count() <= threads
    assert not list(tmp_path.iterdir())


def test_a_disabled_hook_does_nothing(tmp_path):
    with TensorboardHook.from_config({"CHECKPOINT": {"DIR": tmp_path}}) as hook:
        hook.load_state_dict(hook.state_dict())
        hook.on_start(0)
        hook.on_step(0, {"loss": 1.0})
        hook.log(0, {"loss": 1.0})
        hook.log_hparams({"lr": 1})
        hook.writer.add_text("a", "b")
        hook.flush()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create, lambda cfg: {"config": cfg}])
def test_from_config_takes_any_mapping(tmp_path, log_dir, wrap):
    setup = {"USE_TENSORBOARD": True, "CSV": "true"}
    cfg = {"LOG_FREQUENCY": 2, "CHECKPOINT": {"DIR": str(tmp_path)}, "HOOKS": {"TENSORBOARD_SETUP": setup}}
    with TensorboardHook.from_config(wrap({**cfg, "OWN": "${unresolvable}"})) as hook:
        hook.on_start(0)
        for step in range(4):
            hook.on_step(step, {"loss": 0.1})
    assert csv_curve(log_dir, "loss") == [(0, 0.1), (2, 0.1), (3, 0.1)]


@pytest.mark.parametrize(
    "option", [{"log_frequency": 0}, {"timeout_sec": -1}, {"csv": "maybe"}, {"job_id": ""}]
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        TensorboardHook(tmp_path, **option)


def test_a_misspelt_option_gets_the_nearest(tmp_path):
    with pytest.raises(TypeError, match="did you mean log_frequency"):
        TensorboardHook(tmp_path, log_frequence=1)


def test_only_the_primary_rank_makes_a_writer_or_a_file(tmp_path, monkeypatch):
    for rank in (3, 2, 1, 0):
        assert not list(tmp_path.iterdir())
        with fake_job("slurm", 77), TensorboardHook(tmp_path) as hook, monkeypatch.context() as torchrun:
            torchrun.setenv("RANK", str(rank))
            hook.on_start(0)
            hook.writer.add_scalar("rank", rank, 0)
            assert isinstance(hook.writer, SummaryWriter) == (rank == 0)
            assert hook.log_dir == tmp_path / "tb_logs" / "77"
    assert curves(hook.log_dir) == {"rank": [(0, 0.0)]}
    assert len(event_files(hook.log_dir)) == 1


def test_a_standalone_evaluator_logs_on_any_rank_and_supersedes_nothing(started, tmp_path):
    for step in (10, 20):
        with fake_job("slurm", 77, 1, 2), started(None, standalone=True, run_name="eval") as hook:
            hook.log(step, {"accuracy": 1.0})
    assert curves(tmp_path / "tb_logs" / "77" / "eval") == {"accuracy": [(10, 1.0), (20, 1.0)]}


def test_ids_and_names_stay_one_path_component(tmp_path):
    ids = ["../up", "a/b", "a_b", "a%2Fb", ".", "..", "12[3].srv", "x" * 300, "x" * 301, "tfevents", "ƒ", "f"]
    folders = [TensorboardHook(tmp_path, job_id=job_id).log_dir for job_id in ids]
    assert len(set(folders)) == len(ids)
    for folder in folders:
        folder.mkdir(parents=True)
        assert folder.resolve().parent == tmp_path / "tb_logs"


def test_a_shared_log_root_keeps_folders_of_one_name_apart(tmp_path):
    first, second = (
        TensorboardHook(tmp_path / it / "ckpt", log_root=tmp_path / "all").log_dir for it in "ab"
    )
    assert first != second
    assert first.parent.name.startswith("ckpt-")
    assert (first.parents[1], first.name) == (tmp_path / "all", "local")


@pytest.mark.parametrize("follow", [False, True])
def test_a_new_job_that_loads_a_checkpoint(tmp_path, follow, warned):
    state = None
    for job_id, steps in ((100, range(5)), (200, range(5, 8)), (300, range(8, 9))):
        with fake_job("slurm", job_id), TensorboardHook(tmp_path, follow_checkpoint=follow) as hook:
            if state:
                hook.load_state_dict(state)
            hook.on_start(steps[0])
            for step in steps:
                hook.log(step, {"loss": 1})
            state = hook.state_dict()
    lengths = {log.name: len(curves(log)["loss"]) for log in (tmp_path / "tb_logs").iterdir()}
    assert lengths == ({"100": 9} if follow else {"100": 5, "200": 3, "300": 1})
    assert not warned()


def test_validation_at_the_checkpoints_step_stays(started, log_dir, warned):
    with started(0) as hook:
        hook.log(100, {"accuracy": 0.5})
        hook.log(150, {"accuracy": 0.75})
    with started(101) as hook:
        hook.log(100, {"accuracy": 0.5})  # as frameworks do that evaluate on resuming
    assert curves(log_dir) == {"accuracy": [(100, 0.5)]}
    assert not warned()


def test_each_way_to_break_the_promise_warns_once(started, tmp_path, log_dir, warned):
    with started(0) as hook:
        for step in range(10):
            hook.log(step, {"loss": 1.0})
            hook.log(step, {"loss": 2.0})
        state = hook.state_dict()
    assert curves(log_dir) == {"loss": [(step, 1.5) for step in range(10)]}
    with TensorboardHook(tmp_path) as hook:
        hook.load_state_dict(state)
        hook.on_start(9)
        hook.log(2, {"epoch_loss": 1.0})
        hook.log(3, {"epoch_loss": 1.0})
    assert curves(log_dir)["epoch_loss"] == [(2, 1.0), (3, 1.0)]
    started(0).close()
    started(500).close()
    for text in (
        "hides points up to step 9",
        "starts from the beginning",
        "gap",
    ):
        assert len(warned(text)) == 1, text


def test_odd_hyperparameters_are_the_same_in_each_attempt(started, tmp_path):
    for step, rate in enumerate((0.1, 0.2)):
        with started(step) as hook:
            hook.log_hparams({"lr": rate, "activation": nn.ReLU, "thing": object(), "seed": 2**63 + 1})
            hook.on_step(step)
    assert ": lr from 0.1 to 0.2\n" in command("why", tmp_path)


def test_values_keep_their_true_size_and_are_read_at_the_call(started, log_dir):
    changing = torch.tensor([3.0], requires_grad=True)
    values = {
        "bf16_large": (torch.tensor(2.0**17, dtype=torch.bfloat16), 2.0**17),
        "bf16_small": (torch.tensor(2.0**-30, dtype=torch.bfloat16), 2.0**-30),
        "fp16": (torch.tensor(0.5, dtype=torch.float16), 0.5),
        "float64": (torch.tensor(0.1, dtype=torch.float64), 0.1),
        "huge": (1e300, 1e300),
        "int": (torch.tensor(2**40 + 1), 2**40 + 1),
        "bool": (torch.tensor(True), 1),
        "numpy": (np.float32(0.25), 0.25),
        "array": (np.array([[7]]), 7),
        "fraction": (Fraction(1, 4), 0.25),
        "changing": (changing, 3.0),
    }
    with started(csv=True) as hook:
        hook.log(0, {"a": {"b": {3: math.nan}}})
        for step in (0, 1):
            hook.log(step, {tag: value for tag, (value, _) in values.items()})
        changing.data += 1
    found = curves(log_dir)
    assert math.isnan(found["a/b/3"][0][1])
    for tag, (_, true) in values.items():
        assert csv_curve(log_dir, tag) == [(0, true), (1, true)]
        assert found[tag][1][1] == (math.inf if tag == "huge" else np.float32(true))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda hook: hook.log(0, {"ok": 1.0, "loss": "0.5"}), TypeError, "'loss'"),
        (lambda hook: hook.on_step(0, {"loss": None}), TypeError, "'loss'"),
        (lambda hook: hook.log(0, {"loss": torch.zeros(2)}), ValueError, "one element"),
        (lambda hook: hook.log(0, {"loss": 1j}), TypeError, "real"),
        (lambda hook: hook.log(0, {"a/b": 1, "a": {"b": 2}}), ValueError, "twice"),
        (lambda hook: hook.log(0, {"": 1}), ValueError, "empty"),
        (lambda hook: hook.log(0, {"\ud800": 1}), ValueError, "Unicode"),
        (lambda hook: hook.section("\ud800"), ValueError, "Unicode"),
        (lambda hook: hook.section(""), ValueError, "empty"),
        (lambda hook: hook.log(0, [1.0]), TypeError, "mapping"),
        (lambda hook: hook.log(0.5, {"a": 1}), TypeError, "step"),
        (lambda hook: hook.log(-1, {"a": 1}), ValueError, "step"),
        (lambda hook: hook.log(0, {"a": 1}, reduce="avg"), ValueError, "reduce"),
        (lambda hook: hook.log(0, {"a": 1}, weight=-1), ValueError, "weight"),
        (lambda hook: hook.load_state_dict({"state": "{}"}), ValueError, "state_dict"),
        (lambda hook: (hook.close(), hook.log(0, {"a": 1})), RuntimeError, "closed"),
        (lambda hook: copy.deepcopy(hook).on_step(0), RuntimeError, "on_start"),
    ],
)
def test_a_mistake_raises_at_the_call_and_writes_nothing(started, log_dir, call, error, text):
    with started() as hook, pytest.raises(error, match=text):
        call(hook)
    assert curves(log_dir) == {}


def test_a_mistake_raises_on_a_step_that_is_not_written(started):
    hook = started(log_frequency=10)
    hook.on_step(1, {"a": torch.ones(1), "b": {"c": 2}})
    for metrics in ({"b": {"c": "text"}}, {"a": torch.ones(2)}, [1.0]):
        with pytest.raises((TypeError, ValueError), match="must"):
            hook.on_step(2, metrics)


def test_a_tag_that_goes_backwards_warns(started, warned):
    with started() as hook:
        for step in (5, 1, 0):
            hook.log(step, {"loss": 1.0})
    assert len(warned()) == len(warned("'loss' was logged at step 1 after step 5")) == 1


def test_a_state_of_a_later_format_is_refused(tmp_path):
    state = json.loads(TensorboardHook(tmp_path).state_dict()["state"])
    with pytest.raises(ValueError, match="upgrade"):
        TensorboardHook(tmp_path).load_state_dict({"state": json.dumps({**state, "version": 2})})


def test_job_tags_count_restarts_and_redone_steps(started, log_dir):
    for start, stop in ((0, 150), (100, 200)):
        with started(start, log_frequency=10) as hook:
            for step in range(start, stop):
                hook.on_step(step)
    found = read_scalars(log_dir)
    assert found["Job/restarts"][-1] == (199, 1)
    assert found["Job/steps_redone"][-1] == (199, 50)
    assert 0 < found["Job/goodput"][-1][1] < 1


def test_logging_a_step_after_its_checkpoint_warns(started, warned):
    with started() as hook:
        hook.on_step(0)
        hook.log(0, {"before": 1.0})
        hook.state_dict()
        hook.log(1, {"next": 1.0})
        assert not warned()
        hook.log(0, {"after": 1.0})
    assert len(warned()) == len(warned("Log before saving")) == 1


@pytest.mark.parametrize(("start_step", "warnings"), [(2, 1), (200, 0), (195, 0)])
def test_a_start_step_that_is_an_epoch_number_warns(started, warned, start_step, warnings):
    for start, steps in ((0, range(250)), (start_step, range(200, 210))):
        with started(start, log_frequency=10) as hook:
            for step in steps:
                hook.on_step(step, {"loss": 1.0})
    assert len(warned()) == len(warned("not an epoch")) == warnings
