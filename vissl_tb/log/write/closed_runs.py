"""Remembers the runs that this process has closed. It may open them again, and must tell them how it ends."""

import os
from contextlib import suppress
from pathlib import Path

from vissl_tb.common.reporting import WarningReporter
from vissl_tb.log.format.notes import ExitNote
from vissl_tb.log.write.ownership import RunSettings, TakenOverError
from vissl_tb.log.write.run_writer import RunWriter

_closed: dict[Path, RunWriter] = {}
os.register_at_fork(after_in_child=_closed.clear)


def open_run(
    directory: Path, settings: RunSettings, reporter: WarningReporter, main: RunWriter | None = None
) -> RunWriter:
    """Begin an attempt in a run. Plain writers that follow each other in a process make one attempt."""
    run = _closed.pop(directory, None)
    is_plain = run is not None and run.settings.is_shared and settings.is_shared and settings.infers_start
    is_alike = run is not None and is_plain and run.settings.suffix == settings.suffix
    if run is None or not (is_alike and run.file.is_as_left()) or run.file.has_unknown_files():
        return RunWriter(directory, settings, reporter, main)
    run.reopen(settings, reporter, main)
    return run


def remember(run: RunWriter) -> None:
    if run.settings.start.tells_exit:
        _closed[run.directory] = run


def tell_of_exit(cause: str) -> None:
    """Write an `ExitNote` to each closed run, unless another process has written to it since."""
    while _closed:
        _, run = _closed.popitem()
        attempt = run.overview.attempts[-1]
        with suppress(OSError, TakenOverError):
            if attempt.ended and not attempt.at_exit and run.file.is_as_left():
                run.add_note(ExitNote(cause))
                run.file.write(sync=True)
