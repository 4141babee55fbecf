"""Makes a process import a project's code from its snapshot, however `sys.path` leads to the project.

`boot/sitecustomize.py` runs this file by its path, so it imports nothing of ours.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import Any

SNAPSHOT_VARIABLE = "VISSL_TB_SNAPSHOT"  # as JSON: the project's folder, and its snapshot's


def pinned(path: str) -> str:
    """Return the snapshot's copy of a file or folder of the project, or else the path itself."""
    project, snapshot = json.loads(os.environ[SNAPSHOT_VARIABLE])
    for full in (os.path.abspath(path), os.path.realpath(path)):
        if os.path.commonpath([snapshot, full]) == snapshot:
            break
        if os.path.commonpath([project, full]) == project:
            copy = os.path.normpath(os.path.join(snapshot, os.path.relpath(full, project)))
            if os.path.exists(copy) and os.path.realpath(copy) == copy:  # and not a link to the project
                return copy
    return path


def pin_imports() -> None:
    """Serve each entry of `sys.path` that is in the project from the snapshot, also entries added later."""
    if not any(getattr(hook, "__name__", "") == _snapshot_finder.__name__ for hook in sys.path_hooks):
        sys.path_hooks.insert(0, _snapshot_finder)
    sys.path_importer_cache.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):  # setuptools maps some editable packages with no such entry
            mapping = getattr(module, "MAPPING", {})
            mapping.update({package: pinned(path) for package, path in mapping.items()})


def pin_main_script() -> None:
    """Start again with the snapshot's copy if Python was given a project's script, as by a shell script."""
    script = sys.argv[0]
    if script.endswith(".py") and pinned(script) != script:
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, pinned(script), *sys.argv[1:]])


def _snapshot_finder(entry: str) -> Any:
    copy = pinned(entry)
    if copy == entry or not os.path.isdir(copy):
        raise ImportError(entry)  # Python then asks the next hook
    for hook in sys.path_hooks:
        with suppress(ImportError):
            return hook(copy)
    raise ImportError(entry)
