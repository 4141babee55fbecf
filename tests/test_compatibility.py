"""What users rely on from release to release, and the layout's one rule."""

import json
import shutil

import pytest

import vissl_tb
from vissl_tb.analysis.history import history_of
from vissl_tb.log.storage.index import load_index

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
    assert history_of(load_index(log_dir).ledger.attempts).steps_lost == [2, 2, 0]
    assert (len(event_files(log_dir)), warned()) == (1, [])


def test_every_public_name_loads():
    assert [getattr(vissl_tb, name).__name__ for name in vissl_tb.__all__] == vissl_tb.__all__
    assert len(vissl_tb.__all__) == 16
