"""A key-value store in one small file, for jobs whose process group was set up with `init_method=file://`.

torch's `FileStore` appends every change to its file, so traffic at each step would grow that by gigabytes a
day. This one rewrites its file. Like torch's, it needs a shared folder with working locks.
"""

import fcntl
import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vissl_tb.common.file_names import FILE_STORE_NAME

_lock = threading.Lock()  # a file lock does not keep out other threads of the same process


class RewritingFileStore:
    """Has those methods of a c10d store that never wait for a key."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def set(self, key: str, value: bytes | str) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes | str]) -> None:
        with self._locked() as content:
            content.update(zip(keys, map(_as_text, values), strict=True))

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        with self._locked() as content:
            if missing := set(keys) - content.keys():
                raise RuntimeError(f"{self._path} has lost the key {min(missing)}")
            return [content[key].encode("latin-1") for key in keys]

    def append(self, key: str, value: bytes | str) -> None:
        with self._locked() as content:
            content[key] = content.get(key, "") + _as_text(value)

    def add(self, key: str, amount: int) -> int:
        with self._locked() as content:
            content[key] = str(int(content.get(key, 0)) + amount)
            return int(content[key])

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        """Set a key if it has the expected value, where "" expects no key. Return its value afterwards."""
        with self._locked() as content:
            if content.get(key, "") == _as_text(expected):
                content[key] = _as_text(desired)
            return content.get(key, _as_text(expected)).encode("latin-1")

    @contextmanager
    def _locked(self) -> Iterator[dict[str, str]]:
        with _lock, open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # unlike `flock`, a forked child does not inherit this
            try:
                before = json.loads(file.read())
            except ValueError:  # it is new, or its last writer was killed
                before = {}
            content = dict(before)
            yield content
            if content != before:
                file.seek(0)
                file.write(json.dumps(content).encode())
                file.truncate()


def innermost_store(store: Any) -> Any:
    """Return the store that a process group's prefixes are wrapped around."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def store_for_frequent_use(store: Any) -> Any:
    """Return the store itself, or for a `FileStore` one of ours in a file beside it."""
    path = getattr(innermost_store(store), "path", None)
    if path is None:
        return store
    return RewritingFileStore(Path(path).with_name(FILE_STORE_NAME.format(Path(path).name)))


def _as_text(value: bytes | str) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")
