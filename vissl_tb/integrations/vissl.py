"""Makes VISSL's hooks, with this library's TensorBoard hook in place of VISSL's own."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from vissl_tb.config.schema import options_of
from vissl_tb.integrations._framework import STATE_KEY, FrameworkHook, importing
from vissl_tb.probes.probe import Backward

with importing("vissl"):
    from classy_vision.hooks.classy_hook import ClassyHook
    from vissl.hooks import default_hook_generator
    from vissl.hooks.log_hooks import LogLossMetricsCheckpointHook
    from vissl.utils.checkpoint import get_checkpoint_folder

__all__ = ["hook_generator"]


def hook_generator(cfg: Any) -> list[Any]:
    """Make VISSL's hooks. Pass this function to `launch_distributed`, in place of `default_hook_generator`.

    Args:
        cfg: VISSL's config. `HOOKS.TENSORBOARD_SETUP` has our options.

    Returns:
        VISSL's default hooks, with ours among them if `USE_TENSORBOARD` is true.

    Raises:
        ConfigError: If one of our keys is misspelt or has a bad value.
    """
    options = options_of(cfg)
    without_theirs = copy.deepcopy(cfg)
    without_theirs.HOOKS.TENSORBOARD_SETUP.USE_TENSORBOARD = False
    hooks: list[Any] = default_hook_generator(without_theirs)
    if options.enabled:
        hook = FrameworkHook(**{**vars(options), "checkpoint_dir": get_checkpoint_folder(cfg)})
        # Ahead of the checkpoint hook, so that meters are logged before they are saved.
        hooks.insert([type(other) for other in hooks].index(LogLossMetricsCheckpointHook), _VisslHook(hook))
        hooks.insert(0, _GradientHook(hook))  # ahead of the hook that clips
    return hooks


class _GradientHook(ClassyHook):  # type: ignore[misc]
    """Measures the gradients before they are clipped, and before an optimizer such as LARC rewrites them."""

    on_start = on_phase_start = on_step = on_phase_end = on_end = ClassyHook._noop

    def __init__(self, hook: FrameworkHook) -> None:
        super().__init__()
        self._hook = hook

    def on_backward(self, task: Any) -> None:
        scaler, scale = getattr(task, "amp_grad_scaler", None), None
        if scaler is not None:
            scale = scaler.scale(torch.ones((), device=task.device))
        # VISSL sets the learning rates in the optimizer's step, which is yet to come.
        self._hook.on_gradients(Backward(task.iteration, scale, has_learning_rates=False))


class _VisslHook(ClassyHook):  # type: ignore[misc]
    on_phase_start = on_step = ClassyHook._noop

    def __init__(self, hook: FrameworkHook) -> None:
        super().__init__()
        self._hook = hook

    def on_start(self, task: Any) -> None:
        saved = (task.checkpoint or {}).get("classy_state_dict", {})
        if STATE_KEY in saved:
            self._hook.load_state_dict(saved[STATE_KEY])
        # VISSL saves no hook's state, and tells no hook that it is about to save.
        get_state = task.get_classy_state
        task.get_classy_state = lambda *args, **kwargs: {
            **get_state(*args, **kwargs),
            STATE_KEY: self._hook.state_dict(),
        }
        start_step = None if task.config.TEST_ONLY else task.iteration
        optimizer = getattr(task.optimizer, "optimizer", None)
        self._hook.on_start(
            start_step, model=task.base_model, optimizer=optimizer, max_steps=task.max_iteration
        )

    def on_update(self, task: Any) -> None:
        batch_size = task.config.DATA.TRAIN.BATCHSIZE_PER_REPLICA
        self._hook.on_step(task.iteration, {"Training/Loss": task.last_batch.loss}, batch_size=batch_size)

    def on_phase_end(self, task: Any) -> None:
        """Write the meters. A test phase runs again after a resume, so its step is the next iteration."""
        kind, step = ("Training", max(0, task.iteration - 1)) if task.train else ("Testing", task.iteration)
        meters = {
            f"{kind}/{meter.name}_{metric}_Output_{output}": value
            for meter in task.meters
            for metric, by_output in meter.value.items()
            for output, value in (by_output.items() if isinstance(by_output, Mapping) else [(0, by_output)])
            if _is_number(value)  # the mAP meter also has a list for each class
        }
        self._hook.log(step, meters, reduce=None)  # VISSL has merged them over the ranks
        if task.train:
            self._hook.on_epoch_end(step)

    def on_end(self, task: Any) -> None:
        self._hook.close()


def _is_number(value: Any) -> bool:
    return (
        not isinstance(value, Mapping | list | tuple | str | None)
        and np.prod(getattr(value, "shape", ())) == 1
    )
