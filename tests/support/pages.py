"""Running the code in the manual."""

import os
import re
import sys
from pathlib import Path

from support.fork_server import FRAMEWORKS, TORCH
from support.processes import ROOT, forked_python, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    """List a page's code blocks, each as its language, its file name or None, and its code."""
    found = re.findall(r"^```(\w+)\n((?:# (\w+\.\w+)\n)?.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, name or None, code) for language, code, name in found]


def run_page(page, folder, heavy=False):
    """Run a page's blocks, and return how many ran. The `heavy` ones need VISSL or DeepSpeed."""
    count = 0
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, name, code in blocks_of(page):
        if name:
            (folder / name).write_text(code)
        elif language in ("python", "bash") and heavy == bool(re.search(r"integrations\.(vissl|deep)", code)):
            if language == "python":
                printed = forked_python(code, cwd=folder, env=env, preloaded=TORCH if heavy else FRAMEWORKS)
            else:
                printed = run("bash", "-ec", code, cwd=folder, env=env).stderr
            assert "vissl_tb:" not in printed
            count += 1
    return count
