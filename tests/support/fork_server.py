"""Runs Python programs in processes that are forked from an interpreter which has the slow imports done.

Importing torch and a framework takes ten seconds, which is longer than most test programs run. A forked
program is still a real process: it gets its own environment and signals, and it exits as any other does.
"""

import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

TORCH = ("torch._dynamo", "torch.utils.tensorboard")
FRAMEWORKS = (*TORCH, "lightning.pytorch", "transformers.trainer", "transformers.models.bert.modeling_bert")
_TIMEOUT_SEC = 300


def run_together(preloaded, arguments, environments, output, cwd=None):
    """Run `python ARGUMENTS` once in each environment, all at the same time, and return the exit codes."""
    server = _server(preloaded)
    request = [list(map(str, arguments)), environments, str(output), str(cwd or os.getcwd())]
    try:
        print(json.dumps(request), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())
    except BaseException:  # a late answer would go to the next test
        os.killpg(server.pid, signal.SIGKILL)
        _server.cache_clear()
        raise


@functools.cache
def _server(preloaded):
    """Start a server, which ends when this process closes its stdin."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-I", __file__, *preloaded], env=env, start_new_session=True, **pipes
    )


def _serve(preloaded):
    """Answer requests. This returns a program's arguments in each child, and None in the server."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # imports may print
    gc.disable()
    for name in preloaded:
        importlib.import_module(name)
    gc.enable()
    gc.freeze()  # or each child would spend a second at exit on collecting the modules
    while line := sys.stdin.readline():
        arguments, environments, output, cwd = json.loads(line)
        pids = []
        for environment in environments:
            pids.append(os.fork())
            if pids[-1] == 0:
                answers.close()
                _enter_child(environment, output, cwd)
                return arguments
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        print(json.dumps(codes), file=answers, flush=True)
    return None


def _enter_child(environment, output, cwd):
    signal.alarm(_TIMEOUT_SEC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for folder in filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)):
        sys.path.insert(0, folder)
        if Path(folder, "sitecustomize.py").exists():
            path = Path(folder, "sitecustomize.py")
            exec(compile(path.read_bytes(), path, "exec"), {"__file__": str(path)})
    if "lightning" in sys.modules:  # it has read the rank already, at import
        from lightning.fabric.utilities.rank_zero import rank_zero_only

        rank_zero_only.rank = int(environment.get("RANK", 0))


if __name__ == "__main__" and (program := _serve(sys.argv[1:])):
    sys.argv = program
    sys.path.insert(0, os.path.dirname(os.path.abspath(program[0])))
    its_globals = runpy.run_path(program[0], run_name="__main__")  # a script's live until its exit
