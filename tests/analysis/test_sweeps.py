"""Comparing runs: the table, best values, groups, pandas and exports."""

import csv
import io
import itertools
import json
import math
import random
import sys

import pandas as pd
import pytest
import tbparse
from torch.utils.tensorboard import SummaryWriter

import vissl_tb

from support.commands import command
from support.internals import record_scans


def write(folder, hparams, losses, start=0, **options):
    with vissl_tb.TensorboardHook(folder, job_id="job", log_frequency=1, **options) as hook:
        hook.log_hparams(hparams)
        hook.on_start(start)
        for step, loss in enumerate(losses, start):
            hook.on_step(step, {"train/loss": loss}, tokens=100)


@pytest.fixture
def sweep(tmp_path):
    for rate, seed, losses in [
        (0.1, 0, [3, 1, 2]),
        (0.1, 1, [5, 3, math.nan]),
        (0.5, 0, [4, 0.5, 6]),
        (0.5, 1, []),
    ]:
        write(
            tmp_path / f"{rate}-{seed}",
            {"opt": {"lr": rate}, "seed": seed, "same": "x"},
            losses,
            log_totals=True,
        )
    return sorted(tmp_path.iterdir())


def test_the_table_of_several_folders(sweep):
    lines = command(
        "runs", *sweep, "--metric=train/loss:min", "--hparams", "--sort=train/loss:min"
    ).splitlines()
    assert lines[0].split()[-4:] == ["opt/lr", "seed", "train/loss:min", "Attempts"]
    assert [line.split()[0].partition("/")[0] for line in lines[1:]] == ["0.5-0", "0.1-0", "0.1-1", "0.5-1"]
    names = ["train/loss", "train/loss:last", "train/loss:max"]
    jobs = json.loads(command("runs", *sweep, "--json", "--sort=-seed", *(f"--metric={it}" for it in names)))
    assert jobs[0]["hparams"] == {"opt/lr": 0.1, "seed": 1, "same": "x"}
    assert jobs[0]["metrics"] == dict(zip(names, ["nan", "nan", 5], strict=True))


def test_groups(sweep):
    groups = json.loads(command("runs", *sweep, "--json", "--group-by=opt/lr", "--metric=train/loss:min"))
    assert [(it["group"], len(it["runs"]), it["metrics"]["train/loss:min"]) for it in groups] == [
        ({"opt/lr": 0.1}, 2, {"mean": 1, "std": None, "n": 1}),  # the other has diverged
        ({"opt/lr": 0.5}, 2, {"mean": 0.5, "std": None, "n": 1}),
    ]
    table = command("runs", *sweep, "--group-by=opt/lr", "--metric=train/loss:min", "--sort=train/loss")
    assert table.splitlines()[1].split() == ["0.5", "2", "0.5", "(n=1", "of", "2)", "-"]


@pytest.mark.parametrize(
    ("option", "hint"),
    [("--metric=loss:min", "train/loss"), ("--group-by=lr", "opt/lr"), ("--sort=sead", "seed")],
)
def test_a_wrong_name_gets_the_nearest(sweep, option, hint):
    assert f"did you mean {hint!r}" in command("runs", *sweep, option, code=2)


def test_a_wide_table_says_what_it_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for number in range(2):
        write(
            tmp_path / str(number), {f"hyperparameter_{key}": f"\x1b{number}" * 30 for key in range(9)}, [1]
        )
    lines = command("runs", tmp_path, "--hparams", "--metric=train/loss").splitlines()
    assert max(map(len, lines)) <= 80 and "train/loss" in lines[0] and "\x1b" not in "".join(lines)
    assert lines[-1].startswith("Left out for lack of room")


@pytest.mark.parametrize("seed", range(20))
def test_best_values_are_those_of_the_surviving_points(tmp_path, seed):
    rng, surviving = random.Random(seed), []
    for _ in range(3):
        del surviving[rng.randint(0, len(surviving)) :]
        losses = [rng.choice([math.nan, *range(20)]) for _ in range(rng.randint(1, 12))]
        write(tmp_path, {}, losses, len(surviving))
        surviving += losses
        finite = [it for it in surviving if not math.isnan(it)]
        (job, *_) = json.loads(
            command("runs", tmp_path, "--json", "--metric=train/loss:min", "--metric=train/loss:max")
        )
        assert list(job["metrics"].values()) == [min(finite, default=None), max(finite, default=None)]


def test_a_best_value_comes_from_the_index_alone(sweep, monkeypatch):
    scanned = record_scans(monkeypatch)
    assert " 0.5 " in command("runs", sweep[2], "--metric=train/loss:min", "--hparams") and not scanned


