"""The demo, installed outside the checkout. Its dependencies come from the tests' own environment."""

import re
import shutil
import sys

import pytest

from support.logs import csv_rows, curves, event_files
from support.processes import ROOT, run

pytestmark = pytest.mark.slow

PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_with_no_checkout(tmp_path, source):
    project, site, home = tmp_path / "project", tmp_path / "site", tmp_path / "home"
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
    run(*PIP, "install", *OFFLINE, "--target", site, requirement)
    shutil.rmtree(project)
    assert (site / "vissl_tb" / "py.typed").exists()
    (home / "runs" / "demo-1").mkdir(parents=True)  # as after an earlier run
    options = {"cwd": home, "env": {"PYTHONPATH": str(site)}}
    assert run(
        sys.executable, "-c", "import vissl_tb; print(vissl_tb.__file__)", **options
    ).stdout.startswith(str(site))

    shown = run(site / "bin" / "vissl-tb", "demo", **options).stdout
    assert float(re.search(r"Test accuracy: (.*)%", shown)[1]) > 95
    assert "Attempts: 2, steps redone: 0" in shown and "Where the time went" in shown
    assert shown.endswith("tensorboard --logdir runs/demo-2\n")
    (log_dir,) = (home / "runs" / "demo-2" / "tb_logs").iterdir()
    assert list(home.rglob("*tfevents*")) == event_files(log_dir)[:1]
    assert [step for step, _ in curves(log_dir)["Training/Loss"]] == list(range(0, 600, 5))
    assert len(csv_rows(home / "runs" / "demo-2" / "predictions.csv")) == 361
