import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support.fork_server import FRAMEWORKS, run_together

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
DEMO_CONFIG = ROOT / "configs" / "demo_local.yaml"


def wait_for(condition, seconds=60, interval=0.05):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s: {condition}"
        time.sleep(interval)
    return value


def free_port():
    """Below the range that the kernel hands out, so that nothing takes it in the meantime."""
    while True:
        port = random.SystemRandom().randrange(30_000, 32_768)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def run(*command, code=0, env=None, timeout=240, **options):
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*arguments, **options):
    return run(sys.executable, "-m", "vissl_tb", *arguments, **options)


def python(source, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), *arguments, **options)


def forked_python(source, *arguments, code=0, env=None, cwd=None, preloaded=FRAMEWORKS):
    """Run source code as a script in a process of the fork server, and return what it printed."""
    with tempfile.TemporaryDirectory() as scratch:
        script, output = Path(scratch, "script.py"), Path(scratch, "output")
        script.write_text(textwrap.dedent(source))
        environment = {**os.environ, **(env or {})}
        if cwd is not None:  # as `python -c` does
            environment["PYTHONPATH"] = os.pathsep.join([environment.get("PYTHONPATH", ""), str(cwd)])
        codes = run_together(preloaded, [script, *arguments], [environment], output, cwd)
        printed = output.read_text()
    assert codes == [code], printed
    return printed


def isolated():
    """A prefix that gives a command a network of its own, and ends all its processes with it."""
    prefix = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or run(*prefix, "true", code=None).returncode:
        pytest.skip("needs the right to make namespaces, as root has")
    return [*prefix, "sh", "-c", 'hostname localhost && ip link set lo up && exec "$@"', "isolated"]
