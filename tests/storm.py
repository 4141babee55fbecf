"""`make storm`: random scripts, and random kills in every phase, judged by TensorBoard's readers."""

import argparse
import io
import itertools
import json
import logging
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import random_scripts
import torch
from torch.utils.tensorboard import SummaryWriter

import vissl_tb
from vissl_tb.common.files import replacing
from vissl_tb.injection import swap_variables
from vissl_tb.patches import patch

from support.boards import boards
from support.children import Child, die, on_ranks
from support.logs import csv_curve, curves, event_files

PERIODS = {"every": 1, "third": 3, "rare/tag": 17}
KILLS_PER_JOB, JOBS_PER_SERVER = 25, 40


def values_at(attempt, step, rank):
    return {
        tag: 1000.0 * attempt + step + rank for tag, every in PERIODS.items() if (step + attempt) % every == 0
    }


def arm(rng, verdict):
    """Kill at a random file operation, perhaps halfway through a write, or else at a random time."""
    calls, fatal = itertools.count(), int(rng.random() ** 2 * 120)

    once = threading.Lock()

    def end(phase):
        once.acquire()
        verdict.write_text(phase)
        die()

    def mortal(name, real, *arguments, **keywords):
        if threading.current_thread().name.startswith("vissl_tb") and next(calls) == fatal:
            if name == "write":
                real(arguments[0], bytes(arguments[1])[: rng.randrange(len(arguments[1]))])
            end("torn write" if name == "write" else name)
        return real(*arguments, **keywords)

    for name in ("open", "write", "fsync", "close", "replace", "truncate", "unlink", "listdir", "scandir"):
        setattr(os, name, partial(mortal, name, getattr(os, name)))
    timer = threading.Timer(rng.random() * 0.1, end, ["a random time"])
    timer.daemon = True
    timer.start()
    return end


def attempt(folder, number, owners, seed, victim, rank):
    """`owners[step]` is the attempt whose points the checkpoint covers at that step."""
    logging.disable(logging.WARNING)
    rng, start = random.Random(seed), len(owners)
    end = arm(random.Random(seed + 1), folder / "verdict") if rank == victim else None
    if victim is not None and rank != victim:  # a scheduler ends the others a moment later
        threading.Thread(
            target=_die_after, args=(folder / "verdict", rng.random() * 0.05), daemon=True
        ).start()
    rng = random.Random(seed)
    with vissl_tb.TensorboardHook(
        folder, job_id="job", csv=True, log_frequency=1, timeout_sec=100, log_totals=True
    ) as hook:
        hook.on_start(start)
        for step in range(start, start + (20 if victim is None else rng.randrange(60))):
            hook.on_step(step, values_at(number, step, rank), batch_size=2)
            if rng.random() < 0.1:
                hook.writer.flush()
            if rng.random() < 0.06:
                hook.state_dict()
                if rank == 0:
                    with replacing(folder / "checkpoint", durable=False) as file:
                        file.write(json.dumps(owners + [number] * (step + 1 - start)).encode())
    if victim is not None:
        end("after close") if end else time.sleep(100)


