"""Running a program on several ranks, with the variables that torchrun would set."""

import os
import tempfile

from support.fork_server import FRAMEWORKS, run_together
from support.processes import PROGRAMS, free_port


def run_ranks(world_size, program, *arguments, killed=False, job="7", code=0, preloaded=FRAMEWORKS):
    """Run a file of `tests/programs`, check the exit codes, and return what the ranks printed."""
    env = {**os.environ, "VISSL_TB_JOB_ID": job, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env["PYTHONPATH"] = str(PROGRAMS / "loopback")
    environments = [env]
    if world_size > 1:
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), TORCHELASTIC_RUN_ID="none")
        env.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size), GROUP_RANK="0")
        environments = [{**env, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]
    with tempfile.NamedTemporaryFile("r") as output:
        codes = run_together(preloaded, [PROGRAMS / program, *arguments], environments, output.name)
        printed = output.read()
    assert codes[0] == -9 if killed else set(codes) == {code}, printed
    return printed
