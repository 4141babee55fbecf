"""Any script keeps each point that it has not abandoned, and a plain resume is exact."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from random_scripts import check, check_resubmitted

import vissl_tb
from vissl_tb.log.format.framing import frame, split

from support.children import die, until_killed
from support.logs import curves, event_files


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in (10, 20, 30, 40, 50))]
)
def test_each_surviving_point_can_be_seen(tmp_path, first):
    are_exact = [check(tmp_path / str(seed), seed) for seed in range(first, first + 10)]
    assert any(are_exact)


@pytest.mark.parametrize(
    "seed",
    [262, 408, 1549, 1940, 2930, 3395, 6493, 7242, 3805],
    ids=[
        "a later fold's folder",
        "siblings start over",
        "an attempt with no validation",
        "threads",
        "siblings in turn",
        "an evaluation of two phases",
        "a trial that had not begun",
        "a trial with no validation yet",
        "a trial that begins where another was saved",
    ],
)
def test_scripts_that_need_a_rule_of_their_own(tmp_path, seed):
    check(tmp_path / "script", seed)  # it asserts that no point is lost


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(10), (41, 124, 141, 181, 199, 228, 641, 794, 805, 5225, 5475, 7650)], ids=["any", "hard"]
)
def test_the_jobs_of_a_resubmitted_script_are_joined_with_no_loss(tmp_path, seeds):
    are_exact = [check_resubmitted(tmp_path / str(seed), seed) for seed in seeds]
    assert any(are_exact)


def test_a_process_that_starts_over_in_a_later_job_leaves_the_others_points(tmp_path):
    def log_and_die(job, tag, steps):
        writer = vissl_tb.SummaryWriter(tmp_path / "tb_logs" / job)
        for step in steps:
            writer.add_scalar(tag, 1.0, step)
        writer.flush()
        die()

    # The first is so quick that the two do not seem to have run side by side.
    for call in (("1", "b", range(4)), ("1", "a", range(12)), ("2", "b", range(20)), ("2", "a", [9])):
        until_killed(partial(log_and_die, *call))
    frame = vissl_tb.read_dataframe(tmp_path)
    assert frame["experiment"].nunique() == 1
    assert set(frame[frame["tag"] == "a"]["step"]) >= set(range(10))


def test_a_threads_saved_point_is_kept_though_another_thread_gives_its_step_later(tmp_path):
    def attempt(*calls):
        writers = {name: vissl_tb.SummaryWriter(tmp_path / name) for name in ("train", "valid")}
        with ThreadPoolExecutor(1) as other:
            for name, tag, steps in calls:
                for step in steps:
                    log = partial(writers[name].add_scalar, tag, 1.0, step)
                    other.submit(log).result() if tag.startswith("b") else log()
        for writer in writers.values():
            writer.flush()
        die()

    saved = [("train", "a", range(8)), ("train", "b", range(6)), ("valid", "b/val", [0])]
    until_killed(
        partial(attempt, *saved, ("train", "b", [6, 7]), ("valid", "a/val", [0]), ("train", "a", [8]))
    )
    until_killed(partial(attempt, ("train", "b", range(6, 12)), ("valid", "b/val", [1])))
    assert vissl_tb.read_scalars(tmp_path / "valid")["b/val"] == [(0, 1.0), (1, 1.0)]


def test_a_fresh_start_whose_records_a_kill_has_torn_is_finished_by_the_next(tmp_path):
    def attempt(folder, value, steps):
        writer = vissl_tb.SummaryWriter(folder)
        for step in steps:
            writer.add_scalar("loss", value, step)
        writer.flush()
        die()

    until_killed(partial(attempt, log := tmp_path / "log", 1.0, range(30)))
    until_killed(partial(attempt, log, 2.0, range(3)))
    (path,) = event_files(log)
    records = split(path.read_bytes(), 0).payloads
    count = next(place for place, it in enumerate(records) if b"earlier-1" in it) + 1
    path.write_bytes(b"".join(map(frame, records[:count])))
    (log / "vissl_tb.index").unlink(missing_ok=True)
    until_killed(partial(attempt, log, 3.0, range(10)))
    assert curves(log) == vissl_tb.read_scalars(log) == {"loss": [(step, 3.0) for step in range(10)]}
