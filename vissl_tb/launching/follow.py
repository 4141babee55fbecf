"""Waits for a launched job, and finds out how it really ended."""

import os
import pickle
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import psutil
import submitit
from submitit.core.utils import JobPaths

from vissl_tb.cluster.environment import changed_environment
from vissl_tb.cluster.signals import ignoring_ctrl_c, treat_term_as_ctrl_c
from vissl_tb.cluster.slurm import ENDED, squeue
from vissl_tb.launching.snapshot import Snapshot
from vissl_tb.launching.submit import JobSpec, executor_for, submit

_POLL_SEC = 0.1
_INTERRUPT_GRACE_SEC = 3
_SQUEUE_PATIENCE_SEC = 600


def start_locally(spec: JobSpec, snapshot: Snapshot | None = None) -> "submitit.Job[Any]":
    """Start a job on this machine, for a command that will wait for it with `follow_local`."""
    treat_term_as_ctrl_c()
    quiet = {"SUBMITIT_LOG_LEVEL": os.environ.get("SUBMITIT_LOG_LEVEL", "CRITICAL")}
    # Inherited by submitit's controller, which would answer Ctrl-C with a traceback.
    with ignoring_ctrl_c(), changed_environment(quiet):
        return submit([spec], executor_for(spec.settings), snapshot)[0]


def follow_local(
    job: "submitit.Job[Any]", on_poll: Callable[[], None] = lambda: None, grace_sec: float = 10
) -> str | None:
    """Wait for a local job, and return why it failed, or None. None of its processes is left afterwards.

    submitit lets the other ranks run on when one has failed. Here they are killed after `grace_sec`.
    """
    controller = psutil.Process(int(job.job_id))
    descendants: set[psutil.Process] = set()
    ranks: dict[int, psutil.Process] = {}
    down_at: dict[int, float] = {}
    try:
        while not job.done():
            with suppress(psutil.Error):
                descendants = set(filter(_is_alive, descendants)) | set(controller.children(recursive=True))
                for child in set(filter(_is_alive, controller.children())) - set(ranks.values()):
                    rank = child.environ().get("SUBMITIT_LOCAL_GLOBALID")  # unset until it has exec'ed
                    if rank is not None:
                        ranks[int(rank)] = child
                        down_at.pop(int(rank), None)
            for number, process in ranks.items():
                if number not in down_at and not _is_alive(process) and _result(job, number)[0] != "success":
                    down_at[number] = time.monotonic()
            if down_at and time.monotonic() - min(down_at.values()) > grace_sec:
                _send(ranks.values(), signal.SIGKILL)
            on_poll()
            time.sleep(_POLL_SEC)
    finally:
        _end(controller, descendants)
        job.done()  # reaps the controller
    on_poll()
    return _failure(job, down_at)


def follow_slurm(job: "submitit.Job[Any]", cluster: str, on_state: Callable[[str], None]) -> str | None:
    """Wait for a SLURM job, and return why it failed, or None. This needs no accounting database."""
    started = answered = time.monotonic()
    previous = ""
    while True:
        state = _slurm_state(job.job_id, cluster)
        if state is not None:
            answered = time.monotonic()
            # A job may pass through an end state on its way back into the queue.
            if state == "" or (state in ENDED and state == previous):
                break
            previous = state
        elif time.monotonic() - answered > _SQUEUE_PATIENCE_SEC:
            return f"squeue has not answered for {_SQUEUE_PATIENCE_SEC} s; the job may still be running"
        on_state(previous)
        time.sleep(min(15, 1 + (time.monotonic() - started) / 60))
    on_state(previous)
    if state in ("", "COMPLETED", "FAILED"):
        return _failure(job, {}) or (None if state != "FAILED" else "SLURM reports it as FAILED")
    return f"SLURM reports it as {state}"


def _slurm_state(job_id: str, cluster: str) -> str | None:
    """Return the job's state: "" if SLURM has forgotten the job, and None if SLURM does not answer."""
    elsewhere = [f"--clusters={cluster}"] if cluster else []  # then a line names the cluster first
    done = squeue("--states=all", "--array", f"--jobs={job_id}", *elsewhere, "--format=%T", timeout=60)
    states = [line.strip() for line in done.stdout.splitlines() if not line.startswith("CLUSTER")]
    return "".join(states[:1]) if done.returncode == 0 or "Invalid job id" in done.stderr else None


def _result(job: "submitit.Job[Any]", rank: int) -> tuple[str | None, str]:
    """Return a rank's outcome, which is `success`, `error` or None, and the traceback of an error."""
    try:
        outcome, value = pickle.loads(JobPaths(job.paths.folder, job.job_id, rank).result_pickle.read_bytes())
    except FileNotFoundError:
        return None, ""
    except Exception:  # an error is stored as text, so this is a value that only the ranks can load
        return "success", ""
    return outcome, value if outcome == "error" else ""


def _failure(job: "submitit.Job[Any]", down_at: dict[int, float]) -> str | None:
    """Describe the rank that failed first, since the others mostly fail because it is gone."""
    paths = [JobPaths(job.paths.folder, job.job_id, rank) for rank in range(job.num_tasks)]
    results = {
        rank: result for rank in range(job.num_tasks) if (result := _result(job, rank))[0] != "success"
    }
    raised_at = {rank: paths[rank].result_pickle.stat().st_mtime for rank in results if results[rank][0]}
    if not results:
        return None
    vanished = [rank for rank in down_at if rank not in raised_at and down_at[rank] == min(down_at.values())]
    rank = min(vanished or results)
    if raised_at and not vanished:
        rank = min(raised_at, key=raised_at.__getitem__)
    error = results.get(rank, (None, ""))[1].rstrip()
    if "\n" in error:  # a command's has one line, and its traceback is in its stderr
        return f"rank {rank} raised:\n{error}"
    lines = []
    with suppress(OSError), paths[rank].stderr.open("rb") as stderr:
        stderr.seek(max(0, paths[rank].stderr.stat().st_size - 2000))
        lines = stderr.read().decode(errors="replace").splitlines()[-10:]
    ending = f"'s {error}" if error else " exited or was killed before it finished"
    return "\n".join([f"rank {rank}{ending}; see {paths[rank].stderr}", *lines])


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _end(controller: psutil.Process, descendants: set[psutil.Process]) -> None:
    """End all processes of a local job: with SIGINT first, and then with SIGKILL."""
    ranks = []
    with suppress(psutil.Error):
        controller.suspend()  # so that it starts no more ranks
        ranks = controller.children()
        descendants = descendants | set(controller.children(recursive=True))
    try:
        _wait_until_gone(ranks, 0.5)  # a terminal's Ctrl-C has reached them already
        _send(ranks, signal.SIGINT)
        _wait_until_gone(ranks, _INTERRUPT_GRACE_SEC)
    finally:
        _send([*descendants, controller], signal.SIGKILL)
        _wait_until_gone([*descendants, controller], _INTERRUPT_GRACE_SEC)


def _wait_until_gone(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
