"""Stores embeddings for TensorBoard's projector, which reads them from files that one config file lists."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig

from vissl_tb.common.file_names import PROJECTOR_CONFIG_NAME
from vissl_tb.common.files import replacing
from vissl_tb.common.records import Embedding
from vissl_tb.log.read.rewind import Rewind
from vissl_tb.log.write.run_writer import RunWriter


class Projector:
    """Keeps the list of embeddings across attempts, without those that `rewind` supersedes."""

    def __init__(self, directory: Path, rewind: Rewind) -> None:
        self.directory = directory
        self._rewind = rewind
        self._listed: dict[str, EmbeddingInfo] | None = None
        self._is_list_stale = False
        self._unwritten: list[Embedding] = []

    def add(self, embedding: Embedding) -> None:
        self._unwritten.append(embedding)

    def store(self, main: RunWriter | None, *, sync: bool) -> None:
        if self._listed is None:
            self._listed = self._rewound()
        if main is not None and (self._unwritten or self._is_list_stale):
            main.owner.check()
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

    def _rewound(self) -> dict[str, EmbeddingInfo]:
        config = _config_in(self.directory)
        kept = {info.tensor_name: info for info in config.embeddings if not self._is_superseded(info)}
        self._is_list_stale = len(kept) < len(config.embeddings)
        return kept

    def _is_superseded(self, info: EmbeddingInfo) -> bool:
        tag, _, step = info.tensor_name.rpartition(":")
        return step.isdecimal() and self._rewind.supersedes(tag, int(step))


def copy_embeddings(log: Path, target: Path) -> None:
    """Copy the list of embeddings, and those of its files that are inside the log."""
    listed = _config_in(log).embeddings
    names = [name for it in listed for name in (it.tensor_path, it.metadata_path, it.sprite.image_path)]
    for name in [*names, PROJECTOR_CONFIG_NAME] if listed else ():
        if (log / name).is_file() and not os.path.isabs(name) and os.pardir not in Path(name).parts:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(log / name, target / name)


def has_embeddings_in_a_checkpoint(folder: Path) -> bool:
    """Return whether a folder lists embeddings that are in a TensorFlow checkpoint, as Keras's are."""
    return any(not info.tensor_path for info in _config_in(folder).embeddings)


def _config_in(log: Path) -> ProjectorConfig:
    config = ProjectorConfig()
    with suppress(FileNotFoundError, text_format.ParseError, UnicodeDecodeError):
        text_format.Parse((log / PROJECTOR_CONFIG_NAME).read_bytes(), config)
    return config
