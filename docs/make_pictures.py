"""Makes the README's pictures, with Debian's Chromium: PYTHONPATH=tests python docs/make_pictures.py"""

import math
import random
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from torch.utils.tensorboard import SummaryWriter

import vissl_tb

from support.boards import Board
from support.children import Child, die
from support.commands import command
from support.processes import wait_for
from support.sweeps import sweep

ATTEMPTS = [(0, 380), (200, 770), (600, 1000)]  # a checkpoint every 200 steps, and two kills


def attempt(root, start, stop):
    noise = random.Random(start)
    stock = SummaryWriter(f"{root}/stock")
    ours = vissl_tb.open_writer(root, start_step=start, job_id="vissl_tb")
    for step in range(start, stop, 10):
        loss = 0.3 + 2 * math.exp(-step / 400) + noise.gauss(0, 0.05)
        stock.add_scalar("loss/1 stock SummaryWriter", loss, step)
        ours.add_scalar("loss/2 vissl_tb", loss, step)
    stock.flush()
    ours.flush()
    die()


def picture_of_curves(page, root):
    board = Board(root, "python")
    try:
        wait_for(lambda: board.scalars("tb_logs/vissl_tb", "loss/2 vissl_tb"))
        page.goto(f"{board.url}/?smoothing=0#timeseries")
        time.sleep(5)
        charts = {**page.locator(".card-grid").first.bounding_box(), "height": 318}  # without their legends
        page.screenshot(path=Path(__file__).with_name("resume.png"), clip=charts)
    finally:
        board.stop()


def picture_of_report(page, folder):
    command("report", folder, "-o", folder / "report.html")
    page.goto((folder / "report.html").as_uri())
    page.screenshot(path=Path(__file__).with_name("report.png"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        curves, jobs = Path(scratch, "curves"), Path(scratch, "sweep")
        for start, stop in ATTEMPTS:
            Child(attempt, curves, start, stop).result(code=-9)
            time.sleep(1)  # the stock writer orders its files by the second
        sweep(jobs)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--no-proxy-server"]
            )
            picture_of_curves(
                browser.new_page(viewport={"width": 1500, "height": 720}, device_scale_factor=1.5), curves
            )
            picture_of_report(browser.new_page(viewport={"width": 1200, "height": 1040}), jobs)
