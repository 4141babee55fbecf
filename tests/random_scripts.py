"""Random scripts with no hook, killed anywhere. `make storm` runs 10,000 of them.

The judge is a model of torch's writer, which stores every point. Each one that the script has logged and not
abandoned must be seen in TensorBoard. A point's value is its serial number, so no two are alike.
"""

import io
import itertools
import logging
import os
import random
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.utils.tensorboard

import vissl_tb
from vissl_tb.analysis.curves import CurveReaders
from vissl_tb.analysis.experiments import experiments_under
from vissl_tb.analysis.segments import segments_of
from vissl_tb.common.file_names import LAUNCHED_NAME
from vissl_tb.injection import swap_variables
from vissl_tb.log.layout import Submission, write_submission
from vissl_tb.patches import patch

from support.children import Child, die
from support.logs import curves

KINDS = ("plain", "phases", "folds", "side by side", "writer for each epoch", "threads", "siblings")
WAYS = ("import", "run", "run --checkpoint-dir")


class Point(NamedTuple):
    folder: str  # "{}" stands for the attempt's number, as a time stamp would
    tag: str
    step: int
    value: float = 0.0


class Close(NamedTuple):
    folder: str


class Save(NamedTuple):
    """A checkpoint of one lane: a training, or a row of trainings that take turns."""


@dataclass
class Script:
    kind: str
    way: str
    attempts: list = field(default_factory=list)  # each is (the actions of each lane, whether it is killed)
    surviving: list = field(default_factory=list)
    is_plain: bool = True  # then the run must hold the surviving points and nothing else


