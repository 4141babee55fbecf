"""Branches, reruns, repeats and steps in any order, judged by both servers, live and cold."""

import contextlib
import itertools
import json
import os
import signal
import time
from concurrent.futures import Future

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import vissl_tb
from vissl_tb import TensorboardHook, read_scalars
from vissl_tb.log.write import copies

from support.boards import boards
from support.children import Child, die, die_at_call, until_killed
from support.commands import command
from support.logs import accumulator, csv_curve, curves, event_files, raw_points
from support.ramps import log_ramp, ramp


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    with boards(folder) as live:
        yield folder, live


def check(served, expected, cold=True):
    """`expected` has the curve of `loss` in each run."""
    folder, live = served
    for run, curve in expected.items():
        assert (
            curves(folder / "tb_logs" / run)["loss"]
            == read_scalars(folder / "tb_logs" / run)["loss"]
            == curve
        )
    with boards(folder) if cold else contextlib.nullcontext([]) as fresh:
        for board, (run, curve) in itertools.product([*live, *fresh], expected.items()):
            board.expect(lambda it, run=run: it.scalars(f"tb_logs/{run}", "loss"), curve)


def train(folder, job, start, stop, value, is_killed=False, **options):
    with TensorboardHook(folder, job_id=job, csv=True, **options) as hook:
        hook.log_hparams({"value": value})
        hook.on_start(start)
        for step in range(start, stop):
            hook.log(step, {"loss": value, **({"early": value} if step < 5 else {})})
            hook.writer.add_scalars("loss", {"a": value}, step)
        if is_killed:
            hook.flush()
            die()


def flat(value, start, stop):
    return [(step, value) for step in range(start, stop)]


def killed_while_copying(*arguments, **options):
    def main():
        copies.in_background = lambda work: Future()
        train(*arguments, is_killed=True, **options)

    until_killed(main)


@pytest.mark.slow
def test_a_branch_has_its_parents_history_and_its_own_hyperparameters(served, warned):
    folder, live = served
    train(folder, "b", 0, 50, 1)
    killed_while_copying(folder, "b", 20, 35, 2, branch="lower")
    check(served, {"b/lower": flat(2, 20, 35)}, cold=False)
    for start, stop in ((30, 45), (40, 60)):
        train(folder, "b", start, stop, 2, branch="lower")
    branched = flat(1, 0, 20) + flat(2, 20, 60)
    check(served, {"b": flat(1, 0, 50), "b/lower": branched, "b/lower/loss_a": branched})
    log_dir = folder / "tb_logs" / "b" / "lower"
    assert (csv_curve(log_dir, "loss"), curves(log_dir)["early"], warned()) == (branched, flat(1, 0, 5), [])
    for board in live:
        board.expect(
            lambda it: sorted(group["hparams"]["value"] for group in it.sessions() or ())[:2], [1, 2]
        )
    jobs = {job["run"]: job for job in json.loads(command("runs", folder, "--json"))}
    assert jobs["tb_logs/b/lower"]["parent"] == {"run": "tb_logs/b", "step": 20}
    assert [it["last_step"] for it in jobs["tb_logs/b/lower"]["attempts"]] == [34, 44, 59]


@pytest.mark.slow
def test_finished_runs_are_kept_and_abandoned_ones_are_not(served, warned):
    folder, _ = served
    train(folder, "r", 0, 30, 1)

    def killed_before_any_save():
        with TensorboardHook(folder, job_id="r") as hook:
            hook.log_hparams({"value": 2})
            hook.on_start(0)
            for step in range(40):
                hook.on_step(step)
                hook.log(step, {"loss": 9})
            hook.writer.flush()
            die()

    until_killed(killed_before_any_save)
    train(folder, "r", 0, 20, 2)
    train(folder, "r", 0, 10, 3)
    expected = {"r": flat(3, 0, 10), "r/earlier-1": flat(1, 0, 30), "r/earlier-2": flat(2, 0, 20)}
    check(served, {**expected, **{f"{run}/loss_a": curve for run, curve in expected.items()}})
    assert len(list(folder.glob("tb_logs/r/earlier-*"))) == 2 and warned("kept as earlier-2")


def score(folder, job, steps, value=None):
    with TensorboardHook(folder, job_id=job, ordered=False) as hook:
        hook.on_start(None)
        for step in steps:
            hook.log(step, {"loss": value or step})
            hook.flush()


