"""Replaces the layer below torch's and tensorboardX's `SummaryWriter`, so that those classes stay their own.

`sitecustomize.py` runs this file by its path. It imports nothing of ours until a writer is made, since
the process may never log, or may run in an environment that lacks this package.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

_warned: set[str] = set()


def _swap_event_file_writer(module: Any) -> None:
    stock_class = getattr(module.EventFileWriter, "stock_class", module.EventFileWriter)
    stock_init = module.SummaryWriter.__init__

    def make_event_file_writer(logdir: Any, *args: Any, **kwargs: Any) -> Any:
        if "://" not in str(logdir):
            try:
                from vissl_tb.api.event_file_writer import EventFileWriter, adapt_summary_writer

                adapt_summary_writer(module)
                return EventFileWriter(logdir, *args, **kwargs)
            except Exception as error:
                _warn(f"cannot start in {sys.executable} ({error!r})")
        return stock_class(logdir, *args, **kwargs)

    @functools.wraps(stock_init)
    def init_and_open(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        # Only now has the layer below been told of `purge_step`.
        below: Any = getattr(self.file_writer, "event_writer", None)
        try:
            if hasattr(below, "open_log"):
                below.open_log()
        except Exception as error:
            _warn(f"cannot start in {sys.executable} ({error!r})")
            self.file_writer.event_writer = stock_class(below.get_logdir())

    module.EventFileWriter, module.SummaryWriter.__init__ = make_event_file_writer, init_and_open


def _swap_tensorboards_own_writer(module: Any) -> None:
    """Serve the scripts that use TensorBoard's `EventFileWriter` with no `SummaryWriter` above it."""
    stock = module.EventFileWriter

    class EventFileWriter(stock):  # type: ignore[misc, valid-type]
        stock_class = stock

        def __new__(cls, logdir: Any = None, *args: Any, **kwargs: Any) -> Any:
            if cls is EventFileWriter and "://" not in str(logdir):  # a subclass relies on the stock insides
                try:
                    from vissl_tb.api import event_file_writer

                    return event_file_writer.EventFileWriter(logdir, *args, **kwargs)
                except Exception as error:
                    _warn(f"cannot start in {sys.executable} ({error!r})")
            return super().__new__(cls)

    module.EventFileWriter = EventFileWriter


def _warn(problem: str) -> None:
    if not _warned:
        _warned.add(problem)
        print(f"vissl_tb: {problem}, so the stock writer is used. Curves may double back.", file=sys.stderr)


def patch(module: Any) -> None:
    """Patch a writer's module that has just been imported."""
    if module.__name__.startswith("vissl_tb."):
        from vissl_tb.drill.injected_signal import install

        install(module)
        return
    try:
        is_tensorboards = module.__name__.startswith("tensorboard.")
        (_swap_tensorboards_own_writer if is_tensorboards else _swap_event_file_writer)(module)
    except AttributeError as error:
        _warn(f"does not know this version of {module.__name__} ({error})")


class PatchingLoader:
    """Wraps a module's loader, and patches the module once it has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        patch(module)
