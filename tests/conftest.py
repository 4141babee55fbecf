import gc
import os
import uuid

import pytest

import vissl_tb
from vissl_tb.cluster.guard import PreemptionGuard
from vissl_tb.device import histograms, transfer
from vissl_tb.device.cuda import KERNEL, RING, TIMED_EVENTS, device_reporter
from vissl_tb.launching.submit import job_environment

from support import stand_in
from support.processes import PROGRAMS


def pytest_configure():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(PROGRAMS)]))
    gc.set_threshold(500_000)  # while the test modules import torch and the frameworks


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(700)


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch, tmp_path_factory):
    """The tests may themselves run in a job."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4().hex}"))
    for name in {*os.environ.keys() - job_environment(to_slurm=True).keys(), "VISSL_TB_JOB_ID", "COLUMNS"}:
        monkeypatch.delenv(name, raising=False)
    for name, value in {"_latest_signal": None, "_is_training_done": None, "_left_over": 0}.items():
        monkeypatch.setattr(PreemptionGuard, name, value)


@pytest.fixture(autouse=True)
def fresh_device_state(monkeypatch):
    """Fast paths fail, and devices warn, once in a process."""
    for path in (RING, KERNEL, TIMED_EVENTS):
        monkeypatch.setattr(path, "failure", None)
    monkeypatch.setattr(histograms, "kernel_verified", set())
    monkeypatch.setattr(device_reporter, "_reported", set())


@pytest.fixture
def log_dir(tmp_path):
    return tmp_path / "tb_logs" / "local"


@pytest.fixture
def started(tmp_path):
    """Makes started hooks on `tmp_path`, and closes them afterwards."""
    hooks = []

    def start(start_step=0, model=None, optimizer=None, max_steps=None, **options):
        hooks.append(vissl_tb.TensorboardHook(tmp_path, **{"log_frequency": 1, **options}))
        hooks[-1].on_start(start_step, model=model, optimizer=optimizer, max_steps=max_steps)
        return hooks[-1]

    yield start
    for hook in hooks:
        hook.__exit__(None, SystemExit(), None)  # without raising a strict hook's pending error


@pytest.fixture
def warned(caplog):
    """The warnings so far that contain a text.

    Most tests resume in the process that has closed the log, which no preemption explains. The warning of
    that archive is left out unless it is asked for.
    """

    def warnings_with(text=""):
        messages = [r.getMessage() for r in caplog.records if r.name == "vissl_tb" and text in r.getMessage()]
        return [it for it in messages if text or "goes back to an earlier step" not in it]

    return warnings_with


@pytest.fixture
def stream(monkeypatch):
    """A stand-in GPU, which fails the test if any thread but the caller's touches it."""
    yield stand_in.plug_in(monkeypatch.setattr)
    transfer._the_ring.cache_clear()
    assert not stand_in.stream.strangers
