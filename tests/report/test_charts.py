"""What a chart holds, and how `vissl-tb plot` draws it."""

import io
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from torch.utils.tensorboard import SummaryWriter

from vissl_tb.analysis.charts import ChartMaker, Line, UsualRange, labels_of, thinned, x_axis, y_axis
from vissl_tb.analysis.experiments import experiments_under
from vissl_tb.analysis.sweep import Query
from vissl_tb.log.read.timeline import Timeline

from support.commands import command
from support.processes import wait_for
from support.sweeps import HOSTILE


def write(folder, **curves):
    with SummaryWriter(folder) as writer:
        for step in range(max(map(len, curves.values()))):
            for tag in (tag for tag in curves if step < len(curves[tag])):
                writer.add_scalar(tag, curves[tag][step], step)


def charts_under(folder, *tags, query=None, **options):
    return ChartMaker(query or Query(), **options).charts_of(experiments_under(folder), tags)


def test_thinning_keeps_a_spike():
    y = np.ones(100_000)
    y[[777, 55_555]], y[90_000:] = (50, -50), np.nan
    line = thinned(Line(0, np.arange(len(y)), y), 100)
    assert len(line.x) < 110 and {777, 55_555, 90_000} <= set(line.x)


def test_a_long_smoothed_mean_is_exports_and_marks_a_run_that_ends(tmp_path):
    runs = [np.random.default_rng(seed).random(5000 - 2000 * seed).astype("f") for seed in range(2)]
    for seed, losses in enumerate(runs):
        write(tmp_path / f"seed={seed}", loss=losses)
    (line,) = charts_under(tmp_path, "loss", query=Query(across=["seed"]), smoothing=0.6).charts[0].lines
    exported = pd.read_csv(io.StringIO(command("export", tmp_path, "--across=seed", "--smooth=0.6")))
    # An adjusted exponential mean is TensorBoard's formula.
    assert np.allclose(
        exported["mean"],
        pd.DataFrame(runs).T.ewm(alpha=0.4).mean().where(pd.DataFrame(runs).T.notna()).mean(axis=1),
    )
    assert 600 < len(line.x) < 710 and np.allclose(line.y, exported["mean"][line.x.astype(int)])
    assert [(mark.x, mark.text) for mark in line.marks] == [(3000, "n=1")]


def test_points_are_placed_on_another_tag_or_listed_as_left_out(tmp_path):
    write(tmp_path / "lacking", loss=[1, 1])
    with SummaryWriter(tmp_path / "run") as writer:
        for step in range(31):
            if step < 30:
                writer.add_scalar("tokens", 100 * step, step)
            writer.add_scalar("loss", 1.0, step)
            if step % 10 == 9:
                writer.add_scalar("by_epoch", 1.0, step // 10)
    charts = charts_under(tmp_path, "loss", "by_epoch", x_tag="tokens")
    assert [list(chart.lines[0].x) for chart in charts.charts] == [
        list(range(0, 3000, 100)),
        [900, 1900, 2900],
    ]
    assert charts.notes == ["loss lacks 3 points with no tokens to be placed by, in lacking, run."]


def test_axes_can_be_read():
    def axis_of(values):
        return y_axis("loss", values, [UsualRange.of(values)])

    assert axis_of(np.append(np.linspace(5, 2, 200), 400)).high < 6
    assert axis_of(np.append(np.logspace(1, -6, 200), 0)).title == "loss (log scale)"
    assert list(x_axis("step", np.arange(1e6, 1e6 + 200)).ticks.values())[:2] == ["1,000,000", "1,000,050"]


def test_labels_keep_what_differs():
    assert labels_of([f"{'long_' * 30}seed{seed}/tb_logs" for seed in (1, 10)]) == [
        "...seed1...",
        "...seed10...",
    ]


def test_a_terminal_plot_fits_and_is_plain_in_a_pipe(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    write(tmp_path / "a\x1b[31m", **{"loss\x1b]0;": [3, 2, 1], "score": [1]})
    write(tmp_path / "b", **{"loss\x1b]0;": [1, 2, np.nan]})
    shown = command("plot", tmp_path)
    assert max(map(len, shown.splitlines())) == 60 and "\x1b" not in shown and "score" not in shown
    assert all(it in shown for it in ("** a\\x1b[31m", "oo b", "b: NaN at 2", "loss\\x1b]0; by step"))
    assert "score" in command("plot", tmp_path, "--tag=nothing", code=2)


@pytest.mark.parametrize(
    ("suffix", "proof"), [("pdf", b"/FontFile2"), ("png", b"PNG"), ("svg", b'width="237.6pt"')]
)
def test_a_figure_takes_any_text(tmp_path, suffix, proof):
    write(tmp_path / "_$\\frac{$", **{HOSTILE: [3, 2, 1]})
    command("plot", tmp_path, "-o", path := tmp_path / f"figure.{suffix}")
    assert proof in path.read_bytes() and b"/Type3" not in path.read_bytes()
    if suffix == "svg":
        assert "<!-- _$\\frac{$ -->" in path.read_text() and "<img" not in path.read_text()


def test_following_reads_only_what_is_new(started, tmp_path, monkeypatch):
    hook, maker, indexes, starts = started(), ChartMaker(Query(), follows=True), {}, []
    read = Timeline.read
    for step in range(3):
        hook.on_step(step, {"loss": step})
        hook.flush()
        charts = maker.charts_of(experiments_under(tmp_path, indexes=indexes), ["loss"])
        assert list(charts.charts[0].lines[0].y) == list(range(step + 1))
        monkeypatch.setattr(Timeline, "read", lambda *it: starts.append(it[2].offset) or read(*it))
    assert starts and all(starts)


@pytest.mark.slow
def test_following_leaves_the_terminal_as_it_was(started, tmp_path):
    hook, (ours, theirs), shown = started(), pty.openpty(), bytearray()
    os.set_blocking(ours, False)

    def has_shown(text):
        shown.extend(open(ours, "rb", closefd=False).read() or b"")  # noqa: SIM115
        return text in shown

    arguments = [sys.executable, "-m", "vissl_tb", "plot", tmp_path, "--follow", "--tag=loss"]
    with subprocess.Popen(
        arguments, stdout=theirs, env={**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    ) as plot:
        try:
            wait_for(lambda: has_shown(b"Waiting"))
            hook.on_step(0, {"loss": 1.0})
            hook.flush()
            wait_for(lambda: has_shown(b"loss by step"))
        finally:
            plot.send_signal(signal.SIGTERM)
        wait_for(lambda: has_shown(b"\x1b[?1049l") and has_shown(b"\x1b[?25h"))
    assert plot.returncode == 0 and b"38;5" not in shown