def test_a_run_that_starts_over_has_its_new_hyperparameters(tmp_path):
    for rate in (1, 2):
        write(tmp_path, {"lr": rate}, [1])
    assert [job["hparams"]["lr"] for job in json.loads(command("runs", tmp_path, "--json"))] == [2, 1]
    assert list(vissl_tb.read_dataframe(tmp_path, "train/*")["hparams/lr"]) == [2]
    assert list(vissl_tb.read_dataframe(tmp_path, "train/*", everything=True)["hparams/lr"]) == [2, 1]


def test_the_hyperparameters_of_torchs_writer_and_of_lightning(tmp_path):
    for name in ("torch", "lightning"):
        with SummaryWriter(tmp_path / name) as writer:
            writer.add_scalar("loss", 1.0, 0)
            if name == "torch":
                writer.add_hparams({"lr": 0.1, "flag": True}, {"score": 3})
    (tmp_path / "lightning/hparams.yaml").write_text("lr: 0.2\nnet: {act: !!python/name:os.system ''}")
    groups = json.loads(command("runs", tmp_path, "--json", "--group-by=lr", "--metric=score"))
    assert [(it["runs"], it["metrics"]["score"]["mean"]) for it in groups] == [
        (["torch"], 3),
        (["lightning"], None),
    ]
    frame = vissl_tb.read_dataframe(tmp_path, ["loss"])
    assert (list(frame["hparams/lr"]), frame["hparams/net/act"][0]) == ([0.2, 0.1], "os.system")


def test_read_dataframe_agrees_with_tbparse_and_leaves_out_superseded_points(tmp_path):
    write(tmp_path, {"lr": 0.1}, [9, 8, 7])
    frame = vissl_tb.read_dataframe(tmp_path, ["train/*"])
    assert list(frame.columns) == [
        "run",
        "tag",
        "step",
        "wall_time",
        "value",
        "experiment",
        "role",
        "hparams/lr",
    ]
    theirs = tbparse.SummaryReader(str(tmp_path), extra_columns={"wall_time"}).scalars.query(
        "tag == 'train/loss'"
    )
    assert frame[["step", "wall_time", "value"]].to_dict("list") == theirs[
        ["step", "wall_time", "value"]
    ].to_dict("list")
    write(tmp_path, {"lr": 0.1}, [5], start=1)
    frame = vissl_tb.read_dataframe(tmp_path, "train/loss").query("'tb_logs/job/earlier-1' != run")
    assert (list(frame.value), set(frame.run)) == ([9, 5], {"tb_logs/job"})
    with pytest.raises(ValueError, match="did you mean 'train/loss'"):
        vissl_tb.read_dataframe(tmp_path, ["loss"])


def test_export_with_an_x_axis_as_csv_and_as_parquet(sweep, tmp_path):
    options = [sweep[0], "--tag=train/loss", "--x=Training/Tokens_seen"]
    rows = list(csv.DictReader(io.StringIO(command("export", *options))))
    assert [(row["tag"], row["x"]) for row in rows] == [("train/loss", f"{it}00.0") for it in (1, 2, 3)]
    command("export", *options, "--format=wide", "-o", tmp_path / "x.parquet")
    found = pd.read_parquet(tmp_path / "x.parquet").to_dict("list")
    assert found == {
        "run": ["tb_logs/job"] * 3,
        "step": [0, 1, 2],
        "train/loss": [3, 1, 2],
        "x": [100, 200, 300],
    }


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("pyarrow", "pandas", ["export", "-o", "x.parquet"]),
        ("matplotlib", "plot", ["plot", "-o", "x.pdf"]),
        ("plotext", "plot", ["plot"]),
        ("apprise", "notify", ["watch", "--once", "--notify=json://127.0.0.1"]),
    ],
)
def test_a_missing_extra_is_named(sweep, monkeypatch, module, extra, arguments):
    monkeypatch.chdir(sweep[0])
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'vissl-tb[{extra}]'" in command(*arguments, ".", code=2)
    assert [path.name for path in sweep[0].iterdir()] == ["tb_logs"]


def test_diff_leads_with_hyperparameters_and_the_users_own_tags(tmp_path):
    for rate in (1, 2):
        with vissl_tb.TensorboardHook(tmp_path / str(rate)) as hook:
            hook.on_start(0)
            hook.log_hparams({"lr": rate})
            hook.log(0, {"Parameter_norms/bias": rate})
            hook.log(5, {"loss": rate})
    lines = command("diff", tmp_path / "1", tmp_path / "2", code=1).splitlines()
    assert lines[1] == "  lr: 1 in A, 2 in B" and lines[3].startswith("  loss at step 5")


