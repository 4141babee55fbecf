"""The Lightning logger. Under a `Trainer`, the callback in `callback.py` drives it."""

import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vissl_tb.cluster.ranks import is_primary_rank
from vissl_tb.common.file_names import ARCHIVE_PREFIX, LOGS_FOLDER
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import path_component
from vissl_tb.config.options import Options, takes_options
from vissl_tb.integrations._framework import DeferredHook, FrameworkHook
from vissl_tb.integrations.lightning import internals
from vissl_tb.integrations.lightning.callback import TrainerCallback
from vissl_tb.integrations.lightning.internals import pl

_AUTO = "auto"
_IGNORED_STOCK_OPTIONS = ("comment", "filename_suffix", "flush_secs", "max_queue")


@dataclass(frozen=True)
class _StockLayout:
    """Maps a job id to the folder that Lightning's own `TensorBoardLogger` would use."""

    root: Path
    version: str | None
    below: tuple[str, ...]

    def __call__(self, job_id: str) -> Path:
        version = path_component(job_id) if self.version is None else self.version
        return self.root.joinpath(version, *self.below)


class TensorboardLogger(pl.loggers.TensorBoardLogger):
    """Replaces Lightning's `TensorBoardLogger`, and keeps curves exact across a resume.

    Like the stock logger, it writes rank 0's values. It works under a `Trainer` and under Fabric.

    Args:
        checkpoint_dir: The log goes to `<checkpoint_dir>/tb_logs/<job id>`. Give either this or `save_dir`.
        root_dir: Fabric's name for `save_dir`.
        name, version, sub_dir, save_dir: As for the stock logger. If any of them is given, the folders are
            the stock logger's too, and `version` defaults to the job id.
        log_graph, prefix: As for the stock logger.
        default_hp_metric: As for the stock logger, but true by default only with the stock folders.
        **options: The options of `vissl_tb.TensorboardHook`.

    Raises:
        TypeError: If an option is unknown, or not exactly one folder is given.
        ValueError: If an option has a bad value.
    """

    _is_fabrics = False  # it was made with the arguments of Fabric's logger
    _wrote_hparams_file = False

    @takes_options
    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        name: str | None = _AUTO,
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool | None = None,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        *,
        save_dir: str | os.PathLike[str] | None = None,
        root_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        folders = [folder for folder in (checkpoint_dir, save_dir, root_dir) if folder is not None]
        if len(folders) != 1:
            raise TypeError("give TensorboardLogger either checkpoint_dir or save_dir (Fabric's root_dir)")
        folder = folders[0]
        self._is_stock = checkpoint_dir is None or name != _AUTO or (version, sub_dir) != (None, None)
        self._is_stock |= self._has_own("version") or self._has_own("name") or self._has_own("log_dir")
        self._is_fabrics = root_dir is not None
        for unused in _IGNORED_STOCK_OPTIONS:
            options.pop(unused, None)
        hook = FrameworkHook(folder, **options)
        super().__init__(
            os.fspath(folder) if self._is_stock else hook.options.checkpoint_dir,
            name=("lightning_logs" if self._is_stock else LOGS_FOLDER) if name == _AUTO else name,
            version=version,
            log_graph=log_graph,
            default_hp_metric=self._is_stock if default_hp_metric is None else default_hp_metric,
            prefix=prefix,
            sub_dir=None if sub_dir is None else os.fspath(sub_dir),
        )
        self._deferred = DeferredHook(self._in_stock_layout(hook) if self._is_stock else hook)
        if self._has_own("version") or self._has_own("name") or self._has_own("log_dir"):
            self._deferred.hook.folder_of = self._subclass_folder
        self._callback: TrainerCallback | None = None
        self._has_saved_hparams = False

    @property
    def version(self) -> int | str:
        if self._version is not None:
            return self._version
        own = path_component(self._deferred.hook.job_id)
        # The default folder of checkpoints holds the version, which a resubmitted job does not share.
        if self._deferred.hook.options.follow_checkpoint and internals.is_looking_for_last_checkpoint(
            sys._getframe(1)
        ):
            saved = list(Path(self.root_dir).glob("*/checkpoints/last*"))
            return max(saved, key=os.path.getmtime).parents[1].name if saved else own
        return own

    @property
    def root_dir(self) -> str:
        """Return the folder as it was given under Fabric, and with the `name` after it under a `Trainer`."""
        return self.save_dir if self._is_fabrics else super().root_dir

    @property
    def log_dir(self) -> str:
        if self._has_own("log_dir"):  # a subclass builds on the stock folder
            return str(self._stock_layout(self._deferred.hook.options)(self._deferred.hook.job_id))
        return str(self._deferred.hook.log_dir)

    @property
    def experiment(self) -> Any:
        """Return the `SummaryWriter`. Until the hook has started, it is a stand-in that holds the calls."""
        if (trainer := internals.trainer_setting_up(sys._getframe(1))) is not None:
            self._join_trainer(trainer)
        if not self._deferred.is_started:
            self._make_folder()
        return self._deferred.writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        named = self._with_prefix(metrics)
        for tag in [tag for tag, value in named.items() if self._is_stock and isinstance(value, dict)]:
            self.experiment.add_scalars(tag, named.pop(tag), step)
        if self._callback is None:
            self._deferred.log(step, named)
        else:
            self._callback.log(step or 0, named)

    def log_hyperparams(
        self, params: dict[str, Any] | Namespace, metrics: Any = None, step: int | None = None
    ) -> None:
        """Record hyperparameters. The HParams tab shows the curves of the tags in `metrics` beside them."""
        given = vars(params) if isinstance(params, Namespace) else params or {}
        self.hparams = {**dict(self.hparams), **given}
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        self._deferred.log_hparams(self.hparams, self._with_prefix(metrics))
        self._has_saved_hparams = False
        self.save()
        if metrics and (self._is_stock or self._default_hp_metric):
            self._deferred.call(None, partial(self._log_first_values, metrics, step))

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Write the model's graph.

        As with the stock loggers, a `Trainer` needs `log_graph`, and Fabric does not.
        """
        trainer = internals.trainer_of(model)
        if self in getattr(trainer, "loggers", ()):
            self._join_trainer(trainer)
        is_wanted = self._log_graph or self._is_fabrics or not isinstance(model, pl.LightningModule)
        if not (is_wanted and is_primary_rank()):
            return
        example = getattr(model, "example_input_array", None) if input_array is None else input_array
        if isinstance(example, torch.Tensor | tuple):
            self._deferred.call(None, partial(self._add_graph, model, example))
        else:
            fabrics_logger: Any = pl.loggers.TensorBoardLogger.__bases__[-1]
            fabrics_logger.log_graph(self, model, example)  # for its warning

    def save(self) -> None:
        """Write `hparams.yaml` once. Lightning calls this after each `log_metrics`, so it does not flush."""
        if self._has_saved_hparams or not self._make_folder():
            return
        self._has_saved_hparams, path = True, self._deferred.hook.log_dir / self.NAME_HPARAMS_FILE
        with WarningReporter().warn_on_error(self.NAME_HPARAMS_FILE):  # YAML cannot hold everything
            if path.exists() and not self._wrote_hparams_file and self._deferred.start_step == 0:
                _set_aside(path)  # it describes the run that this one starts over
            if self._wrote_hparams_file or not path.exists():
                pl.core.saving.save_hparams_to_yaml(path, self.hparams)
                self._wrote_hparams_file = True

    def finalize(self, status: str) -> None:
        if status == "finished":  # from Lightning's signal handler, after which training may go on
            self._deferred.hook.flush()
            return
        self._deferred.release_held()
        self.save()
        if self._callback is not None:
            self._callback.close()
        self._deferred.close()
        self._wrote_hparams_file = False
        self._callback = None

    def state_dict(self) -> dict[str, str]:
        """Flush, and return the state to checkpoint. Under Fabric, put the logger into the saved state."""
        return self._deferred.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the log resume after the last step that this state covers."""
        self._deferred.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None}

    def _has_own(self, name: str) -> bool:
        """Return whether a subclass has overridden this property."""
        return getattr(type(self), name) is not getattr(TensorboardLogger, name)

    def _with_prefix(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        if not self._prefix:
            return dict(metrics)
        return {f"{self._prefix}{self.LOGGER_JOIN_CHAR}{tag}": value for tag, value in metrics.items()}

    def _stock_layout(self, options: Options, *, ask_subclass: bool = True) -> _StockLayout:
        version = self.version if ask_subclass and self._has_own("version") else self._version
        root = os.path.join(self.save_dir, self.name if ask_subclass else self._name)
        below = (self.sub_dir or "", *map(path_component, filter(None, [options.branch, options.run_name])))
        root = os.path.abspath(os.path.expanduser(os.path.expandvars(root)))
        return _StockLayout(Path(root), f"version_{version}" if isinstance(version, int) else version, below)

    def _subclass_folder(self, job_id: str) -> Path:
        """Ask a subclass for the folder. That must wait until its own `__init__` has run."""
        if self._has_own("log_dir"):
            return Path(os.path.abspath(self.log_dir))
        return self._stock_layout(self._deferred.hook.options)(job_id)

    def _in_stock_layout(self, hook: FrameworkHook) -> FrameworkHook:
        layout = self._stock_layout(hook.options, ask_subclass=False)
        # Ranks find each other by the checkpoint folder, so it must tell such loggers apart.
        hook = FrameworkHook(**{**vars(hook.options), "checkpoint_dir": layout("job")})
        hook.folder_of = layout
        return hook

    def _on_started(self) -> None:
        self._has_saved_hparams = False
        self.save()

    def _make_folder(self) -> bool:
        """Make the log's folder, for files that programs put there, and return whether it is known yet.

        Until the hook has started, a followed checkpoint may still change where it is.
        """
        options = self._deferred.hook.options
        is_known = self._deferred.is_started or (self._is_stock and not options.follow_checkpoint)
        if not (is_known and options.enabled and is_primary_rank()):
            return False
        with suppress(OSError):  # the log reports a fault of its folder
            os.makedirs(self._deferred.hook.log_dir, exist_ok=True)
        return True

    def _join_trainer(self, trainer: "pl.Trainer") -> None:
        """Add our callback to this trainer, unless it is there already."""
        if self._callback is None or self._callback not in trainer.callbacks:  # type: ignore[attr-defined]
            self._callback = TrainerCallback(self._deferred, self._on_started, self._with_prefix)
            self._callback.join(trainer)

    def _log_first_values(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if not self._deferred.start_step:  # a resumed run has them, and better ones after them
            self._deferred.hook.log(step or 0, self._with_prefix(metrics), reduce=None)

    def _add_graph(self, model: Any, example: Any) -> None:
        internals.add_graph(self._deferred.hook.writer, model, example)


def _set_aside(path: Path) -> None:
    names = (f"{path.stem}-{ARCHIVE_PREFIX}{number}{path.suffix}" for number in itertools.count(1))
    path.rename(next(path.with_name(name) for name in names if not path.with_name(name).exists()))
