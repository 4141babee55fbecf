"""Scripts that do not say where they resume, judged by TensorBoard's readers and by ours."""

import random
import time

import pytest

import vissl_tb
from vissl_tb.log.read import records
from vissl_tb.log.read.attempts import account_time
from vissl_tb.log.read.index import load_index

from support.boards import boards
from support.children import Child
from support.commands import command
from support.internals import record_scans
from support.logs import curves, event_files, histogram_steps
from support.processes import wait_for
from support.scripts import at, each_tenth, expected_curves, loop, play, play_attempts, value_of

epochs, val = each_tenth("val"), at(range(0, 99, 10), "val")
old_returns, new_returns = at({7, 33, 43, 47, 52}, "return"), at({50, 66}, "return")


def samples(step):
    return [("loss vs samples", 512 * step)]


def resumed(until=80, before=(), **shape):
    """Killed at step 55 and resumed from 40: the attempts, and what survives of each."""
    second = loop(40, until, **shape)
    return [loop(0, 55, **shape), [*before, *second]], [loop(0, 40, **shape), second]


def per_epoch(first, last):
    return [(tag, epoch) for epoch in range(first, last) for tag in ("loss", "val")]


PATTERNS = {
    "one axis": resumed(extra=val),
    "epochs": resumed(extra=epochs),
    "samples": resumed(extra=samples),
    "sparse loss": resumed(extra=epochs, every=3),
    "just resumed": resumed(until=44, extra=epochs),
    "validates at 0": resumed(extra=val, before=[("val", 0)]),
    "irregular": (
        [loop(0, 55, old_returns), loop(40, 80, new_returns)],
        [loop(0, 40, old_returns), loop(40, 80, new_returns)],
    ),
    "never again": (
        [loop(0, 55, at({15, 50}, "best")), loop(40, 80)],
        [loop(0, 40, at({15}, "best")), loop(40, 80)],
    ),
    "validates on resume": (
        [loop(0, 55, val), [("val", 40), *loop(40, 80, val)]],
        [loop(0, 40, at({10, 20, 30}, "val")), [("val", 40), *loop(40, 80, val)]],
    ),
    "repeats the saved step": ([loop(0, 55), loop(39, 80)], [loop(0, 39), loop(39, 80)]),
    "three kills": (
        [loop(0, 55, epochs), loop(40, 43, epochs), loop(40, 73, epochs), loop(60, 80, epochs)],
        [loop(0, 40, epochs), [], loop(40, 60, epochs), loop(60, 80, epochs)],
    ),
    "older checkpoint": (
        [loop(0, 75, epochs), loop(20, 35, epochs)],
        [loop(0, 20, epochs), loop(20, 35, epochs)],
    ),
    "epochs only": ([per_epoch(0, 5), per_epoch(4, 8)], [per_epoch(0, 4), per_epoch(4, 8)]),
    "evaluation": ([loop(0, 80, val), [("val", 20)]], [loop(0, 80, val)]),
    "evaluation of epochs": ([per_epoch(0, 8), [("val", 2)]], [per_epoch(0, 8)]),
    "sweep": ([loop(0, 80, val), [("val", 20), ("val", 40), ("val", 60)]], [loop(0, 80, val)]),
    "evaluation between attempts": (
        [loop(0, 55), [("score", 20)], loop(40, 80)],
        [loop(0, 40), [("score", 20)], loop(40, 80)],
    ),
    "fresh start": ([loop(0, 55, epochs), loop(0, 30, epochs)], [[], loop(0, 30, epochs)]),
    "a clock restarts": (
        [loop(0, 55, lambda step: [("time", step)]), loop(40, 75, lambda step: [("time", step - 40)])],
        [loop(0, 40, lambda step: [("time", step)]), loop(40, 75)],
    ),
    "a tag is dropped": (
        [loop(0, 55), [("loss", step) for step in range(41, 60)]],
        [
            [*loop(0, 40), *(("lr", step) for step in range(41, 56))],
            [("loss", step) for step in range(41, 60)],
        ],
    ),
}


