"""What a snapshot holds, what a process imports from it, and what is told where there is none."""

import json
import os
import re
import subprocess
import sys

import pytest

from vissl_tb.common.file_names import SNAPSHOT_DIFF_NAME
from vissl_tb.injection import boot_variables
from vissl_tb.injection.pinning import SNAPSHOT_VARIABLE
from vissl_tb.launching import snapshot
from vissl_tb.launching.snapshot import take_snapshot

from support.commands import command
from support.projects import commit_all, git, write


def copied(folder):
    paths = (os.path.join(at, name) for at, _, names in os.walk(folder) for name in names if name[0] != ".")
    return sorted(os.path.relpath(path, folder) for path in paths if not os.path.islink(path))


@pytest.mark.parametrize("has_git", [False, True])
def test_source_is_copied_once_and_the_rest_is_linked(tmp_path, has_git):
    sources = {"train.py": "", "pkg/a.py": "", "configs/a.yaml": ""}
    others = [
        "pkg/vocab.txt",
        "data/a/1.jpg",
        "env/pyvenv.cfg",
        "env/lib/b.py",
        "old/last_checkpoint",
        "old/c.yaml",
    ]
    write(tmp_path, sources | dict.fromkeys(others, "kept"))
    if has_git:
        write(tmp_path, {".gitignore": "build", "build/c.py": ""})
        commit_all(tmp_path)
    write(tmp_path, {"untracked.py": ""})
    first = take_snapshot(tmp_path, tmp_path / "store")
    assert copied(first.folder) == sorted([*sources, "untracked.py"])
    assert [(first.folder / name).read_text() for name in others] == ["kept"] * len(others)
    assert first.has_changes == has_git
    if has_git:
        assert "?? untracked.py" in git(tmp_path, "status", "--porcelain")
    write(tmp_path, {"slurm-1.out": "later"})
    assert take_snapshot(tmp_path, tmp_path / "store") == first
    assert (first.folder / "slurm-1.out").read_text() == "later"
    write(tmp_path, {"pkg/a.py": "edited"})
    assert take_snapshot(tmp_path, tmp_path / "store").folder != first.folder


def test_json_is_copied_if_it_is_a_config(tmp_path):
    configs = ["ds_config.json", "configs/vit/base.json", "pkg/model_configs/a.json", "pkg/config.json"]
    others = ["results.json", "pkg/confusion.json", "out/checkpoint-5/config.json", "configs/labels.json"]
    write(tmp_path, dict.fromkeys(["pkg/a.py", *configs[1:], *others], "{}"))
    commit_all(tmp_path)
    write(tmp_path, dict.fromkeys([*configs[:2], others[0]], "[]"))
    os.truncate(tmp_path / "configs/labels.json", 2 << 20)
    folder = take_snapshot(tmp_path, tmp_path / "store").folder
    assert copied(folder) == sorted(["pkg/a.py", *configs])
    changed = re.findall(r"^\+\+\+ b/(.*)", (folder / SNAPSHOT_DIFF_NAME).read_text(), re.MULTILINE)
    assert changed == sorted(configs[:2])


def test_a_data_set_is_not_walked_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_ENTRIES_OF_DATA", 100)
    write(tmp_path, {f"third/data/{label}/{number}.jpg": "" for label in range(40) for number in range(12)})
    write(tmp_path, {"third/data/z/late.yaml": "", "third/lib/a.py": ""})
    assert copied(take_snapshot(tmp_path, tmp_path / "store").folder) == ["third/lib/a.py"]


def test_too_much_source_is_refused_by_name(tmp_path):
    write(tmp_path, {"a.py": "", "generated/table.py": ""})
    os.truncate(tmp_path / "generated/table.py", 1 << 40)
    with pytest.raises(ValueError, match=r"more than 100 MB.*Most is in generated/table\.py"):
        take_snapshot(tmp_path, tmp_path / "store")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "start",
    [
        "python main.py",
        "python -m main",
        "python -c 'import main'",
        "cd src && python -u ../main.py",
    ],
)
@pytest.mark.parametrize("install", ["src", "finder"])
def test_every_way_into_the_project_leads_to_the_snapshot(tmp_path, start, install):
    project, site = (
        tmp_path / "project",
        tmp_path / "user/lib" / f"python3.{sys.version_info[1]}/site-packages",
    )
    main = "import flat, pkg.inner\nprint(flat.X, pkg.X, pkg.inner.X)"
    files = {"flat.py": "X = 1", "src/pkg/__init__.py": "X = 2", "src/pkg/inner.py": "X = 3"}
    write(project, {"main.py": main, **files})
    finder = (
        "import importlib.util, sys\n"
        f"MAPPING = {{'pkg': {str(project / 'src/pkg')!r}}}\n"
        "class Finder:\n"
        "    def find_spec(name, *_):\n"
        "        if name in MAPPING:\n"
        "            return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py')\n"
        "sys.meta_path.append(Finder)\n"
    )
    entry = str(project / "src") if install == "src" else "import __editable___pkg_finder"
    write(site, {"pkg.pth": entry, "__editable___pkg_finder.py": finder})
    taken = take_snapshot(project, project / "out/code")
    write(project, dict.fromkeys(["main.py", *files], "raise SyntaxError"))
    env = {**boot_variables(), "PYTHONUSERBASE": str(tmp_path / "user")}
    env[SNAPSHOT_VARIABLE] = json.dumps([str(project), str(taken.folder)])
    start = start.replace("python", os.path.realpath(sys.executable))  # a venv has no user site
    done = subprocess.run(start, shell=True, cwd=project, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 2 3\n", "")


TRAIN = """\
import pathlib, sys, model, vissl_tb
if sys.argv[2:]:
    pathlib.Path("model.py").write_text("LOSS = 3")
with vissl_tb.TensorboardHook("out", job_id="1") as hook:
    hook.on_start(int(sys.argv[1]))
    hook.on_step(int(sys.argv[1]), {"loss": model.LOSS})
"""


@pytest.mark.slow
def test_with_no_snapshot_an_attempt_on_other_code_is_told(tmp_path):
    write(tmp_path, {"train.py": TRAIN, "model.py": "LOSS = 1", "plot.py": ""})
    commit_all(tmp_path)
    for edits, words in [({}, ["0"]), ({"plot.py": "# unused"}, ["1"]), ({}, ["2", "edit"])]:
        write(tmp_path, edits)
        subprocess.run([sys.executable, "-B", "train.py", *words], cwd=tmp_path, check=True)
    earlier, last = command("why", tmp_path / "out").split("Attempt 3")
    assert "code_changed" not in earlier and "start-up" not in earlier
    assert (
        "Alert (code_changed): this attempt runs other code than the one before, with changes in model.py"
        in last
    )
    assert "model.py changed during start-up" in last