def training(rng, folder, prefix, *, closes_each_epoch=False):
    """Return the actions of one unbroken training, on up to three axes."""
    every, epoch, first = rng.choice([1, 1, 2, 3]), rng.randint(6, 12), rng.randint(0, 1)
    has_samples, has_epochs, has_rare = (rng.random() < 0.5 for _ in range(3))
    val_folder = rng.choice([folder, folder, f"{folder}_valid"])
    actions = []
    for step in range(first, first + epoch * rng.randint(3, 5)):
        if step % every == 0:
            actions += [Point(folder, f"{prefix}loss", step), Point(folder, f"{prefix}lr", step)]
            actions += [Point(folder, f"{prefix}by samples", 64 * step)] * has_samples
            actions += [Point(folder, f"{prefix}rare", step)] * (has_rare and rng.random() < 0.15)
        if (step + 1 - first) % epoch == 0:
            actions += [Close(folder)] * closes_each_epoch
            actions += [Point(val_folder, f"{prefix}val", step // epoch if has_epochs else step)]
            actions += [Close(val_folder)] * closes_each_epoch + [Save()]
    return actions


def lanes_of(rng, kind, stamp):
    if kind == "phases":
        return [training(rng, f"log{stamp}", "pretrain/") + training(rng, f"log{stamp}", "finetune/")]
    if kind == "folds":
        folds = [(f"fold{number}/log{stamp}", rng.getstate()) for number in range(rng.randint(2, 4))]
        actions = []
        for folder, state in folds:  # they have the same shape
            rng.setstate(state)
            actions += [*training(rng, folder, ""), Close(folder), Close(f"{folder}_valid"), Save()]
        return [actions]
    if kind == "side by side":
        return [training(rng, f"trial{number}/log{stamp}", "") for number in range(2)]
    if kind in ("threads", "siblings"):
        return [training(rng, "log", f"{number}/") for number in range(2)]
    return [training(rng, f"log{stamp}", "", closes_each_epoch=kind == "writer for each epoch")]


def random_script(seed, ways=WAYS):
    rng, values = random.Random(seed), itertools.count(1)
    script = Script(rng.choice(KINDS), rng.choice(ways))
    stamp = "-{}" if script.way == "run --checkpoint-dir" and rng.random() < 0.7 else ""
    lanes = lanes_of(rng, script.kind, stamp)
    starts = [0] * len(lanes)
    script.is_plain = script.kind in ("plain", "writer for each epoch")
    for is_killed in [True] * rng.randint(1, 3) + [False]:
        played = []
        for number, lane in enumerate(lanes):
            end = rng.randint(starts[number], len(lane)) if is_killed else len(lane)
            actions = [
                it._replace(value=float(next(values))) if type(it) is Point else it
                for it in lane[starts[number] : end]
            ]
            saved = max((place + 1 for place, it in enumerate(actions) if type(it) is Save), default=0)
            script.surviving += [it for it in actions[: saved if is_killed else None] if type(it) is Point]
            starts[number] += saved
            script.is_plain &= starts[number] > 0
            played.append(actions)
        script.attempts.append((played, is_killed))
    if rng.random() < 0.4:  # an evaluation of some checkpoint, after the training has finished
        points = [it for it in lanes[0] if type(it) is Point]
        folders = [rng.choice(points).folder, f"test{stamp}"]
        tags = rng.sample(sorted({it.tag for it in points} | {"test"}), 2)
        folder, step = rng.choice(folders), rng.choice(points).step
        scores = [Point(folder, tag, step, float(next(values))) for tag in tags]
        script.attempts.append(([scores], False))
        script.surviving += scores
        script.is_plain = False
    return script


def run_process(root, script, number, lanes, is_killed, siblings=0, job_id="job"):
    logging.disable(logging.WARNING)
    sys.stderr, writer_class = io.StringIO(), vissl_tb.SummaryWriter
    os.environ.update(VISSL_TB_JOB_ID=job_id)
    if script.way != "import":
        os.environ.update(swap_variables(root if "checkpoint" in script.way else None))
        patch(torch.utils.tensorboard.writer)
        writer_class = torch.utils.tensorboard.SummaryWriter
    all_writers = []

    def play(actions):
        writers = {}
        all_writers.append(writers)
        for action in actions:
            if type(action) is Point:
                if action.folder not in writers:
                    writers[action.folder] = writer_class(str(root / action.folder.format(number)))
                writers[action.folder].add_scalar(action.tag, action.value, action.step)
            elif type(action) is Close and action.folder in writers:
                writers.pop(action.folder).close()

    if script.kind == "threads":
        threads = [threading.Thread(target=play, args=(lane,)) for lane in lanes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    else:
        play([it for actions in itertools.zip_longest(*lanes) for it in actions])
    writers = [writer for writers in all_writers for writer in writers.values()]
    for writer in writers:
        writer.flush()  # stands for the 50 ms in which a point reaches the OS
    (root / f"done-{number}-{os.getpid()}").touch()
    while len(list(root.glob(f"done-{number}-*"))) <= siblings:
        time.sleep(0.005)
    if is_killed:
        die()
    for writer in writers:
        writer.close()


def visible(root):
    """Return each run's curves as both of TensorBoard's servers show them. The Rust one reads as we do."""
    runs = {path.parent for path in root.rglob("*tfevents*") if not path.is_symlink()}
    return {run: (curves(run), vissl_tb.read_scalars(run)) for run in sorted(runs)}


def play_attempts(root, script, job_id_of=lambda number: "job"):
    """Run the script, and return the points that survive, by folder and tag."""
    root.mkdir()
    for number, (lanes, is_killed) in enumerate(script.attempts):
        processes = [[lane] for lane in lanes] if script.kind == "siblings" else [lanes]
        rest = (is_killed, len(processes) - 1, job_id_of(number))
        for child in [Child(run_process, root, script, number, it, *rest) for it in processes]:
            child.result(-9 * is_killed)
    expected = defaultdict(list)
    for point in script.surviving:
        expected[point.folder, point.tag].append((point.step, point.value))
    assert expected
    return expected


def is_closed_with_points(script, folder):
    lanes = [lane for lanes, _ in script.attempts for lane in lanes]
    return any({Point, Close} <= {type(it) for it in lane if it[:1] == (folder,)} for lane in lanes)


def check_resubmitted(root, seed):
    """Do what `check` does with a new job for each attempt, and judge the curves that our commands join."""
    script = random_script(seed, WAYS[-1:])
    expected, what = play_attempts(root, script, str), f"resubmitted script {seed} ({script.kind})"
    trainings = 1 + sum(is_killed for _, is_killed in script.attempts)
    logs = [log for number in range(trainings) if (log := root / "tb_logs" / str(number)).is_dir()]
    for earlier, log in itertools.pairwise(logs if seed % 2 else ()):  # as a sweep's `launch` records it
        write_submission(log, Submission(follows=earlier.name), LAUNCHED_NAME)
    readers = CurveReaders(lambda tag: True)
    joined = [
        (tag, list(zip(column.steps, column.values, strict=True)))
        for experiment in experiments_under(root / "tb_logs", asks_slurm=False)
        for runs in experiment.runs.values()
        for tag, column in readers.joined(segments_of(runs)).items()
    ]
    seen = {point for _, curve in joined for point in curve}
    lost = [it for it in script.surviving if (it.step, it.value) not in seen]
    if script.kind == "folds" and not is_closed_with_points(script, first := script.surviving[0].folder):
        # Killed between its last save and its close, the first fold looks like a training that starts over.
        lost = [it for it in lost if not it.folder.startswith(first)]
    assert not lost, f"{what} has lost {lost[:3]}"
    inexact = [key for key, curve in expected.items() if (key[1], curve) not in joined]
    assert not (script.is_plain and inexact), f"{what} is not exact in {inexact}"
    return not inexact


def check(root, seed):
    """Run one script, assert the invariant, and return whether its curves are also exact."""
    script = random_script(seed)
    expected, runs = play_attempts(root, script), visible(root)
    what = f"script {seed} ({script.kind}, {script.way})"
    seen = {point for python, _ in runs.values() for curve in python.values() for point in curve}
    lost = [it for it in script.surviving if (it.step, it.value) not in seen]
    assert not lost, f"{what} has lost {lost[:3]}"
    # At one step of a run, the Rust server shows the later value alone, also with torch's writer.
    for python, rust in runs.values():
        assert {tag: sorted(dict(curve).items()) for tag, curve in python.items()} == rust, what
    inexact = [
        key for key, curve in expected.items() if all(it.get(key[1]) != curve for it, _ in runs.values())
    ]
    assert not (script.is_plain and inexact), f"{what} is not exact in {inexact}"
    return not inexact
