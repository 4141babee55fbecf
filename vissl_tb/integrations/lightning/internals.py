"""Imports Lightning, and holds every use of its private names. If a new version breaks us, look here first.

Lightning has no public way to give a logger its trainer, to tell the step that it logs at, or to stop
between two steps.
"""

import importlib
import itertools
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from vissl_tb.integrations._framework import importing
from vissl_tb.probes.probe import Backward

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    with importing("lightning"):
        # Installing `lightning` brings both packages, so take the one that the program has imported.
        if sys.modules.get("pytorch_lightning") and not sys.modules.get("lightning.pytorch"):
            import pytorch_lightning as pl
        else:
            try:
                import lightning.pytorch as pl
            except ModuleNotFoundError:
                import pytorch_lightning as pl

__all__ = ["pl"]

_FABRIC = "lightning_fabric" if pl.__name__ == "pytorch_lightning" else "lightning.fabric"
_BEFORE_FETCH, _AFTER_FETCH = "_on_before_fetch", "_on_after_fetch"


def trainer_setting_up(caller: FrameType) -> Any:
    """Return the trainer if it is the `caller`. It reads `logger.experiment` before its callbacks start."""
    return caller.f_locals.get("trainer") if caller.f_code.co_name == "_call_setup_hook" else None


def is_looking_for_last_checkpoint(caller: FrameType) -> bool:
    """Return whether `ModelCheckpoint` is the `caller`, and is resolving `ckpt_path="last"`."""
    frames = itertools.islice(traceback.walk_stack(caller), 3)
    return any(frame.f_code.co_name == "_find_last_checkpoints" for frame, _ in frames)


def trainer_of(model: Any) -> Any:
    """Return the model's trainer, or None. The public property would raise."""
    return getattr(model, "_trainer", None)


def loaded_checkpoint(trainer: Any) -> Any:
    """Return the checkpoint that the trainer is resuming from, which is empty if there is none."""
    return trainer._checkpoint_connector._loaded_checkpoint


def logging_step(trainer: Any) -> int:
    """Return the step that Lightning logs at. `global_step` is not it, as that counts each optimizer."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def model_with_parameters(trainer: Any, module: Any) -> Any:
    """Return the module to measure. Under FSDP1, the parameters are in the outermost wrapper."""
    return trainer.model if type(trainer.model).__name__ == "FullyShardedDataParallel" else module


def describe_gradients(trainer: Any, module: Any, optimizer: Any, step: int) -> Backward:
    """Say what the gradients are in `on_before_optimizer_step`. Mostly they are unscaled and unclipped."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    is_scaled = scaler is not None and scaler.is_enabled()
    why_no_norms = ""
    if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
        why_no_norms = "DeepSpeed keeps the gradients to itself"
    elif not module.automatic_optimization:
        why_no_norms = "under manual optimization they may be clipped already. Log them in training_step."
    # A fused optimizer unscales only inside its step. Unscaling here would make the module's own call fail.
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    scale = scaler.scale(torch.ones((), device=module.device)) if scaler and is_scaled and is_fused else None
    return Backward(step, scale, why_no_norms)


def let_cli_overwrite_its_config(callback: Any) -> None:
    """Stop LightningCLI's callback from refusing a folder that an earlier attempt has used."""
    # By name, because importing the class needs jsonargparse.
    if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
        callback.overwrite = True


def watch_fetches(trainer: Any, on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
    """Call these two functions around each fetch of a training batch."""
    loop = trainer.fit_loop.epoch_loop
    setattr(loop, _BEFORE_FETCH, partial(_call_both, loop, _BEFORE_FETCH, on_begin))
    setattr(loop, _AFTER_FETCH, partial(_call_both, loop, _AFTER_FETCH, on_end))


def stop_watching_fetches(trainer: Any) -> None:
    for name in (_BEFORE_FETCH, _AFTER_FETCH):
        vars(trainer.fit_loop.epoch_loop).pop(name, None)


def auto_requeue_signal(trainer: Any) -> signal.Signals | None:
    """Return the signal at which Lightning saves and requeues a SLURM job, if it has set that up."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    environment = environment or trainer._accelerator_connector.cluster_environment
    number = getattr(environment, "requeue_signal", None)
    is_set_up = number is not None and type(signal.getsignal(number)).__name__ == "_HandlersCompose"
    return number if is_set_up else None


def save_for_resume(trainer: Any) -> None:
    """Save a checkpoint where `ckpt_path="last"` looks, and where Lightning looks by itself under SLURM."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_last", None) is True:
            callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
    trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))


def set_exiting(trainer: Any, is_exiting: bool) -> None:
    """Make the trainer exit once it has logged this step, as it does after SIGTERM."""
    trainer._signal_connector.received_sigterm = is_exiting


def add_graph(writer: Any, model: Any, example: Any) -> None:
    """Trace a model into the log, as the stock loggers do."""
    model = importlib.import_module(_FABRIC + ".wrappers")._unwrap_objects(model)
    if hasattr(model, "_on_before_batch_transfer"):
        example = model._apply_batch_transfer_handler(model._on_before_batch_transfer(example))
    with pl.core.module._jit_is_scripting():
        writer.add_graph(model, example)


def _call_both(loop: Any, name: str, then: Callable[[], None]) -> None:
    getattr(type(loop), name)(loop)
    then()


def metrics_of_batch(trainer: Any) -> dict[str, Any]:
    """Return what the module has logged for this batch, also where the loggers do not get it."""
    return dict(trainer._logger_connector.metrics["log"])


def batch_size_of(batch: Any) -> int:
    size: int = pl.utilities.data.extract_batch_size(batch)
    return size
