"""`vissl_tb.SummaryWriter`, against torch's."""

import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils import tensorboard as stock_module

from vissl_tb import SummaryWriter
from vissl_tb.testing import fake_job

from support.internals import record_sleeps
from support.logs import curves, event_files
from support.processes import wait_for
from support.ramps import ramp
from support.writer_calls import CALLS


def test_its_arguments_default_folder_and_attributes_are_torchs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signatures = [
        inspect.signature(kind).parameters.values() for kind in (SummaryWriter, stock_module.SummaryWriter)
    ]
    assert len({tuple((it.name, it.default) for it in parameters) for parameters in signatures}) == 1
    with SummaryWriter(comment="_a") as ours, stock_module.SummaryWriter(comment="_b") as stock:
        assert re.sub(r"\d", "0", ours.log_dir[:-1]) == re.sub(r"\d", "0", stock.log_dir[:-1])
        assert Path(ours.get_logdir()).is_dir() and ours.file_writer.get_logdir() == ours.log_dir
        assert vars(stock).keys() <= vars(ours).keys() and isinstance(ours, stock_module.SummaryWriter)
    with SummaryWriter(Path("own"), "", 3, 5, 7, ".suffix") as ours:
        assert (ours.log_dir, ours.purge_step, ours.max_queue, ours.flush_secs) == (Path("own"), 3, 5, 7)
    assert event_files(Path("own"))[0].name.endswith(".suffix")


def test_its_summaries_are_torchs_byte_for_byte(tmp_path):
    found = []
    for kind in (SummaryWriter, stock_module.SummaryWriter):
        with kind(folder := tmp_path / kind.__module__) as writer:
            for name in CALLS.keys() - {"add_histogram", "add_hparams"}:  # these two differ on purpose
                getattr(writer, name)(*CALLS[name])
        events = [it for path in event_files(folder) for it in LegacyEventFileLoader(str(path)).Load()]
        found.append(
            sorted((it.step, value.SerializeToString()) for it in events for value in it.summary.value)
        )
    assert len(found[0]) > 15 and found[0] == found[1]


def test_purge_step_resumes_and_an_idle_rank_does_not_take_the_log(tmp_path, warned):
    for start in (0, 5):
        with SummaryWriter(tmp_path, purge_step=start) as writer:
            with fake_job(rank=1, world_size=2):
                idle = SummaryWriter(tmp_path, purge_step=start)
            for step in range(start, start + 8):
                writer.add_scalar("loss", step, step)
            idle.close()
    assert (curves(tmp_path), len(event_files(tmp_path)), warned()) == ({"loss": ramp(13)}, 1, [])


def test_any_rank_writes_and_a_closed_one_can_be_pickled_and_used_again(tmp_path):
    with fake_job(rank=1, world_size=2), SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 0.0, 0)
    for step, each in enumerate([writer, pickle.loads(pickle.dumps(writer))], start=1):
        each.add_scalar("loss", float(step), step)
        each.close()
    assert curves(tmp_path) == {"loss": ramp(3)}


@pytest.mark.parametrize("purge_step", [None, 0])
def test_two_writers_on_one_folder_both_log_into_one_file(tmp_path, warned, purge_step):
    writers = {tag: SummaryWriter(tmp_path, purge_step=purge_step) for tag in "ab"}
    for step in range(4):
        for tag, writer in writers.items():
            writer.add_scalar(tag, float(step), step)
        with SummaryWriter(tmp_path) as brief:
            brief.add_scalar("c", float(step), step)
        writers["ab"[step % 2]].close()
    writers["a"].close()
    assert (curves(tmp_path), len(event_files(tmp_path)), warned()) == (dict.fromkeys("abc", ramp(4)), 1, [])


@pytest.mark.slow
def test_under_callers_that_are_handed_a_writer(tmp_path):
    from lightning.pytorch.loggers import TensorBoardLogger
    from transformers import TrainerState, TrainingArguments
    from transformers.integrations import TensorBoardCallback

    callback = TensorBoardCallback(writer := SummaryWriter(tmp_path))
    arguments, state = (
        TrainingArguments(tmp_path, report_to="none", use_cpu=True),
        TrainerState(global_step=3),
    )
    callback.on_train_begin(arguments, state, None)
    callback.on_log(arguments, state, None, logs={"loss": 0.5})
    callback.on_train_end(arguments, state, None)
    logger = TensorBoardLogger(tmp_path, name="", version="")
    logger._experiment = writer
    logger.log_hyperparams({"lr": 0.1})
    logger.log_metrics({"accuracy": torch.tensor(0.25)}, 4)
    logger.finalize("success")
    assert curves(tmp_path) == {"train/loss": [(3, 0.5)], "hp_metric": [(0, -1)], "accuracy": [(4, 0.25)]}


def test_a_point_reaches_the_os_with_no_flush_and_an_idle_writer_sleeps(tmp_path, monkeypatch):
    with SummaryWriter(tmp_path) as writer:
        sleeps = record_sleeps(writer, monkeypatch)
        for step in range(3):
            writer.add_scalar("loss", 1.0, step)
            wait_for(lambda step=step: len(curves(tmp_path).get("loss", ())) > step)
        wait_for(lambda: sleeps[-1] > 1)
    # It sleeps either until the next point, or for a moment so that a step is written whole.
    assert {round(seconds, 2) for seconds in sleeps if seconds} <= {10.0, 0.02, 0.05}


def test_it_takes_what_frameworks_ask_of_torchs(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("", 1.0, 0)
        writer.add_histogram("", torch.ones(3), 1)
        assert [Path(writer.file_writer.event_writer._file_name)] == event_files(tmp_path)
        with pytest.raises(NotImplementedError):
            writer.add_scalar("absent", None, 0)
    assert writer.file_writer is None and curves(tmp_path) == {"": [(0, 1)]}


def test_a_url_gets_torchs_writer(warned):
    with SummaryWriter("memory://logs") as writer:
        writer.add_scalar("loss", 1.0, 0)
    assert type(writer) is stock_module.SummaryWriter and len(warned("torch's own writer")) == 1
