"""The real VISSL and DeepSpeed, which need an environment of their own: `make test-heavy`."""

from functools import partial
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
import yaml

from vissl_tb import ConfigError, TensorboardHook, load_config
from vissl_tb.integrations._framework import FrameworkHook

from support.fork_server import TORCH
from support.internals import is_enabled
from support.logs import (
    csv_curve,
    csv_rows,
    curves,
    event_files,
    histogram_steps,
    histograms,
    raw_points,
)
from support.pages import run_page
from support.processes import ROOT, free_port
from support.ranks import run_ranks as run_on_ranks

run_ranks = partial(run_on_ranks, preloaded=TORCH)  # this environment has no Lightning


def test_all_of_vissls_configs_load_unchanged(warned):
    paths = [path.locate() for path in distribution("vissl").files if path.suffix == ".yaml"]
    assert len(paths) > 550
    for path in paths:
        if path.name == "rn50_transfer_voc0712_simclr_swav.yaml":  # VISSL does not ship its `_BASE_`
            with pytest.raises(ConfigError, match="does not exist"):
                load_config(path)
            continue
        cfg, own = load_config(path), (yaml.safe_load(path.read_text()) or {}).get("config") or {}
        assert own.keys() <= cfg.keys()
        setup = own.get("HOOKS", {}).get("TENSORBOARD_SETUP", {})
        assert is_enabled(TensorboardHook.from_config(cfg)) == setup.get("USE_TENSORBOARD", False)
    assert not warned()


@pytest.mark.parametrize("world_size", [1, 2])
def test_vissl(tmp_path, world_size):
    def train(name, kill_at, job="7"):
        arguments = (tmp_path / name, kill_at, free_port())
        assert "vissl_tb:" not in run_ranks(
            world_size, "vissl_job.py", *arguments, killed=kill_at >= 0, job=job
        )
        return tmp_path / name / "tb_logs" / "7"

    unbroken = train("unbroken", -1)
    train("resumed", 7)
    resumed = train("resumed", -1, job="8")
    found = curves(resumed)
    steps = {tag: [step for step, _ in curve] for tag, curve in found.items()}
    assert steps["Training/Loss"] == steps["Training/Learning_rate"] == list(range(12))
    assert steps["Training/accuracy_list_meter_top_1_Output_0"] == [3, 7, 11]
    assert steps["Testing/accuracy_list_meter_top_1_Output_0"] == [4, 8, 12]
    assert steps["Training/Gradient_norm"] == list(range(12))
    assert found["Training/Gradient_norm"][0][1] > 0.01  # it is clipped to 0.001
    assert len(raw_points(resumed, "Training/Loss")) == 15
    assert found == curves(unbroken)
    assert histogram_steps(resumed, "Gradients/heads.0.clf.0.bias") == [3, 7, 11]
    assert len(event_files(resumed)) == 1


@pytest.mark.parametrize(("engine", "world_size"), [("plain", 1), ("plain", 2), ("pipeline", 1)])
def test_deepspeed(tmp_path, monkeypatch, engine, world_size):
    def train(name, kill_at, job="7"):
        for variable, value in {
            "RANK": 0,
            "LOCAL_RANK": 0,
            "WORLD_SIZE": 1,
            "MASTER_PORT": free_port(),
        }.items():
            monkeypatch.setenv(variable, str(value))
        arguments = (tmp_path / name, engine, kill_at)
        assert "vissl_tb:" not in run_ranks(
            world_size, "deepspeed_job.py", *arguments, killed=kill_at >= 0, job=job
        )
        return tmp_path / name / "tb_logs" / "7"

    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    unbroken = train("unbroken", -1)
    train("resumed", 13)
    resumed = train("resumed", -1, job="8")
    assert curves(resumed) == curves(unbroken)
    for tag in ("Train/Samples/train_loss", "Train/Samples/lr", "Own/step"):
        assert [step for step, _ in curves(resumed)[tag]] == [2 * world_size * step for step in range(1, 21)]
        assert len(raw_points(resumed, tag)) == 23
        header, *rows = csv_rows(tmp_path / "unbroken" / "theirs" / f"{tag.replace('/', '_')}.csv")
        assert header == ["step", tag.rpartition("/")[2]]
        assert [value for _, value in csv_curve(resumed, tag)] == [float(value) for _, value in rows]


def test_zero_3_has_the_plain_models_histograms_and_norms(tmp_path):
    assert "vissl_tb:" not in run_ranks(2, "zero3_job.py", tmp_path)
    plain, sharded = (tmp_path / "tb_logs" / name for name in ("plain", "sharded"))
    assert len(curves(plain)) == 5 and curves(sharded) == curves(plain)
    assert len(histograms(plain)) == 4 and histograms(sharded) == histograms(plain)


def test_vissls_map_meter(tmp_path, log_dir):
    from vissl_tb.integrations.vissl import _VisslHook

    meter = SimpleNamespace(name="map", value={"mAP": {"0": 0.5}, "AP": {"0": [0.25, 0.75]}})
    with FrameworkHook(tmp_path) as hook:
        hook.on_start(0)
        _VisslHook(hook).on_phase_end(SimpleNamespace(train=False, iteration=3, meters=[meter]))
    assert curves(log_dir) == {"Testing/map_mAP_Output_0": [(3, 0.5)]}


def test_the_manuals_code_for_these_frameworks_runs(tmp_path):
    assert run_page(ROOT / "docs" / "frameworks.md", tmp_path, heavy=True) == 2
