"""Checkpoints that a kill cannot tear."""

import os
from pathlib import Path
from typing import Any

import torch
from fvcore.common.checkpoint import Checkpointer

from vissl_tb.cluster.ranks import detect_ranks
from vissl_tb.core.files import replacing


class AtomicCheckpointer(Checkpointer):  # type: ignore[misc]
    """fvcore's `Checkpointer`. At any instant, `last_checkpoint` names a whole checkpoint.

    `save_to_disk` defaults to true on rank 0 alone, so every rank may call `save`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        save_dir: str | os.PathLike[str] = "",
        *,
        save_to_disk: bool | None = None,
        **checkpointables: Any,
    ) -> None:
        save_to_disk = detect_ranks().rank == 0 if save_to_disk is None else save_to_disk
        super().__init__(model, os.fspath(save_dir), save_to_disk=save_to_disk, **checkpointables)

    def save(self, name: str, **kwargs: Any) -> None:
        if not self.save_dir or not self.save_to_disk:
            return
        if os.sep in name:
            raise ValueError(f"a checkpoint's name cannot hold a folder: {name!r}")
        states = {key: part.state_dict() for key, part in self.checkpointables.items()}
        path = Path(self.save_dir, f"{name}.pth")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.logger.info("Saving checkpoint to %s", path)
        with replacing(path) as file:
            torch.save({"model": self.model.state_dict(), **states, **kwargs}, file)
        self.tag_last_checkpoint(path.name)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        with replacing(Path(self.save_dir, "last_checkpoint")) as file:
            file.write(os.fsencode(last_filename_basename))
