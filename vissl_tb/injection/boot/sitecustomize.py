"""Python runs this file at the start of every process under `vissl-tb run` or `vissl-tb drill`.

It waits until the process imports a `SummaryWriter`, and then replaces the layer below that class, so the
class itself stays its library's own. Nothing of ours is imported before a writer is made. The process may
run in another environment or an older Python, so this file is kept plain.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # importing `typing` would take longer than all of this file
if TYPE_CHECKING:
    from typing import Any

_STOCK_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_OUR_WRITERS = ("vissl_tb.api.hook", "vissl_tb.api.writer", "vissl_tb.api.event_file_writer")
_warned: set[str] = set()


def _swap_event_file_writer(module: Any) -> None:
    import functools

    stock_class, stock_init = module.EventFileWriter, module.SummaryWriter.__init__

    def make_event_file_writer(logdir: Any, *args: Any, **kwargs: Any) -> Any:
        if "://" not in str(logdir):
            try:
                from vissl_tb.api.event_file_writer import EventFileWriter, speed_up_add_scalar

                speed_up_add_scalar(module)
                return EventFileWriter(logdir, *args, **kwargs)
            except Exception as error:
                _warn(f"cannot start in {sys.executable} ({error!r})")
        return stock_class(logdir, *args, **kwargs)

    @functools.wraps(stock_init)
    def init_and_open(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        # Only now has the layer below been told of `purge_step`.
        below = getattr(self.file_writer, "event_writer", None)
        if hasattr(below, "open_log"):
            below.open_log()  # type: ignore[union-attr]

    module.EventFileWriter, module.SummaryWriter.__init__ = make_event_file_writer, init_and_open


def _warn(problem: str) -> None:
    if not _warned:
        _warned.add(problem)
        print(f"vissl_tb: {problem}, so the stock writer is used. Curves may double back.", file=sys.stderr)


def _patch(module: Any) -> None:
    if module.__name__ in _OUR_WRITERS:
        from vissl_tb.drill.injected_signal import install

        install(module)
        return
    try:
        _swap_event_file_writer(module)
    except AttributeError as error:
        _warn(f"does not know this version of {module.__name__} ({error})")


class _PatchAfterImport:
    """An import hook that lets the other hooks find a module, and patches it once it has run."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = [it for it in sys.meta_path if type(it).__name__ != type(self).__name__]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)


def _run_hidden_sitecustomize() -> None:
    """Run the site's own file of this name, if there is one. Python imports only the first that it finds."""
    own_folder = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = sys.path[folders.index(own_folder) + 1 :] if own_folder in folders else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = type(sys)("sitecustomize")
        module.__spec__, module.__file__ = spec, spec.origin
        spec.loader.exec_module(module)


def _install() -> None:
    names: tuple[str, ...] = ()
    if os.environ.get("VISSL_TB_RUN"):
        names += _STOCK_WRITERS
    if os.environ.get("VISSL_TB_INJECTED_SIGNAL"):
        names += _OUR_WRITERS
    sys.meta_path.insert(0, _PatchAfterImport(names))
    for name in names:
        if name in sys.modules:  # a `.pth` file has imported it
            _patch(sys.modules[name])
    _run_hidden_sitecustomize()


_install()
