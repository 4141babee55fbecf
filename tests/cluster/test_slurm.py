"""The demo on a real two-node SLURM."""

import json
import os
import re
import shutil
import sys
import time

import pytest

from vissl_tb.log.read.index import load_index

from support.commands import command
from support.health import blamed
from support.logs import csv_curve, curves, event_files
from support.processes import DEMO_CONFIG, PROGRAMS, ROOT, wait_for
from support.projects import MODEL, loss_by_experiment, make_project, unbroken_loss, write
from support.slurm import Slurm, missing_programs

pytestmark = pytest.mark.slow

CONFIG = ROOT / "configs" / "demo_slurm.yaml"
VISSL_TB = (sys.executable, "-m", "vissl_tb")
STEPS = "DEMO.STEPS=200"


@pytest.fixture(scope="module")
def cluster():
    if missing := missing_programs():
        reason = f"SLURM is not installed (no {', '.join(missing)})"
        pytest.fail(reason) if os.getenv("REQUIRE_SLURM") else pytest.skip(reason)
    private = Slurm()
    private.env["PYTHONPATH"] = str(PROGRAMS)
    try:
        private.start()
        yield private
    finally:
        private.stop()


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.clear()


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    shown = cluster.run(*VISSL_TB, "launch", CONFIG, STEPS, f"CHECKPOINT.DIR={folder}").stdout
    job = shown.split()[2]
    assert re.search(r"Time limit: \d+ h \d+ min", shown)
    assert f"Log directory: {folder / 'tb_logs' / job}" in shown
    cluster.wait_for_state(job, "COMPLETED")
    return folder / "tb_logs" / job


def launch_and_wait(slurm, folder, *overrides):
    """The `launch --wait` process and its job id, once the job stands still at step 120."""
    arguments = [CONFIG, STEPS, "ENTRYPOINT=jobs:patient_demo", f"CHECKPOINT.DIR={folder}", *overrides]
    with (folder / "shown").open("w") as output:
        launching = slurm.popen(*VISSL_TB, "launch", "--wait", *arguments, output=output)
    wait_for(lambda: (folder / "waiting").exists() or launching.poll() is not None, 200)
    return launching, re.match(r"Submitted job (\d+)", (folder / "shown").read_text())[1]


def assert_resumed_exactly(folder, job, unbroken, cause):
    (log_dir,) = (folder / "tb_logs").iterdir()
    assert (log_dir.name, len(event_files(log_dir))) == (job, 1)
    assert len(curves(unbroken)["Training/Loss"]) == 41
    assert curves(log_dir) == curves(unbroken)
    for tag in ("Training/Loss", "Testing/accuracy"):
        assert csv_curve(log_dir, tag) == csv_curve(unbroken, tag)
    (summary,) = json.loads(command("runs", folder, "--json"))
    attempts = [(it["start_step"], it["ended"], it["cause"]) for it in summary["attempts"]]
    assert attempts == [(0, "signalled", cause), (121, "closed", "")]
    assert summary["steps_redone"] == 0


@pytest.mark.parametrize("event", ["preemption", "preemption with grace", "scontrol requeue", "time limit"])
def test_a_two_node_job_survives(slurm, unbroken, tmp_path, event):
    partition = "grace" if "grace" in event else "low"
    launching, job = launch_and_wait(slurm, tmp_path, f"SLURM.PARTITION={partition}")
    if event == "time limit":  # SLURM then sends the warning at its next check, within 30 s
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=1")
        wait_for(lambda: slurm.state(job) != "RUNNING", 100, interval=0.5)
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    elif event == "scontrol requeue":
        slurm.run("scontrol", "requeue", job)
    else:
        slurm.preempt()
    assert launching.wait(200) == 0, (tmp_path / "shown").read_text()
    assert_resumed_exactly(tmp_path, job, unbroken, "SIGUSR2" if event == "time limit" else "SIGTERM")


def test_scancel_ends_the_job_for_good(slurm, tmp_path):
    launching, job = launch_and_wait(slurm, tmp_path)
    slurm.run("scancel", job)
    assert launching.wait(100) == 1
    assert "reports it as CANCELLED" in (tmp_path / "shown").read_text()
    assert slurm.state(job) == "CANCELLED"
    assert [it.ended for it in load_index(tmp_path / "tb_logs" / job).overview.attempts] == ["signalled"]


