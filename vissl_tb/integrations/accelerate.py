"""A tracker for Hugging Face Accelerate, to use in place of `log_with="tensorboard"`."""

import os
from collections.abc import Mapping
from typing import Any

from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.integrations._framework import DeferredHook, FrameworkHook, importing

with importing("accelerate"):
    from accelerate.tracking import GeneralTracker

__all__ = ["TensorboardTracker"]


class TensorboardTracker(GeneralTracker):  # type: ignore[misc]
    """Logs the main process's values, as Accelerate's own tracker does, and keeps curves exact.

    Call `accelerator.register_for_checkpointing(tracker)`. Then the log resumes after the last step that the
    loaded state covers.

    Args:
        checkpoint_dir: The log goes to `<checkpoint_dir>/tb_logs/<job id>`.
        **options: The options of `vissl_tb.TensorboardHook`.

    Raises:
        TypeError: If an option is unknown.
        ValueError: If an option has a bad value.
    """

    name = "tensorboard"
    requires_logging_directory = False

    def __init__(self, checkpoint_dir: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        # Accelerate calls a tracker on the main process alone, so there is nobody to merge with.
        self._deferred = DeferredHook(FrameworkHook(checkpoint_dir, **{**options, "standalone": True}))

    @property
    def tracker(self) -> Any:
        return self._deferred.writer

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        if is_primary_rank():
            self._deferred.log_hparams(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        if not is_primary_rank():
            return
        scalars = {}
        for tag, value in values.items():
            if isinstance(value, str):
                self.tracker.add_text(tag, value, step, **kwargs)
            elif isinstance(value, Mapping):
                self.tracker.add_scalars(tag, value, step, **kwargs)
            elif getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple | None):
                scalars[tag] = value
        if scalars:
            self._deferred.log(step, scalars)

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        if is_primary_rank():
            for tag, images in values.items():
                self.tracker.add_images(tag, images, step, **kwargs)

    def state_dict(self) -> dict[str, str]:
        """Flush, and return the state to checkpoint. So the log is never behind the checkpoint."""
        return self._deferred.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._deferred.load_state_dict(state)

    def finish(self) -> None:
        self._deferred.close()
