"""Embeddings, which TensorBoard keeps in files of their own and lists in one config file."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo, ProjectorConfig

from vissl_tb.core.files import replacing

CONFIG_NAME = "projector_config.pbtxt"


class Embedding(NamedTuple):
    info: EmbeddingInfo  # its `tensor_name` is `<tag>:<step>`
    files: dict[str, bytes]  # by path inside the log


class Projector:
    """Keeps the list across attempts, less the embeddings that the rewind supersedes."""

    def __init__(self, directory: Path, start_step: int | None) -> None:
        self._directory = directory
        self._start_step = start_step
        self._listed: dict[str, EmbeddingInfo] | None = None
        self._unwritten: dict[str, bytes] = {}

    def add(self, embedding: Embedding) -> None:
        assert self._listed is not None, "`store` runs before anything is added"
        self._listed[embedding.info.tensor_name] = embedding.info
        self._unwritten.update(embedding.files)
        self._list(self._listed)

    def store(self) -> None:
        if self._listed is None:
            self._listed = self._rewound()
        for name, content in list(self._unwritten.items()):
            path = self._directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(content)
            del self._unwritten[name]

    def _list(self, listed: dict[str, EmbeddingInfo]) -> None:
        self._unwritten.pop(CONFIG_NAME, None)  # it goes last, after the files that it names
        config = ProjectorConfig(embeddings=listed.values())
        self._unwritten[CONFIG_NAME] = text_format.MessageToString(config).encode()

    def _rewound(self) -> dict[str, EmbeddingInfo]:
        config = ProjectorConfig()
        with suppress(FileNotFoundError, text_format.ParseError, UnicodeDecodeError):
            text_format.Parse((self._directory / CONFIG_NAME).read_bytes(), config)
        kept = {info.tensor_name: info for info in config.embeddings if not self._supersedes(info)}
        if len(kept) < len(config.embeddings):
            self._list(kept)
        return kept

    def _supersedes(self, info: EmbeddingInfo) -> bool:
        step = info.tensor_name.rpartition(":")[2]
        return self._start_step is not None and step.isdecimal() and int(step) >= self._start_step