@pytest.mark.slow
def test_each_pattern_is_exact_in_every_reader_live_and_cold(tmp_path):
    def check(servers):
        for name, (_, surviving) in PATTERNS.items():
            for board in servers:
                for tag, curve in expected_curves(surviving).items():
                    board.expect(lambda it: it.scalars(name, tag), curve)  # noqa: B023

    with boards(tmp_path) as servers:
        for name, (attempts, _) in PATTERNS.items():
            Child(play, tmp_path / name, 0, attempts[0], "kill").result(-9)
        for board in servers:
            for name, (attempts, _) in PATTERNS.items():
                board.expect(lambda it: it.scalars(name, "loss"), expected_curves(attempts[:1])["loss"])  # noqa: B023
        for name, (attempts, surviving) in PATTERNS.items():
            for number, points in list(enumerate(attempts))[1:]:
                is_last = number == len(attempts) - 1
                Child(play, tmp_path / name, number, points, "close" if is_last else "kill").result(
                    -9 * (not is_last)
                )
            expected = expected_curves(surviving)
            assert curves(tmp_path / name) == vissl_tb.read_scalars(tmp_path / name) == expected, name
            assert len(event_files(tmp_path / name)) == 1
        check(servers)
    with boards(tmp_path) as servers:
        check(servers)
    spare = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*") if path.is_dir()}
    with_aside = ["validates at 0", "evaluation", "evaluation of epochs", "sweep", "a clock restarts"]
    assert spare == {"fresh start/earlier-1", *(f"{name}/aside-2" for name in with_aside)}
    assert curves(tmp_path / "fresh start/earlier-1") == expected_curves(PATTERNS["fresh start"][0][:1])
    assert curves(tmp_path / "sweep/aside-2") == expected_curves([[], PATTERNS["sweep"][0][1]])


def test_a_fresh_start_that_is_killed_after_one_step_is_kept_aside(tmp_path):
    attempts = [loop(0, 4), loop(0, 1), loop(1, 20)]
    for number, points in enumerate(attempts):
        Child(play, tmp_path, number, points, "kill").result(-9)
    assert curves(tmp_path) == expected_curves([loop(0, 1), [], attempts[2]])
    assert curves(tmp_path / "aside-2") == expected_curves([[], attempts[1]])


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("start", [0, 3])
def test_a_tag_left_over_from_before_a_fresh_start_has_no_say_in_the_next_resume(tmp_path, start, has_index):
    attempts = [loop(0, 55, epochs), loop(0, 5, epochs), loop(start, 30, epochs)]
    for number, points in enumerate(attempts):
        if not has_index:
            (tmp_path / "vissl_tb.index").unlink(missing_ok=True)
        play(tmp_path, number, points)
    assert curves(tmp_path) == expected_curves([[], loop(0, start), attempts[2]])
    assert curves(tmp_path / "earlier-1") == expected_curves(attempts[:1])
    assert not list(tmp_path.glob("aside-*"))


def random_job(rng):
    """Return the attempts of a script with up to three axes, and what survives of each."""
    every, epoch, has_samples = rng.choice([1, 1, 2, 5]), rng.randint(4, 12), rng.random() < 0.5
    is_irregular, validates_at_0 = rng.random() < 0.5, rng.random() < 0.3
    attempts, starts, start = [], [], 0

    def extra(step):
        points = samples(step) * (has_samples and step % every == 0)
        points += [("return", step)] * (is_irregular and rng.random() < 0.15)
        return points + [("val", step // epoch)] * (step % epoch == 0)

    for _ in range(rng.randint(2, 4)):
        end = start + rng.randint(30, 50)
        attempts.append([loop(step, step + 1, extra, every) for step in range(start, end)])
        starts.append(start)
        start = rng.randint(max(start, 25), end)
    ends = [*starts[1:], None]
    surviving = [
        steps[: end and end - start] for steps, start, end in zip(attempts, starts, ends, strict=True)
    ]
    opening = [[("val", 0)] * (validates_at_0 and start > 0) for start in starts]
    played = [first + sum(steps, []) for first, steps in zip(opening, attempts, strict=True)]  # noqa: RUF017
    return played, [sum(steps, []) for steps in surviving], every == 1 or not is_irregular  # noqa: RUF017


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 130), marks=pytest.mark.slow)])
def test_no_surviving_point_of_a_random_script_is_hidden(tmp_path, seeds):
    for seed in seeds:
        attempts, surviving, must_be_exact = random_job(random.Random(seed))
        play_attempts(tmp_path / str(seed), attempts)
        found, expected = vissl_tb.read_scalars(tmp_path / str(seed)), expected_curves(surviving)
        assert all(set(curve) <= set(found[tag]) for tag, curve in expected.items()), seed
        assert found == expected or not must_be_exact, seed
        assert seed % 10 or curves(tmp_path / str(seed)) == found, seed


