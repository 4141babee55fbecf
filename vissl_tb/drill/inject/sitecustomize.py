"""Python runs this file at start-up in every process of a drilled job, because it is on `PYTHONPATH`.

It imports nothing of ours until the process itself imports the hook or the writer. Then it lets
`injected_signal.py` wrap their logging methods.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType


class _WrappingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        from vissl_tb.drill.injected_signal import install

        install(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in ("vissl_tb.api.hook", "vissl_tb.api.writer"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _WrappingLoader(name, spec.origin)
        return spec


def _run_hidden_sitecustomize() -> None:
    """Run the site's own file of this name, if there is one. Python imports only the first that it finds."""
    own_folder = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != own_folder]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if os.environ.get("VISSL_TB_INJECTED_SIGNAL"):
    sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()
