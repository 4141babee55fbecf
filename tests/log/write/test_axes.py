"""A named start step with several step axes in one log."""

import pytest

import vissl_tb

from support.boards import boards
from support.logs import csv_curve, curves
from support.scripts import each_tenth, expected_curves, loop, play, value_of


def axes(step):
    return [("loss vs samples", 512 * step), *each_tenth("val")(step)]


def with_hook(folder, attempt, start, end, **options):
    with vissl_tb.TensorboardHook(folder, job_id="job", log_frequency=1, csv=True, **options) as hook:
        hook.on_start(start + 1)
        for step in range(start + 1, end + 1):
            hook.on_step(step, dict.fromkeys(["loss", "lr"], value_of(step, attempt)))
            hook.writer.add_scalar("loss vs samples", value_of(512 * step, attempt), 512 * step)
            if step % 10 == 0:
                hook.log(step // 10, {"val": value_of(step // 10, attempt)})
    return hook.log_dir


@pytest.mark.parametrize(("start", "end"), [(40, 40), (40, 80), (55, 60), (12, 31)])
@pytest.mark.parametrize("way", ["purge_step", "hook"])
def test_each_tag_is_rewound_on_its_own_axis(tmp_path, warned, way, start, end):
    log = tmp_path
    for attempt, (first, last) in enumerate([(0, 55), (start, end)]):
        if way == "hook":
            log = with_hook(tmp_path, attempt, first, last)
        else:
            play(tmp_path, attempt, loop(first, last, axes), purge_step=first + 1, folders=[""])
    expected = expected_curves([loop(0, start, axes), loop(start, end, axes)])
    assert curves(log) == expected and not warned()
    assert {tag: vissl_tb.read_scalars(log)[tag] for tag in expected} == expected
    if way == "hook":
        assert {tag: csv_curve(log, tag) for tag in expected} == expected
        assert vissl_tb.read_scalars(log)["Job/steps_redone"][-1][1] == (55 - start) * (end > start)


def test_a_branch_copies_each_axis_up_to_its_start(tmp_path):
    with_hook(tmp_path, 0, 0, 55)
    log = with_hook(tmp_path, 1, 20, 24, branch="other")
    assert curves(log) == expected_curves([loop(0, 20, axes), loop(20, 24, axes)])


def test_a_late_result_for_an_early_step_is_no_other_axis(tmp_path):
    def late(step):
        return [("score", step - 25)] * (step in (35, 45, 55))

    play(tmp_path, 0, loop(0, 55, late))
    play(tmp_path, 1, loop(40, 44), purge_step=41)
    assert [step for step, _ in curves(tmp_path)["score"]] == [10, 20, 30]


@pytest.mark.slow
def test_both_servers_follow_a_named_start_on_three_axes(tmp_path):
    with boards(tmp_path) as servers:
        surviving = []
        for attempt, (start, end) in enumerate([(0, 55), (40, 73), (60, 64)]):
            with_hook(tmp_path, attempt, start, end)
            surviving = [loop(*part, axes) for part in [(0, 40), (40, 60)][:attempt]] + [
                loop(start, end, axes)
            ]
            for board in servers:
                for tag, curve in expected_curves(surviving).items():
                    board.expect(lambda it: it.scalars("tb_logs/job", tag), curve)  # noqa: B023
