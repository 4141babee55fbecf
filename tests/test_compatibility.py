"""What users rely on from release to release."""

import inspect
import json
import shutil

import pytest
import torch

import vissl_tb
from vissl_tb.log.read.attempts import account_time
from vissl_tb.log.read.index import load_index

from support.logs import csv_curve, curves, event_files
from support.processes import ROOT


@pytest.mark.parametrize("with_index", [True, False])
def test_a_version_1_log_and_state_resume(tmp_path, warned, with_index):
    folder = shutil.copytree(ROOT / "tests" / "data" / "format_1", tmp_path / "checkpoints")
    log_dir = folder / "tb_logs" / "7"
    if not with_index:
        (log_dir / "vissl_tb.index").unlink()
    with vissl_tb.TensorboardHook(folder, csv=True, follow_checkpoint=True) as hook:
        hook.load_state_dict(json.loads((folder / "state.json").read_text()))
        hook.log_hparams({"lr": 0.1})
        hook.on_start(6)
        hook.log(6, {"Training/Loss": 2.5})
    expected = list(enumerate([0.5] * 4 + [1.5] * 2 + [2.5]))
    assert curves(log_dir)["Training/Loss"] == csv_curve(log_dir, "Training/Loss") == expected
    assert account_time(load_index(log_dir).overview.attempts).steps_lost == [2, 2, 0]
    assert (len(event_files(log_dir)), warned()) == (1, [])


@pytest.mark.parametrize("with_index", [True, False])
def test_a_version_2_log_resumes_with_its_alerts_branch_rerun_and_scores(tmp_path, with_index):
    folder = shutil.copytree(ROOT / "tests" / "data" / "format_2", tmp_path / "checkpoints")
    log_dir = folder / "tb_logs" / "7"
    for index in () if with_index else list(folder.rglob("vissl_tb.index")):
        index.unlink()
    for start, step, options in (
        (8, 8, {}),
        (5, 5, {"branch": "other"}),
        (None, 3, {"run_name": "eval", "ordered": False}),
    ):
        with vissl_tb.TensorboardHook(folder, csv=True, follow_checkpoint=True, **options) as hook:
            hook.load_state_dict(json.loads((folder / "state.json").read_text()))
            hook.on_start(start)
            hook.log(step, {"Training/Loss": 2.5})
    found = {name: curves(log_dir / name)["Training/Loss"] for name in ("", "other", "earlier-1", "eval")}
    assert found == {
        "": list(enumerate([0.5] * 4 + [1.5] * 4 + [2.5])),
        "other": list(enumerate([0.5] * 2 + [3.5] * 3 + [2.5])),
        "earlier-1": list(enumerate([9.5] * 3)),
        "eval": [(1, 4.5), (3, 2.5), (5, 4.5)],
    }
    assert csv_curve(log_dir, "Training/Loss") == found[""]
    assert [alert.kind for alert in load_index(log_dir).overview.alerts] == ["non_finite"]


@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize("version", [3, 4])
def test_later_logs_resume_on_each_axis(tmp_path, with_index, version):
    folder = shutil.copytree(ROOT / "tests" / "data" / f"format_{version}", tmp_path / "checkpoints")
    for index in () if with_index else list(folder.rglob("vissl_tb.index")):
        index.unlink()
    options = {"csv": True, "follow_checkpoint": True, "log_frequency": 1, "log_totals": True}
    with vissl_tb.TensorboardHook(folder, **options) as hook:
        hook.load_state_dict(json.loads((folder / "state.json").read_text()))
        hook.on_start(35)
        for step in (35, 36):
            hook.on_step(step, {"Training/Loss": 2.5}, batch_size=100)
            hook.writer.add_scalar("by samples", 2.5, 100 * step)
    with vissl_tb.SummaryWriter(folder / "plain") as writer:
        for step in (35, 36):
            writer.add_scalar("loss", 2.5, step)
            writer.add_scalar("by samples", 2.5, 100 * step)
    loss = list(enumerate([0.5] * 30 + [1.5] * 5 + [2.5] * 2))
    others = {"by samples": [(100 * step, value) for step, value in loss], "val": loss[:3]}
    assert curves(folder / "plain") == vissl_tb.read_scalars(folder / "plain") == {"loss": loss, **others}
    totals = [(step, 100 * (step + 1)) for step, _ in loss]
    assert curves(hook.log_dir) == {"Training/Loss": loss, "Training/Samples_seen": totals, **others}
    assert csv_curve(hook.log_dir, "by samples") == others["by samples"]
    assert curves(folder / "plain" / "aside-2") == {"val": [(0, 9.5)]}


@pytest.mark.parametrize(("version", "step"), [(1, 5), (2, 6)])
def test_a_rewind_is_inferred_in_a_log_of_an_earlier_version(tmp_path, version, step):
    log = shutil.copytree(ROOT / "tests" / "data" / f"format_{version}" / "tb_logs" / "7", tmp_path / "log")
    before = curves(log)["Training/Loss"]
    with vissl_tb.SummaryWriter(log) as writer:
        writer.add_scalar("Training/Loss", 2.5, step)
        writer.add_scalar("Training/Loss", 2.5, step + 1)
    assert (
        curves(log)["Training/Loss"] == [*before[:step], (step, 2.5), (step + 1, 2.5)] and len(before) > step
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_release_loads_whole(tmp_path, version):
    model = torch.nn.Linear(1, 1)
    hook = vissl_tb.TensorboardHook(tmp_path, follow_checkpoint=True)
    checkpointer = vissl_tb.AtomicCheckpointer(model, tmp_path, hook=hook)
    rest = checkpointer.load(str(ROOT / "tests" / "data" / "checkpoints" / f"format_{version}.pth"))
    assert (rest["next_step"], rest["cfg"]["OPTIMIZER"]["LR"], model.weight.item()) == (1, 0.25, 3.0)
    assert hook.log_dir.name == "7"


PUBLIC_NAMES = """
    AtomicCheckpointer ConfigError Job PreemptionGuard Ranks SampleTable ShardedSampler SummaryWriter
    TensorboardHook detect_job detect_ranks gather_and_merge launch load_config open_writer read_dataframe
    read_scalars register_job_resolver
"""


def test_every_public_name_loads():
    assert [getattr(vissl_tb, name).__name__ for name in vissl_tb.__all__] == PUBLIC_NAMES.split()


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES.split() if name != "ConfigError"])
def test_help_describes_every_argument(name):
    public = getattr(vissl_tb, name)
    methods = [it for key, it in vars(public).items() if inspect.isfunction(it) and not key.startswith("_")]
    for call in [public, *methods]:
        arguments = inspect.signature(call).parameters.keys() - {
            "self",
            "preemption",
            "last_filename_basename",
        }
        assert call.__doc__ and [it for it in arguments if f"{it}:" not in call.__doc__] == [], call
