"""python -m benchmarks [--against REVISION] [GROUP ...]"""

import argparse
import importlib
import tempfile
from pathlib import Path

import torch

from benchmarks.revisions import side_by_side

GROUPS = {
    "scalars": "writers.scalars",
    "run": "writers.under_run",
    "histograms": "writers.histograms",
    "loop": "writers.training_loop",
    "on_step": "writers.on_step",
    "reopen": "writers.writer_for_each_point",
    "resume": "long_logs.resume",
    "memory": "long_logs.memory",
    "read": "long_logs.read",
    "attempts": "long_logs.attempts",
    "compact": "long_logs.compact",
    "runs": "long_logs.runs",
    "start_up": "commands.start_up",
    "rust": "commands.rust",
    "dataframe": "commands.dataframe",
    "readers": "commands.readers",
    "launch": "commands.launch",
    "sweep": "commands.sweep",
    "plot": "commands.plot",
    "watch": "commands.watch",
    "stitch": "commands.stitch",
    "section": "writers.section",
    "ranks": "ranks.training_thread",
    "merge": "merging.merge",
    "gpu": "gpu.gpu",
    "sampler": "data.sampler",
    "table": "data.table",
}


def rows_of(group):
    module, _, function = GROUPS[group].partition(".")
    with tempfile.TemporaryDirectory() as scratch:
        yield from getattr(importlib.import_module(f"benchmarks.{module}"), function)(Path(scratch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--against", metavar="REVISION", help="also run this git revision, in turns")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    torch.set_num_threads(1)
    titles = ["Work", "vissl_tb", "Compared with", "Result", "Target", *filter(None, [arguments.against])]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in arguments.groups or GROUPS:
        for row in (
            side_by_side(name, arguments.against, arguments.turns) if arguments.against else rows_of(name)
        ):
            print(f"| {' | '.join(row)} |", flush=True)
