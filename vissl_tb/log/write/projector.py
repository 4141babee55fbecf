"""Stores embeddings for TensorBoard's projector, which reads them from files that one config file lists."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig

from vissl_tb.common.file_names import PROJECTOR_CONFIG_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.records import Embedding
from vissl_tb.log.format.entries import EMBEDDING_PREFIX, Points
from vissl_tb.log.read.timeline import Rewind


class Projector:
    """Keeps the list of embeddings across attempts, without those that the run's rewinds supersede."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._rewinds: list[Rewind] = []
        self._listed: dict[str, EmbeddingInfo] | None = None
        self._is_list_stale = False
        self._unwritten: list[Embedding] = []
        self._own: set[str] = set()  # a rewind may come after the first of them

    def add(self, embedding: Embedding) -> None:
        self._unwritten.append(embedding)
        self._own.add(embedding.info.tensor_name)

    def on_change(self, run: Path, change: Points | Rewind) -> None:
        if isinstance(change, Rewind):
            self._rewinds.append(change)

    @property
    def has_work(self) -> bool:
        return bool(self._unwritten or self._rewinds or self._is_list_stale)

    def store(self) -> None:
        if self._listed is None:
            self._listed = {info.tensor_name: info for info in _config_in(self.directory).embeddings}
        for name in list(filter(self._is_superseded, self._listed.keys() - self._own)):
            del self._listed[name]
            self._is_list_stale = True
        self._rewinds.clear()
        while self._unwritten:
            embedding = self._unwritten[0]
            for name, content in embedding.files.items():
                self._write(name, content)
            self._listed[embedding.info.tensor_name], self._is_list_stale = embedding.info, True
            del self._unwritten[0]
        if self._is_list_stale:  # it goes last, after the files that it names
            config = ProjectorConfig(embeddings=self._listed.values())
            self._write(PROJECTOR_CONFIG_NAME, text_format.MessageToString(config).encode())
            self._is_list_stale = False

    def _write(self, name: str, content: bytes) -> None:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)

    def _is_superseded(self, tensor_name: str) -> bool:
        tag, _, step = tensor_name.rpartition(":")
        return step.isdecimal() and any(
            it.supersedes(EMBEDDING_PREFIX + tag, int(step)) for it in self._rewinds
        )


def copy_embeddings(log: Path, target: Path, copy: Callable[[Path, Path], object] = shutil.copyfile) -> None:
    """Copy the list of embeddings, and those of its files that are inside the log."""
    listed = _config_in(log).embeddings
    names = [name for it in listed for name in (it.tensor_path, it.metadata_path, it.sprite.image_path)]
    for name in [*names, PROJECTOR_CONFIG_NAME] if listed else ():
        is_inside = (log / name).resolve().is_relative_to(log.resolve()) and not os.path.isabs(name)
        if (log / name).is_file() and is_inside and os.pardir not in Path(name).parts:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            copy(log / name, target / name)


def has_embeddings_in_a_checkpoint(folder: Path) -> bool:
    """Return whether a folder lists embeddings that are in a TensorFlow checkpoint, as Keras's are."""
    return any(not info.tensor_path for info in _config_in(folder).embeddings)


def _config_in(log: Path) -> ProjectorConfig:
    config = ProjectorConfig()
    with suppress(FileNotFoundError, text_format.ParseError, UnicodeDecodeError):
        text_format.Parse((log / PROJECTOR_CONFIG_NAME).read_bytes(), config)
    return config
