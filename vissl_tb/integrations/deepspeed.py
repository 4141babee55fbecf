"""A monitor for DeepSpeed, which writes curves and CSV files under DeepSpeed's own tags."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vissl_tb.api.hook import TensorboardHook
from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.integrations._framework import STATE_KEY, importing

with importing("deepspeed"):
    from deepspeed.runtime.pipe.engine import PipelineEngine

__all__ = ["attach"]

_LOSS = "Train/Samples/train_loss"


class _Monitor:
    """Takes the place of the engine's monitor. It passes events on to that one too, if it is enabled."""

    def __init__(self, engine: Any, hook: TensorboardHook) -> None:
        self.enabled = True
        self._engine = engine
        self._hook = hook
        self._others = engine.monitor
        self._resumed_at: int | None = engine.global_samples  # None once the hook is started
        self._save, self._load = engine.save_checkpoint, engine.load_checkpoint

    @property
    def log_dir(self) -> Path:
        return self._hook.log_dir

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        """Log rank 0's events, each a tag, a value and a step. DeepSpeed's step counts samples."""
        events = list(event_list)
        if self._others.enabled:
            self._others.write_events(events)
        if self._resumed_at is not None:
            self._hook.on_start(self._resumed_at + 1 if self._resumed_at else 0)
            self._resumed_at = None
        for tag, value, step in events:
            # The plain engine logs the loss before it counts the batch, and all else after. No rewind
            # could suit both.
            if tag == _LOSS and not isinstance(self._engine, PipelineEngine):
                step += self._engine.train_batch_size()
            self._hook.log(step, {tag: value}, reduce=None)

    def flush(self) -> None:
        self._hook.flush()

    def close(self) -> None:
        self._hook.close()

    def _save_checkpoint(
        self, save_dir: Any, tag: Any = None, client_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        state = {**(client_state or {}), STATE_KEY: self._hook.state_dict()}
        return self._save(save_dir, tag, state, *args, **kwargs)

    def _load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        path, client_state = self._load(*args, **kwargs)
        if path is not None:
            self._hook.close()
            if STATE_KEY in (client_state or {}):
                self._hook.load_state_dict(client_state.pop(STATE_KEY))
            self._resumed_at = self._engine.global_samples
        return path, client_state


def attach(engine: Any, checkpoint_dir: str | os.PathLike[str], **options: Any) -> _Monitor:
    """Make a DeepSpeed engine log through this library, and flush whenever it saves. Call this on every rank.

    Args:
        engine: What `deepspeed.initialize` returned. Attach before loading a checkpoint.
        checkpoint_dir: The log goes to `<checkpoint_dir>/tb_logs/<job id>`.
        **options: The options of `vissl_tb.TensorboardHook`. Here `csv` is on by default.

    Returns:
        The new `engine.monitor`, which has `log_dir`, `flush()` and `close()`.

    Raises:
        TypeError: If an option is unknown.
        ValueError: If an option has a bad value.
    """
    enabled = options.get("enabled", True) and is_primary_rank()
    hook = TensorboardHook(checkpoint_dir, **{"csv": True, **options, "enabled": enabled, "standalone": True})
    monitor = _Monitor(engine, hook)
    engine.monitor = monitor
    engine.save_checkpoint, engine.load_checkpoint = monitor._save_checkpoint, monitor._load_checkpoint
    return monitor
