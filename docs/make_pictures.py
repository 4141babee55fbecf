"""Makes docs/resume.png, with selenium and Chromium: PYTHONPATH=tests python docs/make_picture.py"""

import io
import math
import random
import shutil
import tempfile
import time
from pathlib import Path

from PIL import Image
from selenium import webdriver
from torch.utils.tensorboard import SummaryWriter

import vissl_tb

from support.boards import Board
from support.children import Child, die
from support.processes import wait_for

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


if __name__ == "__main__":
    options = webdriver.ChromeOptions()
    for argument in (
        "--headless",
        "--no-sandbox",
        "--window-size=1500,720",
        "--force-device-scale-factor=1.5",
    ):
        options.add_argument(argument)
    with tempfile.TemporaryDirectory() as root:
        for start, stop in ATTEMPTS:
            Child(attempt, root, start, stop).result(code=-9)
            time.sleep(1)  # the stock writer orders its files by the second
        board = Board(root, "python")
        try:
            wait_for(lambda: board.scalars("tb_logs/vissl_tb", "loss/2 vissl_tb"))
            with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
                browser.get(f"{board.url}/?smoothing=0#timeseries")
                time.sleep(5)
                cards = browser.find_element("css selector", ".card-grid").screenshot_as_png
            picture = Image.open(io.BytesIO(cards))
            picture.crop((0, 8, picture.width, 476)).save(Path(__file__).with_name("resume.png"))
        finally:
            board.stop()