def unchanged_values(attempt, step):
    """Return a step's points on three axes, as (tag, step, value)."""
    value = 1000.0 * attempt + step
    points = [("every", step, value), ("by samples", 64 * step, value)]
    return points + [("rare/tag", step // 7, value)] * (step % 7 == 6)


def unchanged_attempt(folder, number, owners, seed, victim, rank):
    """Log as a script under `vissl-tb run` does: with torch's writer, no start step and no flush."""
    logging.disable(logging.WARNING)
    sys.stderr = io.StringIO()
    os.environ.update(swap_variables(folder), VISSL_TB_JOB_ID="job")
    patch(torch.utils.tensorboard.writer)
    end = None if victim is None else arm(random.Random(seed + 1), folder / "verdict")
    rng, start = random.Random(seed), len(owners)
    with SummaryWriter(folder / f"stamp-{number}") as writer:
        for step in range(start, start + (20 if victim is None else rng.randrange(60))):
            for tag, own_step, value in unchanged_values(number, step):
                writer.add_scalar(tag, value, own_step)
            if rng.random() < 0.06 and step > start:  # one point is no resume: see "What no rule can do"
                writer.flush()  # stands for the time that a save takes, which a busy machine would stretch
                with replacing(folder / "checkpoint", durable=False) as file:
                    file.write(json.dumps(owners + [number] * (step + 1 - start)).encode())
    if end is not None:
        end("after close")


def _die_after(verdict, seconds):
    while not verdict.exists():
        time.sleep(0.005)
    time.sleep(seconds)
    die()


def run_job(folder, world_size, rng, phases, program=attempt):
    """Returns the curves that the log must have."""
    folder.mkdir()
    owners = []
    for number in range(KILLS_PER_JOB + 1):
        victim = None if number == KILLS_PER_JOB else rng.choice([0, rng.randrange(world_size)])
        work, code = (
            partial(program, folder, number, owners, rng.getrandbits(32), victim),
            -9 * (victim is not None),
        )
        (folder / "checkpoint").write_text(json.dumps(owners))
        Child(work, 0).result(code) if world_size == 1 else on_ranks(world_size, work, [code] * world_size)
        if victim is None:
            owners += [number] * 20
            break
        phases[(folder / "verdict").read_text() or "a random time"] += 1
        (folder / "verdict").unlink()
        owners = json.loads((folder / "checkpoint").read_text())
        if rng.random() < 0.1:  # a fall back to an older checkpoint
            del owners[rng.randint(0, len(owners)) :]
    if program is unchanged_attempt:
        points = [point for step, owner in enumerate(owners) for point in unchanged_values(owner, step)]
        return {tag: [point[1:] for point in points if point[0] == tag] for tag, _, _ in points}
    means = [values_at(owner, step, (world_size - 1) / 2) for step, owner in enumerate(owners)]
    return {tag: [(step, it[tag]) for step, it in enumerate(means) if tag in it] for tag in PERIODS}


def storm(kills, seed, root):
    rng, phases, jobs = random.Random(seed), Counter(), -(-kills // KILLS_PER_JOB)
    for first in range(0, jobs, JOBS_PER_SERVER):
        served, expectations = root / str(first), {}
        served.mkdir()
        for job in range(first, min(jobs, first + JOBS_PER_SERVER)):
            program = unchanged_attempt if job % 5 in (2, 4) else attempt
            expected = run_job(served / str(job), 3 if job % 5 == 1 else 1, rng, phases, program)
            log = served / str(job) / "tb_logs" / "job"
            if program is unchanged_attempt:  # a fresh start after a close looks like the script's next fold
                log = event_files(served / str(job) / f"stamp-{KILLS_PER_JOB}")[-1].resolve().parent
            assert all(expected.values())
            if program is attempt:  # a fall back to a step that was never saved ends the totals
                totals = vissl_tb.read_scalars(log).get("Training/Samples_seen", [])
                per_step = 6 if job % 5 == 1 else 2
                assert totals == [(step, per_step * (step + 1)) for step in range(len(totals))], log
                expected["Training/Samples_seen"] = totals
                expected = {tag: curve for tag, curve in expected.items() if curve}
            found = {tag: vissl_tb.read_scalars(log)[tag] for tag in expected}
            assert curves(log) == found, log
            if program is attempt:
                assert {tag: csv_curve(log, tag) for tag in expected} == expected, log
            else:  # the tail of a run that was longer before a fresh start stays, for the rarer tag
                found["rare/tag"] = found["rare/tag"][: len(expected["rare/tag"])]
            assert found == expected, log
            expectations[str(log.relative_to(served))] = curves(log)
        with boards(served) as servers:
            for board, (run, expected) in itertools.product(servers, expectations.items()):
                for tag, curve in expected.items():
                    board.expect(lambda it: it.scalars(run, tag), curve)  # noqa: B023
        shutil.rmtree(served)
        print(f"{phases.total()} kills, all exact: {dict(phases.most_common())}", flush=True)
    return phases


def run_scripts(seeds, root):
    exact = 0
    for count, seed in enumerate(seeds, 1):
        exact += random_scripts.check(root / f"script-{seed}", seed)
        shutil.rmtree(root / f"script-{seed}")
        if seed % 5 == 0:
            random_scripts.check_resubmitted(root / f"jobs-{seed}", seed)
            shutil.rmtree(root / f"jobs-{seed}")
        if count % 500 == 0 or count == len(seeds):
            print(f"{count} scripts have lost no point, and {exact} are exact", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scripts", type=int, default=10_000, help="how many random scripts to run first")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # each rank would report the store's death
    root = Path(tempfile.mkdtemp(prefix="storm-"))
    run_scripts(range(arguments.seed, arguments.seed + arguments.scripts), root)
    storm(arguments.kills, arguments.seed, root)
