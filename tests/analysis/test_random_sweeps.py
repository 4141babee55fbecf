"""Every command counts the same experiments, and each figure is what NumPy gives on the unbroken runs."""

import contextlib
import io
import json
import random
import re

import numpy as np
import pandas as pd
import pytest

import vissl_tb
from vissl_tb.analysis.charts import ChartMaker
from vissl_tb.analysis.experiments import experiments_under
from vissl_tb.analysis.sweep import Query

from support.children import die, until_killed
from support.commands import command


def attempt(folder, job_id, hparams, start, losses, ending, **options):
    hook = vissl_tb.TensorboardHook(folder, job_id=job_id, log_frequency=1, **options)
    with contextlib.suppress(MemoryError), hook:
        hook.log_hparams({**hparams, "output_dir": str(folder)})
        hook.on_start(start)
        for step in range(start, len(losses)):
            hook.on_step(step, {"loss": losses[step]})
            hook.writer.add_scalars("score", {"val": -losses[step]}, step)
        hook.flush()
        if ending == "killed":
            die()
        if ending == "crashed":
            raise MemoryError


def random_experiment(chance, folder, hparams):
    """Write one, and return the losses of its unbroken run, whether it has crashed, and its last job."""
    losses = [float(np.float32(chance.uniform(1, 9))) for _ in range(chance.choice([20, 20, 26]))]
    job, start = 0, 0
    for _ in range(chance.randint(0, 3)):
        saved = chance.randint(start, 16)
        abandoned = [99.0 if chance.random() < 0.5 else 0.5] * chance.randint(1, 3)
        until_killed(attempt, folder, str(job), hparams, start, losses[:saved] + abandoned, "killed")
        job += chance.random() < 0.5  # submitted again, or else requeued
        start = saved if saved > 1 and chance.random() < 0.8 else 0
    has_crashed = chance.random() < 0.2
    attempt(folder, str(job), hparams, start, losses, "crashed" if has_crashed else "closed")
    return losses, has_crashed, str(job)


def table(*arguments):
    return pd.read_csv(io.StringIO(command("export", *arguments)), float_precision="round_trip")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_sweep(tmp_path, seed):
    chance, sweep, truth, sound = random.Random(seed), tmp_path / "sweep", {}, {}
    sweep.mkdir()
    for rate in (1, 2):
        for own_seed in range(3):
            folder = sweep / (name := f"run-{rate}-{own_seed}")
            if chance.random() < 0.3:
                (tmp_path / name).mkdir()
                folder.symlink_to(tmp_path / name)
            truth[name], has_crashed, job = random_experiment(chance, folder, {"lr": rate, "seed": own_seed})
            sound.setdefault(f"lr={rate}", []).extend([] if has_crashed else [truth[name]])
    sound["lr=3"] = [truth.setdefault(f"{name}/lower", truth[name][:18] + [0.25] * 6)]
    attempt(folder, job, {"lr": 3, "seed": 2}, 18, sound["lr=3"][0], "closed", branch="lower")

    rows = [line.split() for line in command("runs", sweep, "--metric=loss:min").splitlines()[1:]]
    assert {row[0] for row in rows} == truth.keys() and len(rows) == 7
    assert all(f"{min(truth[row[0]]):.4g}" in row for row in rows)
    frame = vissl_tb.read_dataframe(sweep, "loss").sort_values("step")
    assert {name: list(part["value"]) for name, part in frame.groupby("experiment")} == truth
    assert sorted(
        list(it["value"]) for _, it in table(sweep, "--stitch", "--tag=loss").groupby("run")
    ) == sorted(truth.values())
    metrics = {"loss": lambda it: it[-1], "loss:min": min, "score@loss:max": lambda it: -max(it)}
    groups = json.loads(
        command("runs", sweep, "--json", "--across=seed", *(f"--metric={it}" for it in metrics))
    )
    assert [group["group"] for group in groups] == [{"lr": 1}, {"lr": 2}, {"lr": 3}]
    for group, runs in zip(groups, sound.values(), strict=True):
        for name, of in metrics.items():
            assert group["metrics"][name]["n"] == len(runs)
            assert not runs or group["metrics"][name]["mean"] == pytest.approx(np.mean(list(map(of, runs))))
    means = dict(list(table(sweep, "--across=seed", "--tag=loss").groupby("group")))
    charts = ChartMaker(Query(across=["seed"])).charts_of(experiments_under(sweep), ["loss"])
    assert means.keys() == {name for name, runs in sound.items() if runs}
    for line in charts.charts[0].lines:
        name = charts.legend[line.number].name
        theirs, ours = pd.DataFrame(sound[name]), means[name]
        assert np.allclose(
            ours[["mean", "std", "n"]].T, [theirs.mean(), theirs.std(), theirs.count()], equal_nan=True
        )
        assert list(line.y) == list(ours["mean"]) and np.allclose(
            line.band[1] - line.y, ours["std"].fillna(0)
        )
    command("report", sweep, "-o", page := tmp_path / "report.html")
    assert re.search(r"of 7 runs needs? attention", page.read_text())
    command("compact", sweep / "run-1-0", tmp_path / "copy", "--stitch")
    assert [value for _, value in vissl_tb.read_scalars(tmp_path / "copy")["loss"]] == truth["run-1-0"]
    chosen = command("runs", sweep, "--where=lr<2", "--where", f"loss:min<={min(truth['run-1-0']) + 1e-6}")
    assert "run-1-0" in chosen and "run-2" not in chosen
