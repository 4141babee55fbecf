"""Keeps pickles from earlier releases loadable, although modules, classes and attributes have new names.

`launch` pickles a job's function, together with any of our classes and objects that it refers to. A job
that is requeued after an upgrade loads that pickle again.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old path, and the module that now holds what a pickle may want from it. None marks a package.
_MOVED = {
    "attempt": "api.attempt",
    "checkpoint": "training.checkpoint",
    "cluster.launcher": "launching.submit",
    "core": None,
    "core.problems": "common.reporting",
    "data": None,
    "data.sampler": "training.sampler",
    "data.table": "training.sample_table",
    "drop_in": "api.drop_in",
    "events": None,
    "events.curves": "analysis.curves",
    "framework_hook": "api.framework_hook",
    "hook": "api.hook",
    "integrations._late_start": "integrations._deferred_hook",
    "merge.gather": "training.gather",
    "metrics": None,
    "metrics.gather": "training.gather",
    "state": "api.hook_state",
    "writer": "api.writer",
}
_RENAMED_CLASSES: dict[str, str] = {
    "LateStart": "DeferredHook",
    "Opening": "LogTarget",
    "Problems": "WarningReporter",
    "State": "HookState",
}
_RENAMED_ATTRIBUTES: dict[str, str] = {
    "_late": "_deferred",
    "_opening": "_target",
    "_problems": "_reporter",
    "_steps": "_callback",
    "pending": "pending_error",
}


class LoadsOldPickles:
    """A base for the classes that have renamed an attribute since a release."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()})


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
    return getattr(home, _RENAMED_CLASSES.get(name, name))


def keep_old_paths_importable() -> None:
    sys.meta_path.append(MovedModuleFinder())