def test_held_points_survive_a_kill(tmp_path):
    play_attempts(tmp_path, [loop(0, 55, val), [("val", 20), ("loss", 41)], []], folders=[""])
    assert curves(tmp_path) == expected_curves([loop(0, 55, val)])
    assert curves(tmp_path / "aside-2") == expected_curves([[], [("val", 20), ("loss", 41)]])


def test_points_that_were_held_on_disk_move_into_the_run(tmp_path, warned):
    Child(play, tmp_path, 0, loop(0, 55), "kill").result(-9)
    with vissl_tb.SummaryWriter(tmp_path) as writer:
        for number, (tag, step) in enumerate(loop(40, 42)):
            writer.add_scalar(tag, value_of(step, 1), step)
            writer.flush()
            assert number or curves(tmp_path / "aside-2")
    assert curves(tmp_path) == expected_curves([loop(0, 40), loop(40, 42)])
    assert not (tmp_path / "aside-2").exists() and not warned()


@pytest.mark.parametrize("first_call", [[], [("valid", "acc", 0)]])
def test_a_processs_other_folders_follow_its_rewind(tmp_path, first_call):
    def script(start, end):
        return [
            ("train", *point[-2:]) if len(point) == 2 else point
            for point in loop(start, end, each_tenth("valid", "acc"))
        ]

    play_attempts(tmp_path, [script(0, 55), first_call + script(40, 44)], folders=["valid", "train"])
    for name in ("train", "valid"):
        assert curves(tmp_path / name) == expected_curves([script(0, 40), script(40, 44)], name)
    sweep = [("valid", "acc", epoch) for epoch in (2, 3)]
    Child(lambda: play(tmp_path, 2, sweep, folders=["valid", "train"])).result()
    assert curves(tmp_path / "valid") == expected_curves([script(0, 40)], "valid")


