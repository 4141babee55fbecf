"""Running a program on several ranks, with the variables that torchrun would set."""

import os
import subprocess
import sys
import tempfile

from support.processes import PROGRAMS, free_port


def run_ranks(world_size, program, *arguments, killed=False, job="7", code=0):
    """Returns what the ranks printed."""
    env = {**os.environ, "VISSL_TB_JOB_ID": job, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env["PYTHONPATH"] = str(PROGRAMS / "loopback")
    if world_size > 1:
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), TORCHELASTIC_RUN_ID="none")
        env.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size), GROUP_RANK="0")
    command = [sys.executable, *map(str, [PROGRAMS / program, *arguments])]
    with tempfile.TemporaryFile("w+") as output:
        ranks = []
        try:
            for rank in range(world_size):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if world_size > 1 else {}
                ranks.append(subprocess.Popen(command, env={**env, **own}, stdout=output, stderr=output))
            codes = [process.wait(300) for process in ranks]
        finally:
            for process in ranks:
                process.kill()
        output.seek(0)
        printed = output.read()
    assert codes[0] == -9 if killed else set(codes) == {code}, printed
    return printed
