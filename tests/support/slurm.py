"""A private SLURM with two nodes. Jobs in partition `high` preempt those in `low` and in `grace`.

It runs in a network namespace of its own, if it may make one, so that nothing in it or in its jobs
can listen on a real interface. Without one, the host's name must resolve to 127.0.0.1.
"""

import getpass
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import run, wait_for

_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
# Named after loopback addresses, so that a job can connect to them by name.
_NODES = ("127.0.0.1", "127.0.0.2")
# SLURM resolves no name while 127.0.0.1 is the only address.
_ISOLATE = (
    "hostname localhost && ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && exec cat"
)

_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job is held back until its credential expires.
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
FirstJobId={first_job}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
{nodes}
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=15
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


_ACCOUNTING_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePort={port}
AccountingStoragePass={home}/munge.socket
"""
_DATABASE_CONF = """\
AuthInfo=socket={home}/munge.socket
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
SlurmUser={user}
PidFile={home}/slurmdbd.pid
LogFile={home}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database_port}
StorageUser={user}
"""


def missing_programs():
    return [name for name in _PROGRAMS if shutil.which(name, path=_PATH) is None]


class Slurm:
    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # socket paths must be short
        self.home.chmod(0o755)
        self.env = {"SLURM_CONF": str(self.home / "slurm.conf"), "PATH": _PATH, "OMP_NUM_THREADS": "1"}
        self._prefix = []
        self._processes = []

    def start(self, *, accounting=False):
        self._isolate()
        home, port = self.home, random.SystemRandom().randrange(10_000, 19_000)
        nodes = "\n".join(
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port + number} CPUs=4"
            for number, name in enumerate(_NODES, start=1)
        )
        conf = _CONF.format(home=home, port=port, user=getpass.getuser(), nodes=nodes, first_job=port)
        (home / "slurm.conf").write_text(conf)
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self.popen("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists)
        if accounting:
            self._start_accounting(port + 5, port + 6)
        self.popen("slurmctld", "-D", "-c")
        for name in _NODES:
            self.popen("slurmd", "-D", "-N", name)
        wait_for(lambda: self.run("sinfo", "-hN", "-plow", "-o%T", code=None).stdout.split() == ["idle"] * 2)

    def _start_accounting(self, port, database_port):
        """Start MariaDB and slurmdbd, so that `sacct` works."""
        assert self._prefix, "slurmdbd listens on every interface, so it needs a network of its own"
        home, user = self.home, getpass.getuser()
        options = ["--no-defaults", f"--datadir={home}/database", f"--user={user}"]
        self.run("mariadb-install-db", *options)
        address = ["--bind-address=127.0.0.1", f"--port={database_port}", f"--socket={home}/database.socket"]
        self.popen("mariadbd", *options, *address, "--skip-grant-tables")
        wait_for((home / "database.socket").exists)
        (home / "slurmdbd.conf").touch(0o600)
        values = {"home": home, "user": user, "port": port, "database_port": database_port}
        (home / "slurmdbd.conf").write_text(_DATABASE_CONF.format(**values))
        with (home / "slurm.conf").open("a") as conf:
            conf.write(_ACCOUNTING_CONF.format(**values))
        self.popen("slurmdbd", "-D")
        wait_for(lambda: self.run("sacctmgr", "list", "cluster", code=None).returncode == 0, interval=1)

    def run(self, *command, env=None, **options):
        return run(*self._prefix, *command, env={**self.env, **(env or {})}, **options)

    def popen(self, *command, output=subprocess.DEVNULL):
        command = [*self._prefix, *map(str, command)]
        self._processes.append(
            subprocess.Popen(command, env={**os.environ, **self.env}, stdout=output, stderr=output)
        )
        return self._processes[-1]

    def sbatch(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def state(self, job):
        return self.run("squeue", "-h", "-tall", f"-j{job}", "-o%T").stdout.strip()

    def wait_for_state(self, job, state):
        wait_for(lambda: self.state(job) == state, seconds=200, interval=0.5)

    def preempt(self):
        self.sbatch("-phigh", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")

    def clear(self):
        self.run("scancel", f"--user={getpass.getuser()}")
        wait_for(lambda: not self.run("squeue", "-h").stdout, interval=0.5)

    def stop(self):
        with suppress(AssertionError, subprocess.TimeoutExpired):
            self.clear()
        for process in reversed(self._processes):
            with suppress(psutil.Error):
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    descendant.kill()
            process.send_signal(signal.SIGKILL)
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def _isolate(self):
        if shutil.which("unshare") and shutil.which("nsenter"):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            holder = subprocess.Popen(
                ["unshare", "--net", "--uts", "sh", "-c", _ISOLATE], env=self.env, **pipes
            )
            self._processes.append(holder)
            if holder.stdout.readline():
                self._prefix = ["nsenter", f"--target={holder.pid}", "--net", "--uts"]
                return
        address = socket.gethostbyname(socket.gethostname())
        assert address == "127.0.0.1", (
            f"SLURM would listen on {address}; run the tests as root, to isolate it"
        )
