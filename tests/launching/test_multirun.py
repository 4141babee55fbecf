"""`launch --multirun` and `launch -- COMMAND`, on this machine and with a stand-in for SLURM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import vissl_tb
from vissl_tb.common.file_names import LAUNCHED_NAME
from vissl_tb.launching.sweep import jobs_to_launch, split_values
from vissl_tb.log.layout import read_submission

from support.commands import command
from support.processes import cli
from support.projects import MODEL, commit_all, git, loss_by_experiment, make_project, unbroken_loss, write

SWEEP = ("launch", "job.yaml", "--multirun")
ON_SLURM = "SLURM.USE_SLURM=true"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = make_project(tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """The scripts that sbatch has got. Their jobs stay pending. 64 CPUs are refused while `full` exists."""
    scripts, tools = tmp_path / "scripts", tmp_path / "bin"
    sbatch = f"""#!/bin/sh
        [ -e {tmp_path}/full ] && grep -q task=64 "$1" && echo QOSMaxSubmitJobPerUserLimit >&2 && exit 1
        sleep 0.5; cat "$1" >> {scripts}; echo "Submitted batch job $(grep -c ^srun {scripts}) on cluster far"
    """
    squeue = f"""#!/bin/sh
        [ -e {tmp_path}/down ] && exit 1
        for word; do case $word in --jobs=*) ids=${{word#*=}};; --clusters=far) is_far=1;; esac; done
        for id in $(echo $ids | tr , ' '); do [ $is_far ] && echo "$id|PENDING||Priority|1||$id"; done; true
    """
    write(
        tools,
        {"sbatch": sbatch, "squeue": squeue, **dict.fromkeys(["srun", "sacct", "scontrol"], "#!/bin/sh\n")},
    )
    for tool in tools.iterdir():
        tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    return scripts


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3,3e-3", ["1e-3", "3e-3"]),
        ("[1,2],[3]", ["[1,2]", "[3]"]),
        ("'a,b',c", ["'a,b'", "c"]),
        ("it's,Bob's", ["it's", "Bob's"]),
        (r"a\,b", ["a,b"]),
        ("range(1,7,2)", ["1", "3", "5"]),
        ("choice(a, b)", ["a", "b"]),
    ],
)
def test_values_are_split_as_hydra_does(text, values):
    assert split_values("KEY", text) == values


@pytest.mark.parametrize(
    ("overrides", "folders"),
    [
        (["SEED=0,1", "LR=1e-3", "SLURM.NAME=x"], ["out/LR=1e-3,SEED=0", "out/LR=1e-3,SEED=1"]),
        (["NOTE=../a b,'c,d',a: b #c"], ["out/NOTE=..%2Fa b", "out/NOTE=c%2Cd", "out/NOTE=a: b #c"]),
        (["CHECKPOINT.DIR=s/${SEED}", "SEED=0,1"], ["s/0", "s/1"]),
        (["CHECKPOINT.DIR=s/${SEED}", "SEED=0"], ["s/0"]),
        (["CHECKPOINT.DIR=s/${SEED}", "LR=1,2"], ["s/0/LR=1", "s/0/LR=2"]),
        (["HF_TOKEN=swordfish99"], ["out/HF_TOKEN=***"]),
    ],
)
def test_each_job_has_a_folder_of_its_own(project, overrides, folders):
    specs = jobs_to_launch("job.yaml", overrides, [], multirun=True)
    assert [spec.options.checkpoint_dir for spec in specs] == [str(project / it) for it in folders]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["LRR=1,2"], "did you mean LR"),
        (["LR="], "empty value"),
        (["LR=1,,2"], "empty value"),
        (["SEED=range(0)"], "no value"),
        (["SEED=0,0"], "2 jobs would share the folder"),
        (["SEED=range(100)", "LR=range(100)"], "10,000 jobs"),
        (["SEED=range(99999999999999)"], "a sweep may have 1,000"),
        (["LOG_FREQUENCY=1,0"], "LOG_FREQUENCY must be"),
        (["SEED=0,1", "--", "true"], "has no {SEED}"),
        (["--", "true", "{SEDE}"], "did you mean SEED"),
        (["--", "train.py"], "python train.py"),
    ],
)
def test_bad_input_is_refused_before_anything_is_submitted(project, words, message):
    assert message in command(*SWEEP, *words, code=2)
    assert not (project / "out").exists()


@pytest.mark.slow
def test_the_same_command_brings_a_sweep_to_its_end(project):
    commit = commit_all(project)
    write(project, {"crash-0.1-0": "", "model.py": f"{MODEL}\t\n# edited\n", "new.py": "NEW = 1"})
    first = cli(*SWEEP, "SEED=0,1", code=1)
    assert "MemoryError" in first.stderr and first.stdout.count("completed") == 1
    (project / "crash-0.1-0").unlink()
    plan = command(*SWEEP, "SEED=0,1", "--dry-run").splitlines()
    assert [line.split(" (")[0] for line in plan] == ["out/SEED=0: would submit", "out/SEED=1: would leave"]
    assert cli(*SWEEP, "SEED=0,1").stdout.count("submitted as") == 1
    assert command(*SWEEP, "SEED=0,1", "SLURM.MEM_GB=9").count("is finished") == 2
    assert command(*SWEEP, "SEED=0,1", "--force", "--dry-run").count("would submit") == 2
    assert loss_by_experiment("out") == {f"SEED={it}": pytest.approx(unbroken_loss(0.1, it)) for it in (0, 1)}
    assert len({read_submission(it, LAUNCHED_NAME).snapshot for it in project.glob("out/*/tb_logs/*")}) == 1
    assert not [it for it in project.glob("out/**/*") if it.is_symlink() and it.is_dir()]  # for TensorBoard
    assert "\n2 " in command("runs", "out", "--across", "SEED", "--metric", "loss")

    config = yaml.safe_load(command("why", "out/SEED=1", "--config"))
    assert (config["SEED"], config["HF_TOKEN"]) == (1, "***")
    assert not [it for it in project.glob("out/*/tb_logs/*/*") if b"hunter2" in it.read_bytes()]
    assert "torch==2" in command("why", "out/SEED=1", "--packages")
    assert f"Commit: {commit}, with uncommitted changes" in command("why", "out/SEED=1")
    git(project.parent, "clone", "project", "clone")
    (project.parent / "patch").write_text(command("why", "out/SEED=1", "--diff"))
    git(project.parent / "clone", "apply", "../patch")
    for name in ("model.py", "new.py"):
        assert (project.parent / "clone" / name).read_text() == (project / name).read_text()

    (project / "job.yaml").write_text((project / "job.yaml").read_text().replace("STEPS: 20", "STEPS: 30"))
    assert "the config has changed" in cli(*SWEEP, "SEED=1").stdout
    assert loss_by_experiment("out")["SEED=1"] == pytest.approx(unbroken_loss(0.1, 1, steps=30))


SCRIPT = """\
import json, os, sys
from pathlib import Path
from tensorboardX import SummaryWriter
import model

Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps([model.VERSION, *sys.argv[2:]]))
Path("model.py").write_text("raise SyntaxError")
Path("plain.py").write_text("raise SyntaxError")
if os.environ["RANK"] == "0":
    writer = SummaryWriter("anywhere")
    for step in range(3):
        writer.add_scalar("loss", step, step)
    sys.exit(3 if "fail" in sys.argv else 0)
"""


@pytest.mark.slow
def test_a_commands_own_error_is_the_cause(project):
    write(project, {"plain.py": "import missing_module"})
    error = cli("launch", "job.yaml", "--", sys.executable, "plain.py", code=1).stderr
    assert "exited with code 1" in error and "submission.py" not in error
    assert "Cause: ModuleNotFoundError: No module named 'missing_module'." in command("why", "out")


@pytest.mark.slow
def test_an_unchanged_script_runs_on_each_rank_with_its_text_and_its_code(project):
    write(project, {"plain.py": SCRIPT, "model.py": "VERSION = 1"})
    text = 'it\'s a/b $(touch x); "y"'
    script = ["--", sys.executable, "plain.py", "{dir}", "{NOTE}", "{epoch}", "{{LR}}", "lr={LR}"]
    error = cli(*SWEEP, f"NOTE=fail,{text}", "DISTRIBUTED.NUM_PROC_PER_NODE=2", *script, code=1).stderr
    assert "exited with code 3" in error
    (folder,) = project.glob("out/*NOTE=it*")
    for rank in "01":
        assert json.loads((folder / rank).read_text()) == [1, text, "{epoch}", "{LR}", "lr=0.1"]
    rows = json.loads(command("runs", "out", "--json"))
    assert [(row["state"], row["hparams"]["NOTE"]) for row in rows] == [
        ("failed", "fail"),
        ("finished", text),
    ]
    assert not (project / "x").exists()


@pytest.mark.slow
def test_two_commands_at_once_submit_each_job_once(project, queue):
    words = [sys.executable, "-m", "vissl_tb", *SWEEP, "SEED=0,1,2", ON_SLURM, "SLURM.ARRAY_PARALLELISM=2"]
    both = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    shown = "".join(it.communicate()[0] for it in both)
    assert (shown.count("submitted as job 1_"), shown.count("is queued")) == (3, 3)
    assert queue.read_text().count("--array=0-2%2") == 1
    assert [row["state"] for row in json.loads(command("runs", "out", "--json"))] == ["queued"] * 3
    (queue.parent / "down").touch()
    assert "SLURM does not say" in command(*SWEEP, "SEED=0,1,2", ON_SLURM, code=1)
    assert queue.read_text().count("--array") == 1


@pytest.mark.parametrize("logs", [True, False])
def test_a_single_job_is_refused_beside_its_twin(project, queue, logs):
    words = ["launch", "job.yaml", ON_SLURM, f"HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD={logs}"]
    command(*words)
    assert "job 1 is queued. That job has the same config" in command(*words, "SLURM.QOS=high", code=2)
    assert "Submitted job 2" in command(*words, "--force")
    assert "Submitted job 3" in command(*words, "LR=1")
    assert (project / "out/tb_logs").exists() == logs
    (queue.parent / "down").touch()
    assert "SLURM does not say whether job 2 is still there. That job" in command(*words, code=2)


def test_a_job_that_is_forced_beside_a_queued_one_does_not_go_on_from_it(project, queue):
    command(*SWEEP, ON_SLURM, "SEED=0")
    command(*SWEEP, ON_SLURM, "SEED=0", "--force")
    assert [read_submission(it).follows for it in project.glob("out/*/tb_logs/*")] == ["", ""]


def test_each_job_of_a_sweep_has_the_snapshot_that_it_asks_for(project, queue, tmp_path):
    write(tmp_path, {"one/a.py": "", "two/a.py": ""})
    scripts = f"NOTE={tmp_path}/one/a.py,{tmp_path}/two/a.py"
    command(*SWEEP, ON_SLURM, "SLURM.SNAPSHOT=false,true", scripts, "--", "python3", "{NOTE}")
    snapshots = [read_submission(it).snapshot for it in sorted(project.glob("out/*/tb_logs/*"))]
    assert [bool(it) for it in snapshots] == [False, True] * 2 and len(set(snapshots)) == 3


def test_the_same_command_goes_on_after_sbatch_has_failed_halfway(project, queue):
    words = [*SWEEP, ON_SLURM, "SLURM.NUM_CPU_PER_PROC=1,64", "SEED=0,1"]
    Path(queue.parent, "full").touch()
    assert command(*words, code=1).count("submitted as job 1_") == 2
    Path(queue.parent, "full").unlink()
    shown = command(*words)
    assert (shown.count("submitted as job 2_"), shown.count("is queued")) == (2, 2)


@pytest.mark.parametrize(
    ("first", "second", "is_twin"),
    [
        (["NOTE=https://data.example/set?v=1"], ["NOTE=https://data.example/set?v=2"], False),
        (["--", "true", "--dataset-key", "a"], ["--", "true", "--dataset-key", "b"], False),
        (["--", "true", "x" * 5000, "a"], ["--", "true", "x" * 5000, "b"], False),
        (["--", "true", "--api-key", "a"], ["--", "true", "--api-key", "b"], True),
        (["HF_TOKEN=one"], ["HF_TOKEN=two"], True),
        (["NOTE=mysql://me:one@db/x"], ["NOTE=mysql://me:two@db/x"], True),
    ],
)
def test_any_change_but_that_of_a_credential_makes_another_job(project, queue, first, second, is_twin):
    command("launch", "job.yaml", ON_SLURM, *first)
    shown = command("launch", "job.yaml", ON_SLURM, *second, code=2 if is_twin else 0)
    assert ("job 1 is queued" if is_twin else "Submitted job 2") in shown


def test_values_that_are_masked_alike_get_folders_of_their_own(project):
    specs = jobs_to_launch(
        "job.yaml", ["NOTE=https://d.example/?v=1,https://d.example/?v=2"], [], multirun=True
    )
    folders = {spec.options.checkpoint_dir for spec in specs}
    assert len(folders) == 2 and not [it for it in folders if "v=" in it]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--multirun"]])
def test_a_secret_is_masked_where_it_comes_before_its_name(project, queue, flags):
    cli("launch", "job.yaml", *flags, ON_SLURM, "NOTE=login hunter2-is-a-secret")
    (record,) = project.glob("out/**/tb_logs/*/*")
    assert "login" in record.read_text() and "hunter2" not in f"{record} {record.read_text()}"


def test_a_sweep_that_is_reached_through_a_link_is_the_same_sweep(project, queue):
    words = [ON_SLURM, "SEED=0,1", "--", "true", "{SEED}", "--out={dir}/x"]
    command(*SWEEP, *words)
    (project / "link").symlink_to("out")
    assert command(*SWEEP, "CHECKPOINT.DIR=link", *words).count("(job 1_") == 2
    assert "another config" not in command(*SWEEP, "CHECKPOINT.DIR=link", *words)


SEARCH = """\
import os, sys, time
from pathlib import Path
from tensorboardX import SummaryWriter
from tensorboardX.summary import hparams

out, kill_at = Path(sys.argv[1]), tuple(map(int, sys.argv[2].split("-")))
out.mkdir(parents=True, exist_ok=True)
for trial in range(3):
    saved = out / f"saved-{trial}"
    if (start := int(saved.read_text()) if saved.exists() else 0) == 30:
        continue
    writer = None
    for step in range(start, 30):
        if (trial, step) == kill_at and not (out / "killed").exists():
            (out / "killed").touch()
            writer and writer.flush()
            os.kill(os.getpid(), 9)
        if writer is None:
            writer = SummaryWriter(f"{out}/{os.getpid()}/trial{trial}")
            writer.file_writer.add_summary(hparams({"trial": trial}, {})[1])
        writer.add_scalar("loss", 100 * trial + step, step)
        if step % 10 == 9:
            saved.write_text(str(step + 1))
    writer.close()
"""


@pytest.mark.slow
def test_a_search_that_is_killed_in_a_later_trial_goes_on_with_one_experiment_for_each(project):
    write(project, {"search.py": SEARCH})
    words = [*SWEEP, "NOTE=1-15,1-0", "--", sys.executable, "search.py", "{dir}", "{NOTE}"]
    cli(*words, code=1)
    assert cli(*words).stdout.count("submitted as") == 2
    assert command(*words).count("is finished") == 2
    for folder in project.glob("out/NOTE*"):
        frame = vissl_tb.read_dataframe(folder)
        curves = [(set(it["hparams/trial"]), list(it.value)) for _, it in frame.groupby("experiment")]
        expected = [({trial}, [100 * trial + step for step in range(30)]) for trial in range(3)]
        assert sorted(curves, key=lambda it: it[1]) == expected
    command("runs", "out", "--check")
