"""The report's content, and the tab's routes. `tests/labs/test_browser.py` looks at both in a browser."""

import re
import shutil
import urllib.request

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from vissl_tb.report import model
from vissl_tb.report import page as page_module

from support.boards import Board
from support.commands import command
from support.logs import event_files
from support.processes import wait_for
from support.sweeps import HOSTILE, hostile_job, job, sweep

pytestmark = pytest.mark.slow


def report(*arguments, output):
    command("report", *arguments, "-o", output)
    return output.read_text()


def test_a_sweep_leads_with_what_needs_attention(tmp_path, monkeypatch):
    sweep(tmp_path)
    page = report(
        tmp_path, "--group-by=lr", "--x=Training/Tokens_seen", "--tag=*loss", output=tmp_path / "a.html"
    )
    assert "2 of 6 runs need attention" in page and "lr=0.001" in page and "<th>seed</th>" in page
    assert page.index("CUDA out of memory") < page.index("<table>") and page.count("<figure>") == 2
    assert not re.search(r"<script|<link|src=|url\((?!#)|href=\"[^#]", page)
    monkeypatch.setattr(model, "_MOST_CARDS", 2)
    monkeypatch.setattr(page_module, "_MOST_BYTES", 1)
    page = report(tmp_path, output=tmp_path / "a.html")
    assert "Only 2 jobs have a timeline" in page and "The curves show the first 1 of 6 runs" in page


def test_one_job_shows_its_resume_and_what_it_abandoned(tmp_path):
    job(tmp_path, preempted=True)
    page = report(tmp_path, output=tmp_path / "a.html")
    assert all(text in page for text in ("Resumed here", "Abandoned steps", 'class="redone"', "--lr=0.001"))


def test_text_stays_text(tmp_path):
    hostile_job(tmp_path)
    page = report(tmp_path, output=tmp_path / "a.html")
    assert "<img" not in page and "<script" not in page and page.count("&lt;img") >= 4 and HOSTILE not in page


@pytest.mark.parametrize("kind", ["stock", "empty", "damaged"])
def test_odd_logs(tmp_path, kind):
    with SummaryWriter(tmp_path / "log") as writer:
        for step, value in enumerate([1e38, -1e38, float("inf"), 0]):
            writer.add_scalar("loss", value, step)
        writer.add_scalar("never finite", float("nan"), 0)
        writer.add_text("note", "text")
    (path,) = event_files(tmp_path / "log")
    path.write_bytes({"stock": path.read_bytes(), "empty": b"", "damaged": path.read_bytes()[:-150]}[kind])
    page = report(tmp_path, output=tmp_path / "a.html")
    assert "unknown" in page and page.count("<figure>") == {"stock": 2, "empty": 0, "damaged": 1}[kind]


def test_the_best_value_wins_and_not_the_last(tmp_path):
    for name, losses in {"overfits": [3, 1, 5], "steady": [3, 2, 2], "nan": [3, 3, np.nan]}.items():
        with SummaryWriter(tmp_path / name) as writer:
            writer.add_hparams({"hostname": name, "lr": len(name)}, {}, run_name=".")
            for step, loss in enumerate(losses):
                writer.add_scalar("train/loss", 1, step)
                writer.add_scalar("val/loss", loss, step)
    page = report(tmp_path, output=tmp_path / "a.html")
    assert re.search(r"Best.*>overfits<.*\n.*val/loss, lowest: 1 at step 1.*\n.*last value is 5", page)
    assert re.findall(r'<td title="(\w+)"', page) == ["overfits", "steady", "nan"]
    assert page.index("<th>lr<") < page.index("<th>hostname<")
    assert "1 of 3 runs needs attention, and the state of 2 is unknown" in page
    assert "vissl-tb plot" in command("report", tmp_path, "-o", tmp_path / "figure.pdf", code=2)


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        (["--metric=top@1:max"], ("Best", "good")),
        (["--metric=top@1@val/loss:min"], ("Best", "good")),
        (["--metric=val/loss@top@1:max"], ("Best", "good")),
        (["--metric=top@1", "--metric=val/loss"], ("Best", "good")),
        (["--metric=top@1", "--sort=top@1"], ("Lowest", "bad")),
        (["--metric=top@1", "--sort=-top@1"], ("Highest", "good")),
        (["--sort=-val/loss"], ("Highest", "bad")),
        (["--metric=top@1"], None),
    ],
)
def test_a_run_is_called_best_only_if_the_better_end_is_known(tmp_path, options, winner):
    for name, accuracy in (("bad", 0.1), ("good", 0.9)):
        with SummaryWriter(tmp_path / "runs" / name) as writer:
            for step in range(3):
                writer.add_scalar("top@1", accuracy, step)
                writer.add_scalar("val/loss", 1 - accuracy, step)
    page = report(tmp_path / "runs", *options, output=tmp_path / "report.html")
    assert re.findall(r'class="winner">\n.*?>(\w+)</span> <a .*?>(\w+)<', page) == [winner] * bool(winner)
    assert ("give --metric top@1:max" in page) == (winner is None)


def test_errors_that_differ_in_a_number_are_both_shown(tmp_path):
    for number, code in enumerate((2, 700, 700)):
        with pytest.raises(OSError), vissl_tb.TensorboardHook(tmp_path / str(number)) as hook:
            hook.on_start(0)
            hook.on_step(number)
            raise OSError(f"CUDA error {code}")
    top = report(tmp_path, output=tmp_path / "a.html").partition("<table>")[0]
    assert top.count("CUDA error 2") == top.count("CUDA error 700") == top.count("1 more like it") == 1


@pytest.mark.parametrize("kind", ["rust", "python"])
def test_the_tab_appears_with_the_first_log_of_ours(tmp_path, kind):
    with SummaryWriter(tmp_path / "logs/stock") as writer:
        writer.add_scalar("loss", 1.0, 0)
    board = Board(tmp_path / "logs", kind)
    try:
        assert not wait_for(lambda: board.get("plugins_listing"))["vissl_tb"]["enabled"]
        hostile_job(tmp_path / "new")
        shutil.move(tmp_path / "new", tmp_path / "logs")
        wait_for(lambda: board.get("plugins_listing")["vissl_tb"]["enabled"])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = opener.open(f"{board.url}/data/plugin/vissl_tb/jobs").read().decode()
        assert 'data-runs="^(new/tb_logs/job)$"' in page and "<img" not in page
    finally:
        board.stop()
