"""Faults of a job whose ranks are on two hosts, which `hosts.sh` makes on this machine."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support.commands import command
from support.processes import PROGRAMS, ROOT, run

SCRIPT = """
torchrun() {{ on $1 {torchrun} --nnodes=2 --nproc-per-node=$2 --node-rank=$3 --master-addr=hosta {job}; }}
torchrun a 2 0 & torchrun b 1 1 &
until [[ -e struck ]] || ! jobs -r | grep -q .; do sleep 0.1; done
if [[ {fault} == cable ]]; then link down; fi
until grep -qs '"event": "stop"' tb_logs/*/*tfevents* || ! jobs -r | grep -q .; do sleep 0.5; done
touch go; link up; wait
"""


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ("hang", "stall", "stopped elsewhere"),
        ("kill", "failure", "went silent"),
        ("cable", "stall", "went silent"),
    ],
)
def test_the_rank_on_the_other_host_is_named(tmp_path, fault, kind, text):
    job = shlex.join([str(PROGRAMS / "two_hosts_job.py"), fault])
    script = SCRIPT.format(torchrun=Path(sys.executable).with_name("torchrun"), job=job, fault=fault)
    (tmp_path / "script").write_text(script)
    done = run(ROOT / "tests/labs/hosts.sh", "script", cwd=tmp_path, code=None)
    (found,) = json.loads(command("runs", tmp_path, "--json", "--check", code=1))
    (alert,) = found["alerts"]
    assert (alert["kind"], alert["ranks"], alert["hosts"]) == (kind, [2], ["hostb"]), done.stderr
    assert text in alert["message"] and found["state"] == "failed"
    assert "hostb" in command("runs", tmp_path, "--hosts")