@pytest.mark.slow
def test_evaluators_in_any_order_one_after_another_and_at_once(served):
    folder, _ = served
    with TensorboardHook(folder, job_id="e") as hook:  # as it was written before
        hook.on_start(None)
        hook.log(100, {"loss": 100})
    for step in (300, 400, 200):
        score(folder, "e", [step])
        time.sleep(0.5)
    check(served, {"e": [(step, step) for step in (100, 200, 300, 400)]}, cold=False)
    for child in [Child(score, folder, "e", range(39 - own, -1, -4)) for own in range(4)]:
        child.result()
    score(folder, "e", [200], value=7)
    check(served, {"e": [*ramp(40), (100, 100), (200, 7), (300, 300), (400, 400)]})


@pytest.mark.slow
def test_an_evaluator_that_is_killed_at_any_point_loses_no_earlier_score(tmp_path):
    def main(step, die_at):
        die_at_call(die_at, (os, "replace"), (os, "fsync"), (os, "listdir"))
        score(tmp_path, "e", [step])

    done = set()
    for die_at in range(20):
        child = Child(main, step := 7 * die_at % 20, die_at)
        child.result(code=None)
        done |= {step} if child.process.exitcode != -signal.SIGKILL else set()
        steps = [step for step, _ in curves(tmp_path / "tb_logs" / "e").get("loss", [])]
        assert steps == sorted(set(steps)) and done <= set(steps)
    assert 0 < len(done) < 15


def test_a_branch_with_the_name_of_another_run_warns(started, warned):
    started(run_name="eval").close()
    started(branch="eval").close()
    assert len(warned("give BRANCH another name")) == 1


def test_why_knows_an_unordered_log(tmp_path):
    score(tmp_path, "e", [30, 10])
    told = command("why", tmp_path / "tb_logs" / "e")
    assert "at step 30" in told and "ORDERED is false" in told and "another writer" not in told


def test_ordered_and_unordered_writers_may_take_turns(tmp_path):
    for step in (10, 30):
        with TensorboardHook(tmp_path, job_id="e") as hook:
            hook.on_start(None)
            hook.log(step, {"loss": step})
        score(tmp_path, "e", [step - 5])
    assert curves(tmp_path / "tb_logs" / "e")["loss"] == [(step, step) for step in (5, 10, 25, 30)]


def test_the_warnings_name_the_keys_that_help(started, tmp_path, warned):
    with started() as hook:
        for step in (3, 1):
            hook.log(step, {"loss": 1})
        hook.load_state_dict(hook.state_dict())
        hook.on_start(2)
    assert warned("ORDERED") and warned("BRANCH")


def test_a_writers_repeats_are_written_as_by_the_stock_one_but_not_again_after_a_resume(tmp_path, log_dir):
    def script(start):
        with vissl_tb.open_writer(tmp_path, start_step=start) as writer:
            for number in range(5):
                writer.add_scalar("return", float(number))
                writer.add_text("note", str(number))
                writer.add_hparams({"lr": number}, {"best": number}, global_step=0)

    for start in (0, 1):
        Child(script, start).result()
    assert raw_points(log_dir, "return") == [(0, number) for number in range(5)]
    assert read_scalars(log_dir)["return"] == [(0, 4)]
    assert len(accumulator(log_dir).Tensors("note/text_summary")) == 5
    sessions = [log_dir, *log_dir.glob("hparams-*")]
    assert sorted(raw_points(run, "best") for run in sessions) == [[(0, number)] for number in range(5)]


def test_a_clean_resume_writes_no_placeholder(started, log_dir):
    for start in (0, 5):
        with started(start) as hook:
            log_ramp(hook, start, start + 5)
    events = LegacyEventFileLoader(str(event_files(log_dir)[0])).Load()
    assert [
        (it.step, value.simple_value) for it in events for value in it.summary.value if value.tag == "loss"
    ] == ramp(10)


def test_a_run_that_was_ended_with_ctrl_c_is_kept(started, log_dir):
    with pytest.raises(KeyboardInterrupt), started() as hook:
        log_ramp(hook, 0, 5)
        raise KeyboardInterrupt
    with started() as hook:
        log_ramp(hook, 0, 2)
    assert (curves(log_dir / "earlier-1"), curves(log_dir)) == ({"loss": ramp(5)}, {"loss": ramp(2)})