@pytest.mark.parametrize("purge_step", [None, 41])
def test_sub_runs_and_histograms_follow_on_their_own_axes(tmp_path, purge_step):
    for start, end, given in ((0, 55, None), (40, 44, purge_step)):
        with vissl_tb.SummaryWriter(tmp_path, purge_step=given) as writer:
            for step in range(start + 1, end + 1):
                writer.add_scalar("loss", 1.0, step)
                if step % 10 == 0:
                    writer.add_scalars("acc", {"val": 1.0}, step // 10)
                    writer.add_scalars("seen", {"val": 1.0}, step * 512)
                    writer.add_histogram("weights", [1.0, step], step // 10)
    assert [step for step, _ in curves(tmp_path / "acc_val")["acc"]] == [1, 2, 3, 4]
    assert [step // 5120 for step, _ in curves(tmp_path / "seen_val")["seen"]] == [1, 2, 3, 4]
    assert histogram_steps(tmp_path, "weights") == [1, 2, 3, 4]


def test_folders_that_were_written_one_after_the_other_do_not_follow(tmp_path):
    def fold(name, start, end):
        return [(name, *point) for point in loop(start, end)]

    def first_attempt():
        play(tmp_path, 0, fold("0", 0, 100))
        play(tmp_path, 0, fold("1", 0, 55))

    Child(first_attempt).result()
    Child(play, tmp_path, 1, fold("0", 90, 100) + fold("1", 20, 30)).result()
    assert curves(tmp_path / "1") == expected_curves([fold("1", 0, 20), fold("1", 20, 30)], "1")


@pytest.mark.parametrize("tags", [("a", "b"), ("loss", "loss")])
@pytest.mark.parametrize("take_turns", [False, True])
def test_living_processes_neither_cut_nor_fence_each_other(tmp_path, tags, take_turns):
    def meet(number, place):
        (tmp_path / f"{place}-{number}").touch()
        wait_for(lambda: (tmp_path / f"{place}-{1 - number}").exists(), interval=0.001)

    def rank(number, attempt, steps):
        if take_turns and number != attempt:  # the other rank's file comes first
            wait_for((tmp_path / f"start {attempt}-{attempt}").exists, interval=0.001)
        with vissl_tb.SummaryWriter(tmp_path / "log") as writer:
            if take_turns:
                writer.flush()  # the other rank must find this one's file
            meet(number, f"start {attempt}")
            for step in steps:
                if step == 50:  # both have rewound before either logs its own tag, as in a real job
                    writer.flush()
                    meet(number, f"rewound {attempt}")
                writer.add_scalar(tags[number], value_of(step, attempt), step)
                writer.add_scalar(f"own {number}", 1.0, step) if step == 50 else None
                time.sleep(0.005)

    for attempt, steps in enumerate((range(1, 56), range(41, 81))):
        for child in [Child(rank, number, attempt, steps) for number in (0, 1)]:
            child.result()
    expected = [(step, value_of(step, step > 40)) for step in range(1, 81)]
    found = vissl_tb.read_scalars(tmp_path / "log")
    assert found == {**dict.fromkeys(tags, expected), "own 0": [(50, 1)], "own 1": [(50, 1)]}
    assert sorted(set(curves(tmp_path / "log")[tags[0]])) == expected


def test_a_rewind_that_a_kill_tore_at_any_byte_is_made_again(tmp_path):
    Child(play, tmp_path / "whole", 0, loop(0, 55, epochs), "kill").result(-9)
    (path,) = event_files(tmp_path / "whole")
    before = path.stat().st_size
    Child(play, tmp_path / "whole", 1, loop(40, 42)).result()
    data = path.read_bytes()
    boundaries = [end for end in range(before, len(data)) if records.split(data[:end], before).end == end]
    assert len(boundaries) > 6
    for size in [*boundaries, *(end + 5 for end in boundaries)]:
        (folder := tmp_path / str(size)).mkdir()
        (folder / path.name).write_bytes(data[:size])
        play(folder, 2, [*loop(40, 44), ("other axis", 1), ("loss", 45), ("val", 5)])
        expected = expected_curves(
            [loop(0, 40, epochs), [], [*loop(40, 44), ("other axis", 1), ("loss", 45), ("val", 5)]]
        )
        assert curves(folder) == vissl_tb.read_scalars(folder) == expected, size


def test_a_resume_reads_only_the_tail_of_a_long_log(tmp_path, monkeypatch):
    tags = [f"{'long' * 20}/{tag}" for tag in range(20)]
    Child(play, tmp_path, 0, [(tag, step) for step in range(8_000) for tag in tags], "kill").result(-9)
    size, scanned = event_files(tmp_path)[0].stat().st_size, record_scans(monkeypatch)
    monkeypatch.setattr("vissl_tb.log.write.run_file._CHECKED_BYTES", 0)
    play(tmp_path, 1, [(tag, step) for step in (7_899, 7_900) for tag in tags])
    assert 0 < sum(scanned) < size / 4
    assert load_index(tmp_path).overview.end == 7_900


def test_the_job_is_accounted_for_on_its_main_axis(tmp_path):
    play_attempts(tmp_path, resumed(extra=samples)[0])
    for has_index in (True, False):
        overview = load_index(tmp_path).overview
        account = account_time(overview.attempts)
        assert (overview.end, account.restarts, account.steps_redone) == (80, 1, 15), has_index
        (tmp_path / "vissl_tb.index").unlink(missing_ok=True)


def test_a_stock_writers_log_is_resumed_and_compacted(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "log") as stock:
        for tag, step in loop(0, 55, epochs):
            stock.add_scalar(tag, value_of(step, 0), step)
    play(tmp_path / "log", 1, loop(40, 44))
    command("compact", tmp_path / "log", tmp_path / "copy")
    expected = expected_curves([loop(0, 40, epochs), loop(40, 44)])
    assert curves(tmp_path / "log") == curves(tmp_path / "copy") == expected