def test_compact_says_that_it_leaves_out_kerass_embeddings(tmp_path, warned):
    write(tmp_path / "log", {}, [1])
    config = 'model_checkpoint_path: "train/ckpt" embeddings { tensor_name: "layer/embeddings" }'
    (tmp_path / "log" / "projector_config.pbtxt").write_text(config)
    command("compact", tmp_path / "log", tmp_path / "copy")
    assert len(warned("in a TensorFlow checkpoint")) == 1


@pytest.mark.parametrize(
    ("condition", "text"),
    [
        ("lr", "must be a column"),
        ("lr<1", "opt/lr"),
        ("__import__('os')=1", "There are"),
        ("seed=0,1", "is a number"),
    ],
)
def test_a_bad_condition_names_what_there_is(sweep, condition, text):
    assert text in command("runs", *sweep, "--where", condition, code=2)


def test_conditions_that_no_run_meets_are_told(sweep):
    assert command("runs", *sweep, "--where", "seed>7") == "None of 4 runs meets the conditions.\n"


def test_a_loop_of_links_and_a_looping_yaml_cost_a_warning(tmp_path, warned):
    write(tmp_path / "a", {}, [1])
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "a/tb_logs/job/hparams.yaml").write_text("a: &a {b: *a, c: *a}")
    assert len(command("runs", tmp_path, "--hparams").splitlines()) == 2
    assert warned("in a circle") and warned("hparams.yaml")


def test_keras_folders_are_one_experiment_and_versions_sort_by_number(tmp_path):
    for folder in ("keras/train", "keras/validation", "logs/version_10", "logs/version_2"):
        with SummaryWriter(tmp_path / folder) as writer:
            for step in range(3):
                writer.add_scalar("loss", len(folder), step)
    rows = [line.split() for line in command("runs", tmp_path, "--metric=validation/loss").splitlines()[1:]]
    assert [row[0] for row in rows] == ["keras", "logs/version_2", "logs/version_10"] and "16" in rows[0]


def test_diff_pairs_the_results_of_add_hparams_by_their_order(tmp_path):
    for name, score in (("a", 2), ("same", 2), ("other", 3)):
        with vissl_tb.open_writer(tmp_path / name, start_step=0) as writer:
            writer.add_scalar("score", 1, 0)  # so the result gets a sub-run
            writer.add_hparams({"out": name}, {"score": score})
    assert "agree: 2 tags" in command("diff", tmp_path / "a", tmp_path / "same")
    shown = command("diff", tmp_path / "a", tmp_path / "other", code=1)
    assert "hparams-1: score at step 0: 2.0 in A, 3.0 in B" in shown


def test_folders_from_a_shells_star_count_each_experiment_once(tmp_path, warned):
    write(tmp_path / "job", {"lr": 1}, [1])
    (path,) = tmp_path.glob("job/tb_logs/*/*tfevents*")
    for name in ("script", "submitit", "empty"):
        (tmp_path / name).mkdir()
    (tmp_path / "script" / path.name).symlink_to(path)
    assert len(json.loads(command("runs", *sorted(tmp_path.iterdir()), "--json"))) == 1
    assert [it.endswith("empty") and "submitit" not in it for it in warned()] == [True]
    assert "no event file" in command("runs", tmp_path / "empty", tmp_path / "submitit", code=2)


def test_a_group_is_named_once_by_an_override_that_the_script_repeats(tmp_path):
    for rate, seed in ((1, 0), (1, 1), (2, 0)):
        write(tmp_path / f"{rate}{seed}", {"LR": rate, "lr": rate, "SEED": seed, "seed": seed}, [1])
    groups = json.loads(command("runs", tmp_path, "--across=seed", "--json"))
    assert [it["group"] for it in groups] == [{"LR": 1}, {"LR": 2}]


def test_across_tells_a_runs_name_from_a_hyperparameter_that_looks_like_one(tmp_path):
    for number, (name, rate, seed) in enumerate(itertools.product(("resnet", "vit"), (1, 2), (0, 1))):
        names = {"dist_url": f"file:///{number}", "wandb": {"id": f"x{number}"}, "host": f"n{number // 5}"}
        write(tmp_path / str(number), {"name": name, "lr": rate, "seed": seed, **names}, [1])
    groups = json.loads(command("runs", tmp_path, "--across=seed", "--json"))
    assert [(*it["group"].values(), len(it["runs"])) for it in groups] == [
        (rate, name, 2) for rate in (1, 2) for name in ("resnet", "vit")
    ]
