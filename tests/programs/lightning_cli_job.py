"""LightningCLI inside a guard. In its first attempt it stays in step 13 until a signal comes."""

import time
from pathlib import Path

from lightning.pytorch.cli import LightningCLI

import vissl_tb

from support.lightning_model import Model


class Patient(Model):
    def on_before_zero_grad(self, optimizer):
        if self.global_step == 13 and not Path("waiting").exists():
            Path("waiting").touch()
            while not vissl_tb.PreemptionGuard._latest_signal:
                time.sleep(0.05)


with vissl_tb.PreemptionGuard():
    LightningCLI(Patient)
