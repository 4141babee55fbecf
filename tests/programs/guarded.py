"""guarded.py PROGRAM ...: runs it inside a guard. Where it would kill itself, rank 1 alone gets TERM."""

import os
import runpy
import signal
import sys

import vissl_tb

os.kill = lambda pid, number: os.environ["RANK"] == "1" and signal.raise_signal(signal.SIGTERM)
del sys.argv[0]
with vissl_tb.PreemptionGuard():
    runpy.run_path(sys.argv[0], run_name="__main__")
