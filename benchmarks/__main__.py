import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import data, long_logs, ranks, writers

GROUPS = {
    "scalars": writers.scalars,
    "histograms": writers.histograms,
    "loop": writers.training_loop,
    "resume": long_logs.resume,
    "memory": long_logs.memory,
    "read": long_logs.read,
    "ranks": ranks.training_thread,
    "merge": ranks.merge,
    "sampler": data.sampler,
    "table": data.table,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - GROUPS.keys():
        sys.exit(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    torch.set_num_threads(1)
    print("| Work | vissl_tb | Compared with | Result | Target |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or GROUPS:
        with tempfile.TemporaryDirectory() as scratch:
            for row in GROUPS[name](Path(scratch)):
                print("| " + " | ".join(row) + " |", flush=True)
