"""The sub-run `aside-<attempt>`, for points that would hide history if they went into the run itself."""

from contextlib import suppress
from pathlib import Path

from vissl_tb.log.read.records import BEGINNING
from vissl_tb.log.write.addition import Addition
from vissl_tb.log.write.appender import Appender

_SYNC_EVERY_BYTES = 1 << 20


class AsideRun:
    """Appends to one event file in a folder that is made at the first write. No resume ever rewinds it.

    Points that are held while a rewind is inferred are written here too, so that a kill cannot lose them.
    `withdraw` takes them back.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._appender: Appender | None = None
        self._kept: list[Appender] = []  # until they are synced
        self._withdrawn: list[Path] = []

    def add(self, addition: Addition) -> None:
        if self._appender is None:
            self._appender = Appender(self.directory, BEGINNING, is_write_once=False)
        self._appender.unsynced += addition.encode()

    def keep(self) -> None:
        """Make what was added so far safe from `withdraw`."""
        if self._appender is not None:
            self._kept.append(self._appender)
            self._appender = None

    def withdraw(self) -> None:
        """Take back all that was added.

        The next `store` deletes its file, so store the points' new home first.
        """
        if self._appender is not None and self._appender.written.file:
            self._withdrawn.append(self.directory / self._appender.written.file)
        self._appender = None

    def store(self, *, sync: bool) -> None:
        while self._kept:
            self._kept[0].write(sync=True, seal=True)
            del self._kept[0]
        appender = self._appender
        if appender is not None and appender.has_work(sync=sync):
            appender.write(sync=sync or len(appender.unsynced) > _SYNC_EVERY_BYTES, seal=True)
        while self._withdrawn:
            with suppress(OSError):  # then the points are merely there twice
                self._withdrawn.pop().unlink()
                self.directory.rmdir()
