"""Running the code in the manual."""

import os
import re
import sys
from pathlib import Path

from support.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_page(page, folder, heavy=False):
    """Returns how many blocks ran. The `heavy` ones are those that need VISSL or DeepSpeed."""
    count = 0
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if name := re.match(r"# (\w+\.\w+)\n", code):
            (folder / name[1]).write_text(code)
        elif language in ("python", "bash") and heavy == bool(re.search(r"integrations\.(vissl|deep)", code)):
            command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
            assert "vissl_tb:" not in run(*command, code, cwd=folder, env=env).stderr
            count += 1
    return count
