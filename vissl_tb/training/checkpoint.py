"""`AtomicCheckpointer`, whose files a kill cannot leave half written, and whose loading runs no code.

NumPy values and our own config are allowed too, since training states often hold them.
"""

import codecs
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import torch
from fvcore.common.checkpoint import Checkpointer
from fvcore.common.config import CfgNode

from vissl_tb.cluster.ranks import is_primary_rank, process_group
from vissl_tb.common.file_names import BRANCHES_FOLDER, LAST_CHECKPOINT_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.reporting import WarningReporter
from vissl_tb.common.text import path_component
from vissl_tb.config.options import refuse_url
from vissl_tb.device.transfer import is_flattened_shard, whole_tensor

_NUMPY_KINDS = "?bBhHiIlLqQefdFDSU"  # not `O`, which may hold anything
_PLAIN_DATA: list[Any] = [
    CfgNode,
    codecs.encode,  # how pickle writes bytes; torch allows it from 2.5
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(kind)) for kind in _NUMPY_KINDS},
]
_lock = threading.RLock()  # or one load would take the types away from another


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a config as a call, because `weights_only` refuses to fill a subclass of dict."""
        return (CfgNode, (dict(value),)) if type(value) is CfgNode else NotImplemented


def _save_safely(state: Any, file: BinaryIO) -> None:
    torch.save(state, file, pickle_module=SimpleNamespace(Pickler=_Pickler, __name__="pickle"))


def _load_safely(path: str, *, mmap: bool = False) -> Any:
    # From 2.6 it is the default, which leaves users torch's variable for turning it off.
    options: dict[str, Any] = {"weights_only": True} if torch.__version__ < "2.6" else {}
    with _allowing_plain_data():
        return torch.load(path, map_location="cpu", mmap=mmap, **options)


@contextmanager
def _allowing_plain_data() -> Iterator[None]:
    """Allow our types in the block. What the program has allowed stays allowed, also for other threads."""
    with _lock:
        before = list(torch.serialization.get_safe_globals())
        ours = [kind for kind in _PLAIN_DATA if kind not in before]
        if hasattr(torch.serialization, "safe_globals"):
            with torch.serialization.safe_globals(ours):
                yield
            return
        torch.serialization.add_safe_globals(ours)
        try:
            yield
        finally:  # torch 2.4 can only remove all of them
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(before)


class AtomicCheckpointer(Checkpointer):  # type: ignore[misc]
    """fvcore's `Checkpointer`, except that `last_checkpoint` names a whole checkpoint at every instant.

    `resume_or_load` and the other methods are fvcore's. Loading uses torch's `weights_only`.

    Args:
        model: The model to save and load.
        save_dir: The checkpoint folder. If it is empty, nothing is saved. If a hook among the parts has a
            `branch`, the files go to `branches/<name>` in it.
        save_to_disk: Whether this process saves. By default only rank 0 does, so all ranks may call `save`.
            So does a task whose hook, among the parts, finds that it has its folder to itself.
        **checkpointables: Anything with `state_dict` and `load_state_dict`, such as the optimizer and the
            hook.

    Raises:
        ValueError: If `save_dir` is a URL, or the model is sharded over ranks.
    """

    _resume_keys: frozenset[str] = frozenset()  # the extra values in the last resume point

    def __init__(
        self,
        model: torch.nn.Module,
        save_dir: str | os.PathLike[str] = "",
        *,
        save_to_disk: bool | None = None,
        **checkpointables: Any,
    ) -> None:
        refuse_url("save_dir", save_dir)
        self._saves_shards = save_to_disk is True  # then each rank may have a folder of its own
        self._may_be_lone_task = save_to_disk is None
        self._reporter = WarningReporter()
        self._refuse_shards(model, lambda it: whole_tensor(it) is None)
        save_to_disk = is_primary_rank() if save_to_disk is None else save_to_disk
        folder = self._parents_folder = os.fspath(save_dir)
        branches = (getattr(part, "branch", None) for part in checkpointables.values())
        if folder and (branch := next((it for it in branches if it and isinstance(it, str)), None)):
            folder = os.path.join(folder, BRANCHES_FOLDER, path_component(branch))
        super().__init__(model, folder, save_to_disk=save_to_disk, **checkpointables)

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Load the last checkpoint if there is one, and otherwise the weights in `path`.

        A branch with no checkpoint yet goes on from all of `path`, or with no path from its parent's last.

        Args:
            path: The file to start from, or "".
            resume: If false, load only the weights in `path`.

        Returns:
            The extra values that were saved, such as `next_step`.
        """
        if resume and self.save_dir != self._parents_folder and not self.has_checkpoint():
            path = path or Checkpointer(self.model, self._parents_folder).get_checkpoint_file()
            if Path(self._parents_folder).resolve() in Path(path).resolve().parents:  # not pretrained weights
                return dict(self.load(path))
        return dict(super().resume_or_load(path, resume=resume))

    def save(self, name: str, *, resume_point: bool = True, **kwargs: Any) -> None:
        """Save a checkpoint as `<name>.pth`.

        Args:
            name: The file's name, with no folder or suffix.
            resume_point: Make `last_checkpoint` name it, so that `resume_or_load` goes on from here. Turn
                this off for a copy of the best model.
            **kwargs: More values to save, such as `next_step`. `resume_or_load` returns them.

        Raises:
            ValueError: If the name holds a folder, or the model is sharded over ranks.
            OSError: If the file cannot be written. The earlier checkpoint is then still whole.
        """
        self._refuse_shards(self.model, lambda it: is_flattened_shard(it) or whole_tensor(it) is None)
        if not self.save_dir or not (self.save_to_disk or self._is_lone_task()):
            return
        if os.sep in name:
            raise ValueError(f"a checkpoint's name cannot hold a folder: {name!r}")
        states = {key: part.state_dict() for key, part in self.checkpointables.items()}
        path = Path(self.save_dir, f"{name}.pth")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.logger.info("Saving checkpoint to %s", path)
        with replacing(path) as file:
            _save_safely({"model": self.model.state_dict(), **states, **kwargs}, file)
        if resume_point:
            self.tag_last_checkpoint(path.name)
            self._warn_of_missing_keys(name, kwargs.keys())
        self._check_that_it_loads(path)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        """Make `last_checkpoint` name this file, in one atomic step."""
        with replacing(Path(self.save_dir, LAST_CHECKPOINT_NAME)) as file:
            file.write(os.fsencode(last_filename_basename))

    def _is_lone_task(self) -> bool:
        """Ask a hook whether no rank 0 has come to this task's folder, so that nobody else saves there."""
        hooks = [part for part in self.checkpointables.values() if hasattr(part, "is_lone_task")]
        return self._may_be_lone_task and any(hook.is_lone_task() for hook in hooks)

    def _load_file(self, f: str) -> Any:
        state = _load_safely(f)
        if Path(f).parent == Path(self.save_dir):  # and not pretrained weights from elsewhere
            self._resume_keys = frozenset(state) - {"model", *self.checkpointables}
        return state

    def _warn_of_missing_keys(self, name: str, keys: Iterable[str]) -> None:
        missing, self._resume_keys = sorted(self._resume_keys.difference(keys)), frozenset(keys)
        if missing:
            self._reporter.warn(
                "missing keys",
                f"a resume will now start from the checkpoint {name!r}, which lacks {', '.join(missing)}. "
                f"If it is only a copy to keep, use save({name!r}, resume_point=False).",
            )

    def _check_that_it_loads(self, path: Path) -> None:
        """Warn now if a resume would refuse the file. It is memory-mapped, so no tensor is read."""
        try:
            with suppress(OSError, RuntimeError):  # some mounts map no file
                _load_safely(str(path), mmap=True)
        except pickle.UnpicklingError as error:
            culprit = re.search(r"GLOBAL \S+|Can only.*", str(error))
            self._reporter.warn(
                "unloadable",
                f"{path} is saved, but a resume will refuse to load it ({culprit[0] if culprit else error}). "
                "Save plain data instead, or allow its type with torch.serialization.add_safe_globals.",
            )

    def _refuse_shards(self, model: torch.nn.Module, is_shard: Callable[[torch.Tensor], bool]) -> None:
        group = process_group()
        if group is None or group.size() == 1 or self._saves_shards:
            return
        for name, parameter in model.named_parameters():
            if is_shard(parameter):
                raise ValueError(
                    f"{name} is sharded, and AtomicCheckpointer saves one rank's state. Use "
                    "torch.distributed.checkpoint, as examples/fsdp2_gpt.py does."
                )