def test_wait_shows_the_traceback_of_a_failed_job(slurm, tmp_path):
    (tmp_path / "job.yaml").write_text(f"_BASE_: {CONFIG}\nMODE: raise\nENTRYPOINT: jobs:greet")
    comment = 'it\'s "a" $test #1'
    arguments = ["job.yaml", "CHECKPOINT.DIR=a b", f"SLURM.COMMENT={comment}"]
    hiding = {"SQUEUE_PARTITION": "high"}
    done = slurm.run(*VISSL_TB, "launch", "--wait", *arguments, cwd=tmp_path, code=1, env=hiding)
    assert "rank 1 raised" in done.stderr and "the culprit" in done.stderr
    assert slurm.run("squeue", "-h", "-tall", "-o%k", f"-j{done.stdout.split()[2]}").stdout.strip() == comment
    refused = slurm.run(*VISSL_TB, "launch", *arguments, "SLURM.PARTITION=none", cwd=tmp_path, code=1).stderr
    assert "invalid partition" in refused and "Traceback" not in refused


@pytest.mark.parametrize("cause", ["SIGUSR2", "SIGTERM"])
def test_the_example_script_with_torchrun(slurm, unbroken, tmp_path, cause):
    program = [PROGRAMS / "jobs.py", DEMO_CONFIG, STEPS, f"CHECKPOINT.DIR={tmp_path}"]
    job = slurm.sbatch("-pgrace", ROOT / "examples" / "torchrun.sbatch", *program, cwd=tmp_path)
    wait_for((tmp_path / "waiting").exists, 200)
    slurm.run("scancel", "--signal=USR2", job) if cause == "SIGUSR2" else slurm.preempt()
    slurm.wait_for_state(job, "COMPLETED")
    assert_resumed_exactly(tmp_path, job, unbroken, cause)


def test_an_arrays_tasks_log_apart_and_one_is_requeued_alone(slurm, tmp_path):
    wrapped = f"--wrap=exec {sys.executable} {PROGRAMS / 'array_task.py'} {tmp_path}"
    job = slurm.sbatch("--array=0-2", wrapped, cwd=tmp_path)
    wait_for(lambda: slurm.state(job).split() == ["COMPLETED"] * 3, 200, interval=0.5)
    found = sorted(curves(log_dir)["task"] for log_dir in (tmp_path / "tb_logs").iterdir())
    assert found == [[(0, 0)], [(0, 1)], [(0, 2), (1, 2)]]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("slow", "slow"),
        ("hang", "stall"),
        ("nan", "non_finite"),
        ("exception", "failure"),
        ("kill", "failure"),
    ],
)
def test_an_alert_names_the_rank(slurm, tmp_path, fault, kind):
    lines = [f"_BASE_: {CONFIG}", "ENTRYPOINT: jobs:faulty", f"FAULT: '{fault}'"]
    (tmp_path / "job.yaml").write_text(
        "\n".join([*lines, "DISTRIBUTED: {NUM_NODES: 1, NUM_PROC_PER_NODE: 3}"])
    )
    path = {"PYTHONPATH": f"{PROGRAMS}:{PROGRAMS.parent}"}
    slurm.run(*VISSL_TB, "launch", tmp_path / "job.yaml", f"CHECKPOINT.DIR={tmp_path}", env=path)
    assert wait_for(lambda: list(tmp_path.rglob("*tfevents*")) and blamed(tmp_path), 200, 0.5) == [
        (kind, [1])
    ]


