"""Python runs this file at the start of every process under `vissl-tb run`, `launch` or `drill`.

It waits until the process imports a writer's module, and then lets `patches.py` patch it. Every process
pays for this file, so it is small and imports nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import PathFinder
    from typing import Any
else:
    PathFinder = sys.modules["_frozen_importlib_external"].PathFinder

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_names: "list[str]" = []
if os.environ.get("VISSL_TB_RUN"):
    _names += ["torch.utils.tensorboard.writer", "tensorboardX.writer"]
    _names += ["tensorboard.summary.writer.event_file_writer"]
if os.environ.get("VISSL_TB_INJECTED_SIGNAL"):
    _names += ["vissl_tb.api.hook", "vissl_tb.api.writer", "vissl_tb.api.event_file_writer"]
_loaded: "dict[str, dict[str, Any]]" = {}


def _load(name: str) -> "dict[str, Any]":
    """Run a file of the package by its path, once, and return its names."""
    if name not in _loaded:
        _loaded[name] = {"__name__": name}
        with open(os.path.join(_FOLDER, "..", "..", f"{name}.py"), "rb") as file:
            exec(compile(file.read(), file.name, "exec"), _loaded[name])
    return _loaded[name]


class _PatchAfterImport:
    """An import hook that lets the other hooks find a module, and wraps its loader."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        for finder in sys.meta_path if name in _names else ():
            is_other = type(finder).__name__ != type(self).__name__ and hasattr(finder, "find_spec")
            spec = finder.find_spec(name, path, target) if is_other else None
            if spec is not None:
                spec.loader = _load("patches")["PatchingLoader"](spec.loader)
                return spec
        return None


if os.environ.get("VISSL_TB_SNAPSHOT"):
    _load("injection/pinning")["pin_main_script"]()
    _load("injection/pinning")["pin_imports"]()
sys.meta_path.insert(0, _PatchAfterImport())
for _name in sys.modules.keys() & _names:  # a `.pth` file has imported it
    _load("patches")["patch"](sys.modules[_name])

# Python imports only the first file of this name, so run the site's own, if there is one.
_folders = [os.path.abspath(folder) for folder in sys.path]
_later = sys.path[_folders.index(_FOLDER) + 1 :] if _FOLDER in _folders else []
_spec = PathFinder.find_spec("sitecustomize", _later)
if _spec is not None and _spec.loader is not None:
    _hidden = sys.modules["sitecustomize"] = sys.modules["_frozen_importlib"].module_from_spec(_spec)
    _spec.loader.exec_module(_hidden)
