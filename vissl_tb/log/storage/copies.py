"""Event files that appear whole or not at all, and a thread to write them on."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from vissl_tb.core.files import replacing
from vissl_tb.log.format.entries import framed, version_event
from vissl_tb.log.format.framing import frame

COPY_NAME = "events.out.tfevents.0000000000.copy"
_T = TypeVar("_T")


def publish(path: Path, payloads: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(framed(version_event(time.time())))
        file.writelines(map(frame, payloads))


class _Copier:
    """One daemon for all copies. An executor's thread would keep the process from exiting."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._pid = 0

    def submit(self, work: Callable[[], _T]) -> "Future[_T]":
        if self._pid != os.getpid():
            self._pid, self._jobs = os.getpid(), SimpleQueue()
            threading.Thread(target=self._run, name="vissl_tb copier", daemon=True).start()
        future: Future[_T] = Future()
        self._jobs.put((future, work))
        return future

    def _run(self) -> None:
        while True:
            future, work = self._jobs.get()
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)


in_background = _Copier().submit
