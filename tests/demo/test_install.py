"""The demo, installed outside the checkout. Its dependencies come from the tests' own environment."""

import os
import re
import shutil
import sys

import pytest

from support.logs import csv_rows, curves, event_files
from support.processes import PROGRAMS, ROOT, run

pytestmark = pytest.mark.slow

PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def install(tmp_path, source):
    """Install a copy of the project from a wheel or from git, delete the copy, and return the folder."""
    project, site = tmp_path / "project", tmp_path / source
    shutil.copytree(ROOT / "vissl_tb", project / "vissl_tb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *arguments)
        requirement = f"git+file://{project}"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    shutil.rmtree(project)
    return site


def files_of(site):
    paths = [*(site / "vissl_tb").rglob("*"), site / "bin" / "vissl-tb"]
    return {path.relative_to(site): path.read_bytes() for path in paths if path.is_file()}


def test_the_demo_runs_with_no_checkout(tmp_path):
    site, home = install(tmp_path, "wheel"), tmp_path / "home"
    assert files_of(install(tmp_path, "git")) == files_of(site)  # so one run of the demo covers both
    assert (site / "vissl_tb" / "py.typed").exists()

    (home / "runs" / "demo-1").mkdir(parents=True)  # as after an earlier run
    options = {"cwd": home, "env": {"PYTHONPATH": f"{site}{os.pathsep}{PROGRAMS}"}}
    imported = run(sys.executable, "-c", "import vissl_tb; print(vissl_tb.__file__)", **options).stdout
    assert imported.startswith(str(site))
    shown = run(site / "bin" / "vissl-tb", "demo", **options).stdout
    assert float(re.search(r"Test accuracy: (.*)%", shown)[1]) > 95
    assert "Attempts: 2, steps redone: 0" in shown and "Where the time went" in shown
    assert shown.endswith("tensorboard --logdir runs/demo-2\n")
    (log_dir,) = (home / "runs" / "demo-2" / "tb_logs").iterdir()
    assert list(home.rglob("*tfevents*")) == event_files(log_dir)[:1]
    assert [step for step, _ in curves(log_dir)["Training/Loss"]] == [*range(0, 600, 5), 599]
    assert "The job has finished" in (home / "runs" / "demo-2" / "report.html").read_text()
    assert len(csv_rows(home / "runs" / "demo-2" / "predictions.csv")) == 361
