"""The report and the tab in Chromium: `make test-browser`. Screenshots go to $SCREENSHOTS, if it is set."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.boards import Board
from support.commands import command
from support.processes import wait_for
from support.sweeps import HOSTILE, hostile_job, job, sweep

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    sweep(folder / "sweep")
    job(folder / "one", preempted=True)
    hostile_job(folder / "failed")
    for number in range(60):
        shutil.copytree(
            sorted((folder / "sweep").iterdir())[number % 6], folder / "sixty" / f"trial-{number}"
        )
    return folder


def open_page(browser, troubles, width=1200, scheme="light"):
    page = browser.new_page(viewport={"width": width, "height": 1500}, color_scheme=scheme)
    page.on("dialog", lambda dialog: (troubles.append("a script ran"), dialog.dismiss()))
    return page


def keep_screenshot(page, name):
    if folder := os.getenv("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.mark.parametrize("name", ["one", "failed", "sixty"])
def test_the_report_fits_and_loads_nothing(browser, logs, tmp_path, name):
    command("report", logs / name, "-o", path := tmp_path / "report.html")
    for width, scheme in ((1200, "light"), (1200, "dark"), (390, "light"), (390, "dark")):
        page = open_page(browser, troubles := [], width, scheme)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure svg").first.bounding_box()["width"] > 250
        is_dark = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 23, 26)"
        assert (troubles, is_dark) == ([], scheme == "dark")
        assert (page.locator("figcaption").first.inner_text() == HOSTILE) == (name == "failed")
        keep_screenshot(page, f"{name}-{width}-{scheme}")
        page.close()


def test_a_row_finds_its_line_on_a_phone_and_paper_has_whole_numbers(browser, logs, tmp_path):
    command("report", logs / "sixty", "-o", path := tmp_path / "report.html")
    page = open_page(browser, [], width=390)
    page.goto(path.as_uri())
    row = page.locator("tr", has_text="trial-59")
    assert (cell := row.locator("td").nth(1).bounding_box())["x"] + cell["width"] < 390
    page.locator(".scrolls").evaluate("it => it.scrollLeft = 500")
    assert row.locator("td").first.bounding_box()["x"] > 0
    row.locator(".key").click()
    lines = page.locator("figure").first.locator(".line")
    script = "all => all.filter(it => getComputedStyle(it).opacity == 1).map(it => it.firstChild.textContent)"
    page.mouse.move(0, 0)
    (picked,) = lines.evaluate_all(script)
    assert picked.startswith("trial-59: last ") and lines.count() == 60
    keep_screenshot(page, "sixty-picked")
    page.set_viewport_size({"width": 718, "height": 1000})  # A4, inside its margins
    page.emulate_media(media="print")
    expect(page.locator("pre").first).to_be_visible()
    script = (
        "it => { const all = new Range(); all.selectNodeContents(it); return all.getClientRects().length }"
    )
    assert page.get_by_role("cell", name="0.0001", exact=True).first.evaluate(script) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 718
    keep_screenshot(page, "sixty-print")
    page.close()


@pytest.mark.parametrize(("kind", "is_named"), [("rust", False), ("python", False), ("python", True)])
def test_the_tab_refreshes_and_links_to_the_curves(browser, logs, tmp_path, kind, is_named):
    folder = shutil.copytree(logs / "sweep", tmp_path / "sweep")
    flags = ["--path_prefix=/a/b", *[f"--logdir_spec=mine:{folder},other:{logs / 'one'}"] * is_named]
    board = Board(None if is_named else folder, kind, *flags)
    page = open_page(browser, troubles := [], scheme="dark" if kind == "python" else "light")
    try:
        board.url += "/a/b"
        wait_for(lambda: board.get("runs"))
        page.goto(f"{board.url}/#vissl_tb")
        tab = page.frame_locator("iframe[src*=vissl_tb]")
        expect(tab.locator("h1")).to_contain_text(f"2 of {6 + is_named} runs need attention")
        keep_screenshot(page, f"tab-{kind}")
        tab.get_by_text("Traceback", exact=True).click()
        tab.locator("pre").evaluate("it => getSelection().selectAllChildren(it)")
        hostile_job(folder / "a-new-one")
        expect(tab.locator("h1")).to_contain_text(f"3 of {7 + is_named} runs")
        expect(tab.locator("pre", has_text="MemoryError")).to_be_visible()  # it has stayed open
        assert "MemoryError" in tab.locator("h1").evaluate("() => getSelection().toString()")
        assert tab.locator("h1").evaluate("() => document.activeElement.textContent") == "Traceback"
        board._process.send_signal(signal.SIGSTOP)
        expect(tab.locator("#stale")).to_contain_text("Out of date since")
        expect(tab.locator("#stale")).to_be_in_viewport()
        keep_screenshot(page, f"tab-{kind}-stale")
        board._process.send_signal(signal.SIGCONT)
        expect(tab.locator("#stale")).to_be_hidden()
        tab.locator("tr", has_text="lr0.01-seed1").get_by_text("Curves").click()
        runs = page.locator("runs-data-table tb-data-table-content-row")
        expect(runs).to_have_count(1)
        expect(runs).to_contain_text("lr0.01-seed1/tb_logs/job")
        expect(page.locator("card-view").first).to_contain_text("loss")
        expect(page.get_by_text("goodput")).to_have_count(0)
        keep_screenshot(page, f"tab-{kind}-curves")
        assert troubles == []
    finally:
        page.close()
        board.stop()
