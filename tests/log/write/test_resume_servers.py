"""Real kills under a fake SLURM job, judged by both of TensorBoard's servers, live and cold."""

import itertools
import time
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from vissl_tb.testing import fake_job

from support import children
from support.boards import boards
from support.children import Child, die, until_killed
from support.logs import csv_curve, curves, event_files, raw_points_in
from support.processes import wait_for

pytestmark = pytest.mark.slow

_job_ids = itertools.count(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def live(folder):
    with boards(folder) as started:
        yield started


def log_steps(writer, attempt, steps):
    """A value tells its attempt and its step. The sparse tag skips different steps in each attempt."""
    for step in steps:
        value = 1000.0 * attempt + step
        writer.add_scalar("loss", value, step)
        if step % 10 == 0:
            writer.add_histogram("weights", torch.tensor([0.0, value]), step)
            writer.add_text("note", f"{value:.0f}", step)
            writer.add_image("picture", torch.zeros(3, 2, 2), step)
        if is_sparse_step(attempt, step):
            writer.add_scalar("sparse", value, step)


def is_sparse_step(attempt, step):
    return step == 15 or step == 30 - attempt


class Job:
    """Runs attempts, and keeps the simple model of what must survive."""

    def __init__(self, folder, live):
        self.id = str(next(_job_ids))
        self.folder, self.live = folder, live
        self.run = f"tb_logs/{self.id}"
        self.log_dir = folder / self.run
        self.attempts = 0
        self.owners = {}

    def attempt(self, start, stop, kill=True, clock_offset=0, **options):
        folder, number = self.folder, self.note(start, stop)

        def train():
            real_time = time.time
            with mock.patch("time.time", lambda: real_time() + clock_offset):
                hook = vissl_tb.TensorboardHook(folder, csv=True, **options)
                hook.on_start(start)
                log_steps(hook.writer, number, range(start, stop))
                hook.flush()
                die() if kill else hook.close()
            return children.warnings

        with fake_job("slurm", self.id, restart_count=number - 1):
            return until_killed(train) if kill else Child(train).result()

    def note(self, start, stop):
        self.attempts += 1
        self.owners = {step: owner for step, owner in self.owners.items() if step < start}
        self.owners.update(dict.fromkeys(range(start, stop), self.attempts))
        return self.attempts

    def check(self, servers):
        loss = [(step, 1000.0 * owner + step) for step, owner in sorted(self.owners.items())]
        sparse = [(step, value) for step, value in loss if is_sparse_step(self.owners[step], step)]
        heavy = [(step, value) for step, value in loss if step % 10 == 0]
        for board in servers:
            board.expect(lambda it: it.scalars(self.run, "loss"), loss)
            board.expect(lambda it: it.scalars(self.run, "sparse"), sparse)
            board.expect(lambda it: it.histograms(self.run, "weights"), heavy)
            board.expect(lambda it: it.image_steps(self.run, "picture"), [step for step, _ in heavy])
            texts = [(step, f"{value:.0f}") for step, value in heavy]
            board.expect(lambda it: it.texts(self.run, "note/text_summary"), texts)
        return {"loss": loss, "sparse": sparse}

    def check_everywhere(self):
        expected = self.check(self.live)
        with boards(self.folder) as cold:
            self.check(cold)
        assert curves(self.log_dir) == expected
        found = vissl_tb.read_scalars(self.log_dir)
        assert {tag: found[tag] for tag in expected} == expected
        return expected


@pytest.fixture
def job(folder, live):
    return Job(folder, live)


def test_repeated_falls_back_to_one_checkpoint_stay_in_one_file(job):
    job.attempt(0, 45)
    job.check(job.live)
    for stop in (52, 24, 20):  # the last is killed before it logs anything
        job.attempt(20, stop)
        job.check(job.live)
    job.attempt(20, 60, kill=False)
    for tag, curve in job.check_everywhere().items():
        assert csv_curve(job.log_dir, tag) == curve
    assert len(event_files(job.log_dir)) == 1


@pytest.mark.parametrize(
    "tail", [b"\x40\x00\x00\x00\x00\x00\x00\x00\x0c", bytes(4096)], ids=["torn", "zeroed"]
)
def test_a_damaged_tail_is_left_alone_and_a_slow_clock_does_not_misorder_the_next_file(job, tail):
    job.attempt(0, 45)
    job.check(job.live)
    (first,) = event_files(job.log_dir)
    with first.open("ab") as file:
        file.write(tail)
    before = first.read_bytes()
    job.attempt(20, 28, clock_offset=-86400)
    job.attempt(20, 40, clock_offset=-2 * 86400, append=False)
    job.check_everywhere()
    assert first.read_bytes() == before
    # The files are not counted: a note that comes after the flush has sealed the last one begins another.
    losses = [raw_points_in(path, "loss") for path in event_files(job.log_dir)]
    assert [points[-1] for points in losses if points] == [(44, 1044), (27, 2027), (39, 3039)]


def test_a_missing_stale_or_garbled_index_changes_nothing(job):
    index = job.log_dir / "vissl_tb.index"
    job.attempt(0, 12)
    stale = index.read_bytes()  # it knows no sparse tag
    job.attempt(10, 45)
    for spoil in (lambda: index.write_bytes(stale), index.unlink, lambda: index.write_bytes(stale[:-20])):
        job.check(job.live)
        spoil()
        job.attempt(20, 32)
    job.check_everywhere()
    assert len(event_files(job.log_dir)) == 1


def test_the_first_resume_of_a_log_that_the_stock_writer_began(job):
    with SummaryWriter(str(job.log_dir)) as stock:
        log_steps(stock, job.note(0, 45), range(45))
    job.check(job.live)
    job.attempt(20, 35)
    job.check_everywhere()


def test_an_old_writer_that_is_still_alive_is_named_and_cannot_spoil_the_log(job, tmp_path):
    folder, number = job.folder, job.note(0, 45)

    def linger():
        with vissl_tb.TensorboardHook(folder, csv=True) as hook:
            hook.on_start(0)
            log_steps(hook.writer, number, range(45))
            hook.flush()
            (tmp_path / "logged").touch()
            wait_for((tmp_path / "replaced").exists, 100)
            log_steps(hook.writer, number, range(45, 70))
        return children.warnings

    with fake_job("slurm", job.id):
        old = Child(linger)
    wait_for((tmp_path / "logged").exists)
    job.check(job.live)
    warning, archived = job.attempt(20, 40, kill=False)
    assert f"process {old.process.pid} " in warning and "earlier-1" in archived
    (tmp_path / "replaced").touch()
    assert "taken over" in old.result()[0]
    assert csv_curve(job.log_dir, "loss") == job.check_everywhere()["loss"]


def test_hyperparameters_of_three_starts_are_one_session_with_real_curves(tmp_path, started, warned):
    for start in (0, 0, 5):
        with suppress(MemoryError), started(start) as hook:
            hook.log_hparams({"optimizer": {"lr": 0.5, "name": "sgd"}, "amp": True}, metrics=["accuracy"])
            for step in range(start, start + 8):
                hook.log(step, {"accuracy": step / 16})
            if not start:  # a finished run would be kept, as a session of its own
                raise MemoryError

    def summary(board):
        groups = board.sessions() or []
        return [
            (it["hparams"], len(it["sessions"]), [m["value"] for m in it["metricValues"]]) for it in groups
        ]

    with boards(tmp_path) as servers:
        for board in servers:
            board.expect(summary, [({"optimizer/lr": 0.5, "optimizer/name": "sgd", "amp": True}, 1, [0.75])])
            board.expect(lambda it: it.scalars("tb_logs/local", "Job/restarts")[-1:], [(12, 2.0)])
            assert board.texts("tb_logs/local", "Job/attempts")[-1][1].endswith("5 12 0 closed")
    assert not warned("other hyperparameters")