def test_a_preempted_job_is_queued_until_it_is_cancelled(slurm, tmp_path):
    def state():
        return json.loads(slurm.run(*VISSL_TB, "runs", tmp_path, "--json").stdout)[0]["state"]

    _, job = launch_and_wait(slurm, tmp_path)
    assert state() == "running"
    slurm.sbatch("-phigh", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 200")
    slurm.wait_for_state(job, "PENDING")
    assert state() == "queued"
    slurm.run("scancel", job)
    assert state() == "stopped"


def test_lightnings_cli_survives_a_preemption(slurm, tmp_path):
    logger = "--trainer.logger=vissl_tb.integrations.lightning.TensorboardLogger --trainer.logger.save_dir=."
    fit = f"{sys.executable} {PROGRAMS / 'lightning_cli_job.py'} fit {logger} --trainer.max_epochs=3"
    wrapped = f"--wrap=srun {fit} --trainer.log_every_n_steps=1 --trainer.devices=1"
    job = slurm.sbatch("--requeue", wrapped, cwd=tmp_path, env={"PYTHONPATH": str(PROGRAMS.parent)})
    wait_for((tmp_path / "waiting").exists, 200)
    slurm.preempt()
    slurm.wait_for_state(job, "COMPLETED")
    log_dir = tmp_path / "lightning_logs" / job
    weight, velocity, expected = 1.0, 0.0, []
    for step in range(30):
        expected.append((step, pytest.approx(weight**2, abs=1e-5)))
        velocity = 0.9 * velocity + 2 * weight
        weight -= 0.01 * velocity
    assert curves(log_dir)["loss"] == expected and len(event_files(log_dir)) == 1
    assert [attempt.start_step for attempt in load_index(log_dir).overview.attempts] == [0, 14]


def test_a_site_that_warns_with_term(slurm, tmp_path):
    """The first TERM is a warning, and the second is `scancel`'s, which must not bring the job back."""
    (tmp_path / "job.py").write_text(
        "import pathlib, signal, time, vissl_tb\n"
        "with vissl_tb.PreemptionGuard(requeue_on=[signal.SIGTERM]) as guard:\n"
        "    pathlib.Path(f'waiting-{vissl_tb.detect_job().restart_count}').touch()\n"
        "    while not guard.should_stop():\n"
        "        time.sleep(0.1)\n"
    )
    job = slurm.sbatch("--requeue", f"--wrap=exec {sys.executable} job.py", cwd=tmp_path)
    wait_for((tmp_path / "waiting-0").exists)
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    wait_for((tmp_path / "waiting-1").exists, 200)
    slurm.run("scancel", job)
    slurm.wait_for_state(job, "CANCELLED")
    assert "stopping after SIGTERM" in (tmp_path / f"slurm-{job}.out").read_text()


def test_the_watcher_passes_over_a_preemption_and_tells_a_crash_loop_once(slurm, tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    helpers = [slurm.popen(sys.executable, PROGRAMS / "webhook.py", tmp_path)]
    url = wait_for(lambda: (tmp_path / "messages").exists() and (tmp_path / "url").read_text())
    options = ["--every=0.5", "--grace=20", "--state", tmp_path / "state", "--notify", url]
    helpers.append(slurm.popen("env", "no_proxy=127.0.0.1", *VISSL_TB, "watch", jobs, *options))
    try:
        program = f"{sys.executable} {PROGRAMS / 'requeued_job.py'} {jobs}"
        slurm.sbatch("--requeue", f"--wrap={program}/preempted wait", cwd=tmp_path)
        wait_for((jobs / "preempted/started-0").exists)
        slurm.preempt()
        wait_for((jobs / "preempted/started-1").exists, 120)
        assert json.loads((tmp_path / "messages").read_text()) == []
        slurm.sbatch(
            "--requeue", f"--wrap={program}/loop crash || scontrol requeue $SLURM_JOB_ID", cwd=tmp_path
        )
        wait_for((jobs / "loop/started-4").exists, 240)
        time.sleep(2)
        (message,) = json.loads((tmp_path / "messages").read_text())
        assert "no_progress" in message and "ValueError: a bad sample" in message
    finally:
        for helper in helpers:
            helper.kill()


def test_a_sweep_ends_on_pinned_code_after_preemptions_and_a_crash(slurm, tmp_path):
    write(make_project(tmp_path), {"hold": "", "crash-0.2-1": ""})
    sweep = [*VISSL_TB, "launch", "job.yaml", "--multirun", "LR=0.1,0.2,0.3", "SEED=0,1"]
    sweep += ["SLURM.USE_SLURM=true", "SLURM.ARRAY_PARALLELISM=3"]

    def launch():
        return slurm.run(*sweep, cwd=tmp_path).stdout

    def wait_until_idle():
        wait_for(lambda: not slurm.run("squeue", "-h").stdout, seconds=300, interval=0.5)

    assert len(set(re.findall(r"submitted as job (\d+)_\d", launch()))) == 1
    write(tmp_path, {"model.py": "not Python"})
    wait_for(lambda: len(list(tmp_path.glob("out/*/waiting"))) == 3, 200)
    assert launch().count(": left (") == 6
    slurm.preempt()
    wait_for(lambda: "RUNNING" not in slurm.run("squeue", "-h", "-plow", "-o%T").stdout, interval=0.1)
    (tmp_path / "hold").unlink()
    wait_until_idle()
    write(tmp_path, {"model.py": MODEL})
    (tmp_path / "crash-0.2-1").unlink()
    assert re.findall(r"(.*): submitted as", launch()) == ["out/LR=0.2,SEED=1"]
    wait_until_idle()
    assert launch().count("is finished") == 6
    assert loss_by_experiment(tmp_path / "out") == {
        f"LR={lr},SEED={seed}": pytest.approx(unbroken_loss(lr, seed))
        for lr in (0.1, 0.2, 0.3)
        for seed in (0, 1)
    }
    rows = slurm.run(*VISSL_TB, "runs", tmp_path / "out").stdout
    assert (rows.count("LR="), rows.count("finished")) == (6, 6)
    jobs = json.loads(command("runs", tmp_path / "out", "--json"))
    assert sorted(len(job["attempts"]) for job in jobs) == [1, 1, 1, 1, 2, 2, 2]
    groups = json.loads(command("runs", tmp_path / "out", "--across=SEED", "--metric=loss", "--json"))
    assert [(it["metrics"]["loss"]["n"], it["metrics"]["loss"]["mean"]) for it in groups] == [
        (2, pytest.approx(1.5 * unbroken_loss(lr, 0)[-1])) for lr in (0.1, 0.2, 0.3)
    ]


@pytest.mark.parametrize("event", ["time limit", "preemption with grace"])
def test_a_command_saves_and_is_requeued_though_its_wrapper_and_another_rank_end_first(
    slurm, tmp_path, event
):
    script = """\
train() {
    [ "$RANK" = 0 ] && trap 'sleep 3; touch saved; exit 1' TERM USR2
    echo "$RANK" >> starts
    [ "$SLURM_RESTART_COUNT" ] || sleep 300
}
(train)  # this wrapper dies of the signal at once
exit
"""
    busy_controller = f'#!/bin/sh\nsleep 2\nexec {shutil.which("scontrol")} "$@"\n'
    write(make_project(tmp_path), {"job.sh": script, "bin/scontrol": busy_controller})
    (tmp_path / "bin/scontrol").chmod(0o755)
    options = ["SLURM.USE_SLURM=true", "SLURM.PARTITION=grace", "DISTRIBUTED.NUM_NODES=2"]
    launch = [*VISSL_TB, "launch", "job.yaml", *options, "--", "bash", "job.sh"]
    job = slurm.run(
        *launch, cwd=tmp_path, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    ).stdout.split()[2]
    write(tmp_path, {"job.sh": "false"})
    wait_for(lambda: (tmp_path / "starts").exists() and len((tmp_path / "starts").read_text().split()) == 2)
    slurm.run("scancel", "--signal=USR2", job) if event == "time limit" else slurm.preempt()
    slurm.wait_for_state(job, "COMPLETED")
    assert sorted((tmp_path / "starts").read_text().split()) == ["0", "0", "1", "1"]
    assert (tmp_path / "saved").exists()


def test_why_names_the_rank_of_a_command_that_failed_first(slurm, tmp_path):
    script = """\
import sys, time, torch
from torch.utils.tensorboard import SummaryWriter

torch.distributed.init_process_group("gloo")
writer = SummaryWriter(f"out/{time.time()}")
if torch.distributed.get_rank() == 0:
    writer.add_scalar("loss", 1.0, 0)
    writer.flush()
torch.distributed.barrier()
assert torch.distributed.get_rank() == 0, "the culprit"
try:
    torch.distributed.barrier()
finally:
    time.sleep(5)
"""
    write(make_project(tmp_path), {"ddp.py": script})
    launch = [*VISSL_TB, "launch", "job.yaml", "SLURM.USE_SLURM=true", "DISTRIBUTED.NUM_NODES=2"]
    job = slurm.run(*launch, "--", sys.executable, "ddp.py", cwd=tmp_path).stdout.split()[2]
    slurm.wait_for_state(job, "FAILED")
    told = slurm.run(*VISSL_TB, "why", job, cwd=tmp_path).stdout
    assert re.search(r"Cause: rank 1 on \S+ ended first .*AssertionError: the culprit", told), told
    assert "Ranks: 2" in told


@pytest.mark.parametrize(("how", "state"), [([], "stopped"), (["--signal=USR2"], "finished")])
def test_a_command_that_exits_with_0_at_a_signal_has_not_finished(slurm, tmp_path, how, state):
    script = """\
import os, pathlib, signal, sys, time
from tensorboardX import SummaryWriter

for number in (signal.SIGTERM, signal.SIGUSR2):
    signal.signal(number, lambda *_: sys.exit(0))
start = 5 * int(os.getenv("SLURM_RESTART_COUNT", 0))
with SummaryWriter("out/logs") as writer:
    for step in range(start, start + 5):
        writer.add_scalar("loss", 1.0, step)
    pathlib.Path("waiting").touch()
    time.sleep(0 if start else 300)
"""
    write(make_project(tmp_path), {"plain.py": script})
    launch = [*VISSL_TB, "launch", "job.yaml", "SLURM.USE_SLURM=true", "--", sys.executable, "plain.py"]
    job = slurm.run(*launch, cwd=tmp_path).stdout.split()[2]
    wait_for((tmp_path / "waiting").exists)
    slurm.run("scancel", *how, job)
    slurm.wait_for_state(job, "COMPLETED" if how else "CANCELLED")
    (row,) = json.loads(slurm.run(*VISSL_TB, "runs", "out", "--json", cwd=tmp_path).stdout)
    assert (row["state"], row["last_step"]) == (state, 9 if how else 4)
