import enum
import inspect
import math

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import vissl_tb

from support.logs import accumulator, curves, event_files, raw_points
from support.writer_calls import CALLS


def test_every_add_method_gives_what_the_stock_writer_gives(tmp_path, log_dir):
    methods = {name for name, _ in inspect.getmembers(SummaryWriter) if name.startswith("add_")}
    assert methods - CALLS.keys() == {"add_onnx_graph"}  # it needs onnx, and only sends an event
    with vissl_tb.open_writer(tmp_path, start_step=0) as ours, SummaryWriter(tmp_path / "stock") as stock:
        for name, arguments in CALLS.items():
            getattr(ours, name)(*arguments)
            if name != "add_hparams":
                getattr(stock, name)(*arguments)
    found, expected = accumulator(log_dir).Tags(), accumulator(tmp_path / "stock").Tags()
    assert found["graph"]
    for kind in ("images", "audio", "histograms", "scalars", "tensors"):
        assert set(found[kind]) >= set(expected[kind]) > set()
    assert curves(log_dir)["best"] == [(1, 0.5)]
    assert curves(log_dir / "group_b") == curves(tmp_path / "stock" / "group_b") == {"group": [(1, 2.0)]}
    for name in ("00001/default/tensors.tsv", "00001/default/metadata.tsv", "projector_config.pbtxt"):
        assert (log_dir / name).read_text() == (tmp_path / "stock" / name).read_text()
    assert len(event_files(log_dir)) == 1


def test_other_ranks_have_the_same_methods_and_make_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("VISSL_TB_JOB_ID", "1234")
    with vissl_tb.open_writer(tmp_path, start_step=0) as writer:
        for name, arguments in CALLS.items():
            getattr(writer, name)(*arguments)
        writer.flush()
        assert writer.get_logdir() == str(tmp_path / "tb_logs" / "1234")
    assert not list(tmp_path.iterdir())


def test_sub_runs_and_embeddings_are_rewound_with_the_log(tmp_path, log_dir):
    with vissl_tb.open_writer(tmp_path, start_step=0) as writer:
        for step in (1, 7):
            writer.add_scalars("loss", {"train": 1.0, "../test": 2.0}, step)
            writer.add_embedding(torch.eye(2), global_step=step, tag="../e")
    vissl_tb.open_writer(tmp_path, start_step=5).close()
    sub_runs = [path for path in log_dir.iterdir() if path.name.startswith("loss")]
    assert sorted(curves(path)["loss"] for path in sub_runs) == [[(1, 1.0)], [(1, 2.0)]]
    listed = (log_dir / "projector_config.pbtxt").read_text()
    assert ":00001" in listed and ":00007" not in listed
    assert [path.name for path in (tmp_path / "tb_logs").iterdir()] == ["local"]


def test_new_style_scalars_are_simple_values_and_a_closed_writer_reopens(tmp_path, log_dir):
    writer = vissl_tb.open_writer(tmp_path, start_step=0)
    writer.add_scalar("a", torch.tensor(1e5, dtype=torch.bfloat16), 0, new_style=True)
    writer.close()
    writer.add_scalar("a", 2.0, 1, walltime=1e9)
    writer.flush()
    assert raw_points(log_dir, "a") == [(0, 99840.0), (1, 2.0)]
    writer.close()
    assert len(event_files(log_dir)) == 1


@pytest.mark.parametrize("bins", ["tensorflow", 4])
@pytest.mark.parametrize(
    ("values", "finite", "others"),
    [
        (torch.full((5,), math.nan), 0, 5),
        (torch.tensor([math.inf, -math.inf]), 0, 2),
        (torch.empty(0), 0, 0),
        (torch.eye(4).to_sparse(), 16, 0),
        (torch.tensor([1e30, -1.0, math.nan], dtype=torch.bfloat16), 2, 1),
        (np.array([True, False]), 2, 0),
    ],
)
def test_histograms_bin_the_finite_values_and_count_the_others(
    tmp_path, log_dir, values, finite, others, bins
):
    with vissl_tb.open_writer(tmp_path, start_step=0) as writer:
        writer.add_histogram("h", values, 3, bins=bins)
    found = accumulator(log_dir)
    binned = [
        sum(it.histogram_value.bucket) for tag in found.Tags()["histograms"] for it in found.Histograms(tag)
    ]
    assert binned == ([finite] if finite else [])
    assert curves(log_dir) == ({"h/non_finite": [(3, others)]} if others else {})


@pytest.mark.parametrize("tag", [enum.Enum("Tag", {"LOSS": "loss"}, type=str).LOSS, np.str_("loss")])
def test_a_tag_of_another_text_type_is_that_tag(tmp_path, log_dir, tag):
    with vissl_tb.open_writer(tmp_path, start_step=0) as writer:
        for step in range(3):
            writer.add_scalar("other", 1.0, step)
            writer.add_scalar(tag if step else "loss", 1.0, step)
            writer.add_scalars(tag, {"a": 1.0}, step)
    expected = [(step, 1.0) for step in range(3)]
    assert curves(log_dir) == {"loss": expected, "other": expected}
    assert curves(log_dir / "loss_a") == {"loss": expected}


def test_a_kept_writer_follows_the_hook_into_its_next_attempt(started, log_dir):
    with started() as hook:
        writer = hook.writer
        writer.add_scalar("loss", 1.0, 0)
        hook.on_start(1)
        writer.add_scalar("loss", 2.0, 1)
    assert curves(log_dir) == {"loss": [(0, 1), (1, 2)]}
