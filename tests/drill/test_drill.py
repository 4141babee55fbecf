import signal
import sys
from pathlib import Path

import psutil
import pytest

from vissl_tb.drill.injected_signal import InjectedSignal

from support.processes import DEMO_CONFIG, PROGRAMS, cli, isolated, python, run

pytestmark = pytest.mark.slow


@pytest.fixture
def drill(tmp_path):
    def run(*arguments, code):
        (tmp_path / "count.yaml").write_text("ENTRYPOINT: jobs:count\nMODE: ''")
        done = cli(
            "drill",
            *arguments,
            code=code,
            cwd=tmp_path,
            env={"PYTHONPATH": str(PROGRAMS), "TMPDIR": str(tmp_path)},
        )
        assert not (tmp_path / "runs").exists()
        return done.stdout + done.stderr

    return run


ONE_RANK = "DISTRIBUTED.NUM_PROC_PER_NODE=1"  # each process takes seconds to import torch


@pytest.mark.parametrize("options", [["--kills=2", ONE_RANK], ["--kills=1", "--signal=TERM"]])
def test_the_demo_resumes_exactly(drill, options):
    assert "resumes exactly: " in drill(DEMO_CONFIG, "DEMO.STEPS=200", *options, code=0)


def test_a_demo_that_forgets_its_optimizer_is_caught(drill):
    report = drill(
        DEMO_CONFIG, "DEMO.STEPS=200", "ENTRYPOINT=jobs:forgetful_demo", ONE_RANK, "--kills=1", code=1
    )
    assert "First difference: Training/Loss at step 155" in report
    assert "resume at step 150, which points to optimizer" in report


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["MODE=silent"], 1, "logged nothing"),
        (["MODE=bulk"], 1, "ended before it could be killed"),
        (["MODE=random"], 1, "not deterministic"),
        (["MODE=skipping"], 1, "resumes one step too late"),
        (["MODE=unsaved"], 1, "nothing was resumed"),
        (["MODE=rounding", "--rtol=1e-3", "--signal=TERM"], 0, "within rtol"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_each_outcome_is_explained(drill, arguments, code, text):
    assert text in drill("count.yaml", "--kills=1", *arguments, code=code)


PLAIN = [str(PROGRAMS / "plain_job.py"), "{dir}"]


@pytest.mark.parametrize(
    ("command", "code", "text"),
    [
        ([sys.executable, *PLAIN], 0, "resumes exactly: 1 tag and 60 points"),
        ([sys.executable, *PLAIN, "forgetful"], 1, "points to optimizer"),
        ([sys.executable, *PLAIN, "stock"], 0, "resumes exactly: 1 tag and 60 points"),
        ([sys.executable, *PLAIN, "stock recounting"], 1, "step counter starts again"),
        ([sys.executable, *PLAIN, "stock clock"], 1, "the step of 'lap' went far back"),
        ([sys.executable, *PLAIN, "stock late"], 1, "Log first, and then save"),
        ([sys.executable, "-I", *PLAIN, "stock"], 1, "out of reach"),
        ([sys.executable, PLAIN[0]], 2, "must have {dir}"),
    ],
    ids=["plain", "forgetful", "stock", "recounting", "clock", "late", "isolated", "no folder"],
)
def test_a_command(drill, tmp_path, command, code, text):
    assert text in drill("--kills=1", "--", *command, code=code)
    assert not [
        it for it in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(it.info["cmdline"] or ())
    ]


@pytest.mark.parametrize(
    "launcher", ["torchrun --nproc-per-node=2", "accelerate launch --multi_gpu --num_processes=2"]
)
def test_a_command_under_a_launcher(tmp_path, launcher):
    name, *options = launcher.split()
    command = [Path(sys.executable).with_name(name), *options, *PLAIN]
    shown = run(
        *isolated(), sys.executable, "-m", "vissl_tb", "drill", "--kills=1", "--", *command, cwd=tmp_path
    )
    assert "resumes exactly: " in shown.stdout


def test_a_script_in_a_configs_place(drill):
    assert "drill -- python train.py {dir}" in drill("train.py", code=2)


def test_an_injected_signal_spares_other_logs_and_the_sites_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('the site has its own')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    injected = InjectedSignal(0, signal.SIGKILL, str(tmp_path / "drilled"), str(tmp_path / "marker"))
    source = """
        import vissl_tb
        for folder in ("other", "drilled"):
            vissl_tb.SummaryWriter(folder).add_scalar("a", 1, 1)
            print(folder, flush=True)
    """
    done = python(source, cwd=tmp_path, env=injected.as_environment(), code=-signal.SIGKILL)
    assert done.stdout == "the site has its own\nother\n" and (tmp_path / "marker").exists()
