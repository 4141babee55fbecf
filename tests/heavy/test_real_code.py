"""Real training code under `vissl-tb run`, killed and resumed, and compared in both servers."""

import itertools
import signal
import sys

import pytest

import vissl_tb

from support.boards import boards
from support.logs import curves
from support.processes import PROGRAMS, cli, isolated, run

SEARCHES = {"folds": 12, "optuna": 8, "ray": 24, "skrl": 3, "tianshou": 3}  # the least numbers of curves
TIMINGS = ("time", "runtime", "_per_second", "fps", "train/train_loss")  # the last is a mean over one attempt


def train(subject, folder, *kill):
    script = [sys.executable, PROGRAMS / "real_code.py", subject, folder, *kill]
    cli("run", "--checkpoint-dir", folder, "--", *script, code=-signal.SIGKILL if kill else 0)
    log = folder / "tb_logs" / "local"
    return {tag: curve for tag, curve in vissl_tb.read_scalars(log).items() if not tag.endswith(TIMINGS)}


def without(curve, step):
    return [point for point in curve if point[0] != step]


@pytest.mark.parametrize("subject", ["accelerate", "ignite", "mmengine", "sb3", "transformers"])
def test_a_killed_job_reads_like_an_unbroken_one(tmp_path, subject):
    unbroken, found = train(subject, tmp_path / "unbroken"), {}
    assert len(unbroken) >= 4
    for kill in ("later", "at_save"):
        before = train(subject, tmp_path / kill, kill)
        found[kill] = resumed = train(subject, tmp_path / kill)
        expected = dict(unbroken)
        if subject == "sb3":
            # It does not restore its environment, so only steps can be compared. It logs step 320 after
            # saving it.
            for tag, curve in unbroken.items():
                steps = [step for step, _ in resumed[tag]]
                assert steps == sorted(set(steps)) and {step for step, _ in curve} - set(steps) <= {320, 352}
                assert [it for it in resumed[tag] if it[0] <= 320] == [
                    it for it in before[tag] if it[0] <= 320
                ]
            continue
        if (subject, kill) == (
            "mmengine",
            "at_save",
        ):  # it validates after saving, so that point was never logged
            expected["val/loss"] = without(expected["val/loss"], 3)
        assert resumed == expected
    with boards(tmp_path) as servers:
        for kill, resumed in found.items():
            log = f"{kill}/tb_logs/local"
            files = [path for path in (tmp_path / kill).rglob("*tfevents*") if not path.is_symlink()]
            of_add_hparams = list((tmp_path / log).glob("hparams-*"))
            assert len(of_add_hparams) == (subject == "accelerate")
            assert sorted(path.parent for path in files) == [tmp_path / log, *of_add_hparams]
            assert {tag: curves(tmp_path / log)[tag] for tag in resumed} == resumed
            for board in servers:
                for tag, curve in resumed.items():
                    board.expect(lambda it: it.scalars(log, tag), curve)  # noqa: B023


def all_curves(subject, folder, *kill):
    """Return each run's steps by tag, after running a script that has many trainings or reads its own log."""
    script = [sys.executable, PROGRAMS / "real_searches.py", subject, folder, *kill]
    command = [sys.executable, "-m", "vissl_tb", "run", "--checkpoint-dir", folder / "ckpt", "--", *script]
    # Ray listens on every interface. The shell is there because a namespace's first process cannot be killed.
    # To us each namespace is another host, whose heartbeat counts unless the scheduler tells of a restart.
    job = {"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": str(int(folder.exists()))}
    run(*isolated(), "sh", "-c", '"$@"; exit $?', "sh", *command, code=137 if kill else 0, env=job)
    runs = {path.parent for path in (folder / "ckpt").rglob("*tfevents*")}
    return {log: vissl_tb.read_scalars(log) for log in runs}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("subject", SEARCHES)
def test_each_training_of_a_killed_script_has_one_whole_run(tmp_path, subject):
    def comparable(runs):
        is_exact = subject in ("folds", "optuna", "ray")  # the others do not restore their environments
        return sorted(
            (
                tag,
                [
                    point if is_exact and "time" not in tag and "since" not in tag else point[0]
                    for point in curve
                ],
            )
            for found in runs.values()
            for tag, curve in found.items()
            if is_exact or tag.startswith(("save/", "Loss /"))
        )

    unbroken = comparable(all_curves(subject, tmp_path / "unbroken"))
    all_curves(subject, tmp_path / "killed", "kill")
    resumed = all_curves(subject, tmp_path / "killed")
    assert len(unbroken) >= SEARCHES[subject] and comparable(resumed) == unbroken
    with boards(tmp_path / "killed" / "ckpt") as servers:
        for board, (log, found) in itertools.product(servers, resumed.items()):
            name = str(log.relative_to(tmp_path / "killed" / "ckpt"))
            for tag, curve in found.items():
                board.expect(lambda it: it.scalars(name, tag), curve)  # noqa: B023
