"""Keeps old module paths importable, because pickles from earlier releases name them.

`launch` pickles a job's function, together with any of our classes and functions that it refers to. A job
that is requeued after an upgrade loads that pickle again.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old path, and the module that now holds what a pickle may want from it. None marks a package.
_MOVED = {
    "checkpoint": "training.checkpoint",
    "cluster.launcher": "launching.submit",
    "data": None,
    "data.sampler": "training.sampler",
    "data.table": "training.sample_table",
    "drop_in": "api.drop_in",
    "events": None,
    "events.curves": "analysis.curves",
    "hook": "api.hook",
    "merge.gather": "training.gather",
    "metrics": None,
    "metrics.gather": "training.gather",
    "state": "api.hook_state",
}
_RENAMED: dict[str, str] = {"State": "HookState"}


class MovedModuleFinder:
    """An import hook that gives each old path a module which forwards to the new one.

    It is last in `sys.meta_path`, so Python asks it only for modules that do not exist.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old_path = name.partition(".")
        if package != "vissl_tb" or old_path not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=_MOVED[old_path] is None)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        new_path = _MOVED[module.__name__.partition(".")[2]]
        if new_path is not None:
            home = import_module(f"vissl_tb.{new_path}")
            vars(module)["__getattr__"] = partial(_forwarded, home)


def _forwarded(home: ModuleType, name: str) -> object:
    return getattr(home, _RENAMED.get(name, name))


def keep_old_paths_importable() -> None:
    sys.meta_path.append(MovedModuleFinder())
